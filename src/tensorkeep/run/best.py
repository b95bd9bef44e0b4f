"""Notice the scores that call for a save, and say so when one goes to waste."""

import contextlib
import difflib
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
        self._warned = False

    def see(self, step: int, logged: Mapping[str, Any]) -> None:
        best = self._saver.policy.best
        metric = best and best.rpartition(":")[0]
        if metric and metric in logged and self._saver.would_rank(checked_metrics({metric: logged[metric]})[metric]):
            self.due_step = step

    def move_on(self, now: int | None, *, ended: int) -> None:
        if self.due_step is not None and self.due_step != now:
            missed, self.due_step = self.due_step, None
            if 0 < missed <= ended and missed not in self._saver.steps:
                warn(
                    f"A best score was logged after step {missed} had ended, so it has no checkpoint. Log it under "
                    "the run's step, not an epoch, and before end_step or save."
                )

    def warn_if_misspelt(self, logged: Collection[str]) -> None:
        """At a save, since by the end of the run the best checkpoint would have been pruned."""
        if (metric := self._awaited(logged)) and difflib.get_close_matches(metric, logged, cutoff=0.8):
            self._warn(logged, "has not been given, though a like one has")

    def warn_if_never_scored(self, logged: Collection[str], has_best: Callable[[], bool]) -> None:
        with contextlib.suppress(CheckpointError):
            if self._awaited(logged) and not has_best():
                self._warn(logged, "was never given")

    def _awaited(self, logged: Collection[str]) -> str | None:
        """The metric, if this process should have given it and has not."""
        policy = self._saver.policy
        if self._warned or not logged or not policy.best or policy.keep_unscored:
            return None
        metric = parse_best(policy.best)[0]
        return None if metric in logged else metric

    def _warn(self, logged: Collection[str], fate: str) -> None:
        self._warned = True
        warn(f"best={self._saver.policy.best!r} names a metric that {fate}. The run has: {choices(logged)}.")
