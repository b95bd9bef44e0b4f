"""Which scores would be among the best that a run keeps."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.metrics import checked_metrics, storable_name
from tensorkeep.catalog.select import parse_best, ranked
from tensorkeep.format.notes import Entry
from tensorkeep.format.record import Policy, Record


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

    @classmethod
    def of_run(cls, policy: Policy, catalog: Catalog, newest: Record | None) -> Standings:
        """For a job that goes on from `newest`. If it names no metric, `@best` keeps the meaning that it has."""
        stored = catalog.policy()
        if policy.best is None and stored.best:
            policy = msgspec.structs.replace(policy, best=stored.best, keep_best=stored.keep_best)
        return cls.of(policy, catalog.entries_up_to(newest))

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
