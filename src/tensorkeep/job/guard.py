"""`Guard`, and what it makes of a metric's values. These are pure functions."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from msgspec.structs import replace

from tensorkeep.format.guarding import Rewind, Trend

STREAK = 3
"""So many values in a row that are not finite mean trouble."""
STREAK_WITH_SCALER = 20
"""A loss scaler that begins too high overflows at every step, until it has halved its scale often enough."""
_DEFAULT_SPIKE = 5.0
_WARM_UP = 20
"""The values that must come before any can be a spike."""
_LEVEL_MEMORY, _WOBBLE_MEMORY, _RISE_MEMORY = 10, 30, 1000
"""In values."""
_LEAST_RISE = 0.02
"""As a share of the level. A smooth curve hardly rises, and its first wiggle is no spike."""


@dataclass(frozen=True)
class Guard:
    """Has a `Run` notice that its training diverges, go back to a checkpoint from before that, and go on.

    Args:
        metric: The name under which the loss, or another value that is worse when higher, is logged.
        spike: Whether a sudden rise is trouble too. A number says how many times the curve's usual rise it takes, so a
            lower one catches smaller spikes. True is 5.
        skip: How many batches are dropped where the trouble began. All that one step takes count as one.
        tries: How many recoveries are tried at one place before `DivergedError` is raised.

    Example:
        with tensorkeep.Run("runs/gpt2", save_every="10min", guard=tensorkeep.Guard("loss", spike=True)) as run:
            run.track(model=model, optimizer=optimizer, data=data)
            for step in run.steps(10_000):
                run.log(step, loss=train_step(next(data)))
    """

    metric: str
    _: KW_ONLY
    spike: bool | float = False
    skip: int = 1
    tries: int = 3

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str) or not self.metric:
            raise TypeError(f"A Guard takes the name of a logged metric, as in Guard('loss'), not {self.metric!r}.")
        if not isinstance(self.spike, numbers.Real) or not (self.spike is False or 0 < self.spike < math.inf):
            raise ValueError(f"spike={self.spike!r} must be True, False or a positive number, such as 3.")
        for name, value in (("skip", self.skip), ("tries", self.tries)):
            if type(value) is not int or value < 0:
                raise ValueError(f"{name}={value!r} must be a whole number, 0 or more.")


def after_value(trend: Trend, guard: Guard, step: int, value: float, streak: int = STREAK) -> Trend:
    if trend.trouble:
        return trend
    if not math.isfinite(value):
        trend = replace(trend, bad_since=trend.bad_since or step, bad_count=trend.bad_count + 1)
        return replace(trend, trouble=f"{guard.metric} was not finite") if trend.bad_count >= streak else trend
    level = trend.level if trend.count else value
    factor = _DEFAULT_SPIKE if guard.spike is True else guard.spike
    # A curve in a steep fall has not risen yet, and may bounce, as when a target network is first replaced.
    usual_rise = max(trend.rise, 2 * trend.wobble, _LEAST_RISE * abs(level))
    if factor and trend.count >= _WARM_UP and usual_rise and value - level > factor * usual_rise:
        cause = f"{guard.metric} spiked from {level:.3g} to {value:.3g}"
        return replace(trend, bad_since=trend.bad_since or step, trouble=cause, is_spike=True)
    # The greatest rise, not the mean one, since a loss near zero has rare hard batches that are many times the mean.
    rise = max(value - level, trend.rise * (1 - 1 / _RISE_MEMORY))
    wobble = trend.wobble + (abs(value - level) - trend.wobble) / _WOBBLE_MEMORY
    return Trend(trend.metric, trend.count + 1, level + (value - level) / _LEVEL_MEMORY, rise, wobble, step)


def after_bad_state(trend: Trend, step: int, *, sound_step: int | None = None) -> Trend:
    """Some tensors were not finite at this step. `sound_step` is the last at which all were, if that is known."""
    return replace(
        trend,
        trouble=trend.trouble or "the state was not finite",
        bad_since=min(step, trend.bad_since or step),
        sound_step=trend.sound_step if sound_step is None else min(trend.sound_step, sound_step),
    )


def watched_steps(rewind: Rewind) -> range:
    """Trouble in these is trouble at the same place."""
    return range(rewind.watch_from, rewind.step + (rewind.length + STREAK) * rewind.stride)


def next_rewind(trend: Trend, guard: Guard, earlier: Sequence[Rewind], stride: int) -> Rewind:
    """How to get past the trend's trouble. The caller adds where to go back to, and what the loaders drop."""
    assert trend.trouble and trend.bad_since is not None
    began, last = trend.bad_since, earlier[-1] if earlier else None
    rewind = Rewind(began, 0, guard.skip, trend.trouble, stride=stride, watch_from=min(began, trend.sound_step))
    if last is None or began >= watched_steps(last).stop:
        return rewind
    if began < last.step:  # The replay has shown where it really began, so the last try does not count.
        return replace(rewind, tries=last.tries, cause=last.cause, watch_from=began)
    if not trend.is_spike:
        return replace(rewind, tries=last.tries + 1)
    # A spike that other data does not cure was caused by an earlier update, so this try begins earlier.
    first = last.step - guard.skip * stride
    length = (began - first) // stride + guard.skip + (last.length if last.batches else 0)
    return replace(rewind, step=first, length=length, tries=last.tries + 1, watch_from=first)
