"""Ranks make the same series of choices, and none waits for another: whoever comes to a turn first chooses for all."""

import contextlib
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from tensorkeep.team.meeting import store_of


class Turns:
    """Each rank's first of these with some `name` goes with the other ranks' first, its second with their second."""

    def __init__(self, group: Any, name: str) -> None:
        """`group` is a process group, or None for all ranks."""
        self._store, self._turn = None, 0
        if not dist.is_initialized() or get_worker_info():  # A loader's worker must not use its parent's connection.
            return
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group={group!r} must be a process group that this rank is in, None or False.")
        with contextlib.suppress(RuntimeError):
            if group.size() > 1:
                store = store_of(group)
                self._store, self._prefix = store, f"{name}/{store.add(f'{name}/rank {group.rank()}', 1)}"

    def choose(self, own: str) -> str:
        """The choice for the next turn. `own` must not be empty."""
        self._turn += 1
        try:
            return self._store.compare_set(f"{self._prefix}/{self._turn}", "", own).decode() if self._store else own
        except RuntimeError:  # The store has ended with its rank, so there is no group to keep together.
            self._store = None
            return own
