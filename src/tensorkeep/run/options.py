"""The options of a run, checked once and never changed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tensorkeep.catalog.retention import check_policy
from tensorkeep.format.record import Policy
from tensorkeep.format.tree import Node
from tensorkeep.run.schedule import Duration, seconds_of
from tensorkeep.sources.checkpoint import Source
from tensorkeep.storage.locations import Location
from tensorkeep.values.keys import listed
from tensorkeep.values.settings import config_node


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
    """In seconds."""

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
    ) -> Options:
        """The arguments are those of `Run`, except that no signal is handled by default."""
        thin_parts = None if thin_to is None else tuple(listed(thin_to))
        policy = check_policy(Policy(best, keep_last, keep_best, keep_every, keep_unscored, thin_parts, keep_full))
        if keep_best > 1 and best is None:
            raise ValueError(f"keep_best={keep_best} needs a metric. Add best=, as in best='val_loss:min'.")
        seconds = seconds_of(timeout, "timeout")
        return cls(policy, config_node(config), compress, base, mirror, tuple(signals or ()), group, seconds)
