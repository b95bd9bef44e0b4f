"""Notice the scores that call for a save, and say so when one goes to waste."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tensorkeep.catalog.metrics import checked_metrics
from tensorkeep.catalog.select import parse_best
from tensorkeep.errors import CheckpointError, choices, warn
from tensorkeep.run.saver import Saver


class BestWatch:
    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self.due_step: int | None = None
        """Where a score was logged that would rank among the kept best."""

    def see(self, step: int, logged: Mapping[str, Any]) -> None:
        best = self._saver.policy.best
        metric = best and best.rpartition(":")[0]
        if metric and metric in logged and self._saver.would_rank(checked_metrics({metric: logged[metric]})[metric]):
            self.due_step = step

    def move_on(self, now: int | None, *, ended: int, saved: int) -> None:
        if self.due_step is not None and self.due_step != now:
            missed, self.due_step = self.due_step, None
            if missed == ended != saved:
                warn(
                    f"A best score was logged after step {missed} had ended, so it has no checkpoint. "
                    "Call end_step or save after logging it."
                )

    def warn_if_never_scored(self, logged: Collection[str], has_best: Callable[[], bool]) -> None:
        policy = self._saver.policy
        if logged and policy.best and not policy.keep_unscored and parse_best(policy.best)[0] not in logged:
            with contextlib.suppress(CheckpointError):
                if not has_best():
                    warn(f"best={policy.best!r} names a metric that was never given. The run has: {choices(logged)}.")
