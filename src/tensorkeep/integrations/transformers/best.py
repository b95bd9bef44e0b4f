"""Which checkpoint is the best, when the trainer and an outside evaluator may both give scores."""

import contextlib
import math
from typing import Any

from tensorkeep.errors import CheckpointError
from tensorkeep.integrations.kit import Job, from_leader, record_of
from tensorkeep.integrations.transformers.folders import Folders

BEST_STEP = "best_step"
"""A checkpoint that is the trainer's best has its step as this metric."""


def best_rule(arguments: Any) -> str:
    """The run's `best=`. A trainer that evaluates decides by itself, since it may score steps that it does not save."""
    if arguments.metric_for_best_model is None or arguments.eval_strategy != "no":
        return f"{BEST_STEP}:max"
    return _score_rule(arguments)


def take_outside_scores(trainer: Any, job: Job, folders: Folders) -> None:
    """If `add_metrics` has given a checkpoint a better score than the trainer's best, it becomes that. Collective."""
    state = trainer.state
    if trainer.args.metric_for_best_model is None:
        return
    better = from_leader(job.team, lambda: _mark_better(job, _score_rule(trainer.args), state))
    if better:
        state.best_global_step, state.best_metric = better
        state.best_model_checkpoint = str(folders.of(state.best_global_step))


def _score_rule(arguments: Any) -> str:
    metric = arguments.metric_for_best_model.removeprefix("eval_")
    return f"eval_{metric}:{'max' if arguments.greater_is_better else 'min'}"


def _mark_better(job: Job, rule: str, state: Any) -> tuple[int, float] | None:
    """Returns the step and the score of the checkpoint that beats the trainer's best, if one does."""
    metric, _, direction = rule.rpartition(":")
    sign = 1 if direction == "max" else -1
    with contextlib.suppress(CheckpointError):  # Damage is no reason to give up a save, and the next one looks again.
        best = job.best(rule)
        if best is None:
            return None
        step, score = record_of(best).step, best.metrics[metric]
        is_own = any(row["step"] == step and row.get(metric) == score for row in state.log_history)
        if is_own or (state.best_metric is not None and sign * score <= sign * state.best_metric):
            return None
        best.add_metrics({BEST_STEP: step})
        for former in job.checkpoints():
            if former.metrics.get(BEST_STEP, step) > step:
                former.add_metrics({BEST_STEP: math.nan})
        return step, score
    return None
