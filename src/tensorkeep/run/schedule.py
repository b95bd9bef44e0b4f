"""When a save is due."""

import datetime
import re
import time

Duration = str | datetime.timedelta

_SECONDS = {
    "ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600,
    "d": 86400, "day": 86400,
}  # fmt: skip
_TERM = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*")


def seconds_of(duration: Duration, argument: str) -> float:
    seconds = 0.0
    if isinstance(duration, datetime.timedelta):
        seconds = duration.total_seconds()
    elif isinstance(duration, str) and not _TERM.sub("", duration.lower()):
        terms = [
            (float(n), _SECONDS.get(unit) or _SECONDS.get(unit.removesuffix("s")))
            for n, unit in _TERM.findall(duration.lower())
        ]
        seconds = sum(number * (unit or float("nan")) for number, unit in terms)
    if not seconds > 0:
        raise ValueError(
            f"{argument}={duration!r} is no length of time. Write '30s', '10min' or '1h30min', or pass a timedelta."
        )
    return seconds


def passes_multiple(step: int, before: int, every: int) -> bool:
    """Steps may come in strides, as when they count frames, so passing a multiple counts as reaching it."""
    return step // every > before // every


class Schedule:
    def __init__(self, save_every: int | Duration | None) -> None:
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
        if self._steps:
            return passes_multiple(step, before, self._steps)
        return self._seconds is not None and time.monotonic() - self._since >= self._seconds
