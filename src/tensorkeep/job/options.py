"""The options of a run, checked once and never changed."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tensorkeep.catalog.metrics import storable_name
from tensorkeep.catalog.retention import check_policy
from tensorkeep.format.record import Policy
from tensorkeep.format.tree import Node
from tensorkeep.run.signals import DEFAULT_SIGNALS
from tensorkeep.sources.checkpoint import Source
from tensorkeep.state.tracking import check_part_names
from tensorkeep.storage.locations import Location
from tensorkeep.values.arguments import Duration, byte_count, listed, seconds_of
from tensorkeep.values.settings import config_node

__all__ = ["DEFAULT_SIGNALS", "Options"]

_MAX_DELTA_PARTS = 32


@dataclass(frozen=True)
class Options:
    policy: Policy
    config: Node
    compress: bool
    base: Source | None
    mirror: Location | None
    signals: tuple[int, ...]
    group: Any
    timeout: float
    """In seconds, like `retry_for`."""
    retry_for: float | None
    overlap: bool
    max_memory: int | None
    delta: tuple[str, ...]
    at_most: int | None = None
    """How many checkpoints to keep, for a framework whose limit counts the best checkpoint too."""
    config_may_change: bool = False
    """Whether the config is only stored, and not compared at a resume."""

    @property
    def compared_config(self) -> Node:
        return None if self.config_may_change else self.config

    @classmethod
    def checked(
        cls,
        *,
        config: Any = None,
        best: str | None = None,
        keep_last: int | None = None,
        keep_best: int = 1,
        keep_every: int | None = None,
        keep_unscored: int = 0,
        thin_to: str | Iterable[str] | None = None,
        keep_full: int = 2,
        compress: bool = False,
        base: Source | None = None,
        mirror: Location | None = None,
        signals: Iterable[int] | None = None,
        group: Any = None,
        timeout: Duration = "10min",
        retry_for: Duration | None = None,
        overlap: bool = False,
        max_memory: int | str | None = None,
        delta: str | Iterable[str] | None = (),
    ) -> Options:
        """The arguments are those of `Run`, except that no signal is handled by default."""
        thin_parts = None if thin_to is None else tuple(listed(thin_to))
        best = best and storable_name(best)
        policy = check_policy(Policy(best, keep_last, keep_best, keep_every, keep_unscored, thin_parts, keep_full))
        delta_parts = _delta_parts(delta)
        check_part_names([*(thin_parts or ()), *delta_parts])
        if keep_best > 1 and best is None:
            raise ValueError(f"keep_best={keep_best} needs a metric. Add best=, as in best='val_loss:min'.")
        return cls(
            policy=policy,
            config=config_node(config),
            compress=compress,
            base=_absolute(base),
            mirror=mirror,
            signals=tuple(signals or ()),
            group=group,
            timeout=seconds_of(timeout, "timeout"),
            retry_for=None if retry_for is None else seconds_of(retry_for, "retry_for"),
            overlap=overlap,
            max_memory=None if max_memory is None else byte_count(max_memory, "size for max_memory"),
            delta=delta_parts,
        )


def _delta_parts(delta: str | Iterable[str] | None) -> tuple[str, ...]:
    if isinstance(delta, bool):
        raise TypeError(f"delta={delta} must name the parts to store as differences, as in delta='model'.")
    names = tuple(listed(delta or ()))
    if len(names) > _MAX_DELTA_PARTS:
        raise ValueError(
            f"delta names {len(names)} parts, and the limit is {_MAX_DELTA_PARTS}. Track them in one dict."
        )
    return names


def _absolute(source: Source | None) -> Source | None:
    """The base is looked for at the first save, and the script may have changed its directory by then."""
    if isinstance(source, (str, os.PathLike)) and "://" not in os.fspath(source):
        return os.path.join(os.getcwd(), os.path.expanduser(source))
    return source
