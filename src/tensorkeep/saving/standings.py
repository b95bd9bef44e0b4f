"""Notice the scores that call for a save, and warn when one goes to waste."""

from __future__ import annotations

import contextlib
import difflib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorkeep.catalog.metrics import checked_metrics, storable_name
from tensorkeep.catalog.select import parse_best, ranked
from tensorkeep.errors import CheckpointError, UsageWarning, warn
from tensorkeep.format.notes import Entry
from tensorkeep.format.record import Policy
from tensorkeep.messages import choices


@dataclass(frozen=True)
class Standings:
    """What the training thread knows of the run's checkpoints without listing them."""

    policy: Policy
    scores: Mapping[int, float] = field(default_factory=dict)
    """By step, those of the best checkpoints, with the sign that makes lower better."""
    steps: frozenset[int] = frozenset()

    @classmethod
    def of(cls, policy: Policy, entries: Sequence[Entry]) -> Standings:
        best = ranked(entries, policy.best)[: policy.keep_best]
        scores = {entry.record.step: _score(policy, entry.metrics) for entry in best}
        return cls(policy, scores, frozenset(entry.record.step for entry in entries))

    def including(self, step: int, metrics: Mapping[str, float]) -> Standings:
        """Count a checkpoint that is still on its way, or a score that was given late."""
        score = _score(self.policy, metrics)
        scores = {**self.scores, step: score} if score < self.scores.get(step, math.inf) else self.scores
        return Standings(self.policy, scores, self.steps | {step})

    def would_rank(self, logged: Mapping[str, Any]) -> bool:
        """Whether a checkpoint with these metrics would be among the best that are kept."""
        score = _score(self.policy, logged)
        return not math.isnan(score) and sum(kept <= score for kept in self.scores.values()) < self.policy.keep_best


def _score(policy: Policy, metrics: Mapping[str, Any]) -> float:
    """Lower is better, and NaN is no score."""
    if policy.best is None:
        return math.nan
    metric, sign = parse_best(policy.best)
    given = {name: value for name, value in metrics.items() if isinstance(name, str) and storable_name(name) == metric}
    return sign * checked_metrics(given).get(metric, math.nan)


class BestWatch:
    """Knows when a logged score calls for a save, and warns if the metric of `best` is logged late or never."""

    def __init__(self) -> None:
        self.due_step: int | None = None
        """The step at which a score was logged that would rank among the best."""
        self._has_warned = False

    def warn_if_missed(self, standings: Standings, *, ended: int, ending: int | None = None) -> None:
        """`ended` is the last step that has ended, and `ending` the one that is about to."""
        if self.due_step is None or self.due_step == ending:
            return
        missed, self.due_step = self.due_step, None
        if 0 < missed <= ended and missed not in standings.steps:
            warn(
                UsageWarning(
                    f"A best score was logged after step {missed} had ended, so it has no checkpoint. Log it under "
                    "the run's step, not an epoch, and before end_step or save."
                )
            )

    def warn_if_misspelt(self, policy: Policy, logged: Collection[str]) -> None:
        """This is checked at a save, since by the end of the run the best checkpoint would have been pruned."""
        metric = self._awaited_metric(policy, logged)
        if metric and difflib.get_close_matches(metric, logged, cutoff=0.8):
            self._warn(policy, logged, "has not been given, though a like one has")

    def warn_if_never_scored(self, policy: Policy, logged: Collection[str], find_best: Callable[[], object]) -> None:
        with contextlib.suppress(CheckpointError):
            if self._awaited_metric(policy, logged) and find_best() is None:
                self._warn(policy, logged, "was never given")

    def _awaited_metric(self, policy: Policy, logged: Collection[str]) -> str | None:
        """The metric of `best`, if this process should have logged it and has not."""
        if self._has_warned or not logged or not policy.best or policy.keep_unscored:
            return None
        metric, _ = parse_best(policy.best)
        return None if metric in logged else metric

    def _warn(self, policy: Policy, logged: Collection[str], problem: str) -> None:
        self._has_warned = True
        warn(UsageWarning(f"best={policy.best!r} names a metric that {problem}. The run has: {choices(logged)}."))
