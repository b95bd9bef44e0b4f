"""Steps, when a save is due, and how the ranks agree on that at the end of a step."""

import datetime
import operator
import time
from typing import Any, NamedTuple

from tensorkeep.errors import CheckpointError
from tensorkeep.team.gloo import Ranks
from tensorkeep.values.arguments import Duration, seconds_of


def checked_step(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        raise TypeError(f"A step is a whole number, and comes first. This is a {type(step).__name__}.") from None
    if not 0 <= number < 10**18:
        raise ValueError(f"A step counts the updates completed, so it cannot be {number}.")
    return number


class Schedule:
    def __init__(self, save_every: int | Duration | None, keep_every: int | None) -> None:
        self._milestone_steps = keep_every
        self._steps = self._seconds = None
        if isinstance(save_every, (str, datetime.timedelta)):
            self._seconds = seconds_of(save_every, "save_every")
        elif save_every is not None:
            if isinstance(save_every, bool) or not hasattr(save_every, "__index__") or save_every < 1:
                raise ValueError(
                    f"save_every={save_every!r} must be a whole number of steps, or a time such as '10min'."
                )
            self._steps = int(save_every)
        self.restart_clock()

    @property
    def is_set(self) -> bool:
        return bool(self._steps or self._seconds)

    def restart_clock(self) -> None:
        self._since = time.monotonic()

    def is_due(self, step: int, before: int) -> bool:
        """`before` is the step that ended last."""
        if self._is_milestone(step, before):
            return True
        if self._steps:
            return passes_multiple(step, before, self._steps)
        return self._seconds is not None and time.monotonic() - self._since >= self._seconds

    def _is_milestone(self, step: int, before: int) -> bool:
        every = self._milestone_steps
        return every is not None and (step % every == 0 or passes_multiple(step, before, every))


def passes_multiple(step: int, before: int, every: int) -> bool:
    """Steps may come in strides, as when they count frames, so passing a multiple counts as reaching it."""
    return step // every > before // every


class StepEnd(NamedTuple):
    """What holds for any of the ranks at the end of a step."""

    save_is_due: bool
    stopping: bool
    signal: int
    """The number of the signal that was received, or 0."""
    save_has_failed: bool


def agree_on_step_end(ranks: Ranks, step: int, own: StepEnd) -> StepEnd:
    """This runs at every step, so it takes only one round of communication. Collective."""
    # The maximum of the negated steps gives the lowest step in the same round.
    due, stopping, received, failed, highest, negated_lowest = ranks.maximum([*map(int, own), step, -step])
    if highest != -negated_lowest:
        raise CheckpointError(
            f"The ranks are ending different steps, {-negated_lowest} and {highest}. Every rank must end every step."
        )
    return StepEnd(bool(due), bool(stopping), received, bool(failed))
