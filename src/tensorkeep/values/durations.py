"""Lengths of time, as users write them."""

import datetime
import re

Duration = str | datetime.timedelta

_SECONDS = {
    "ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600,
    "d": 86400, "day": 86400,
}  # fmt: skip
_TERM = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*")


def seconds_of(duration: Duration, argument: str) -> float:
    """`argument` is its name, for the error."""
    seconds = duration.total_seconds() if isinstance(duration, datetime.timedelta) else _parse_seconds(duration)
    if seconds <= 0:
        raise ValueError(
            f"{argument}={duration!r} is no length of time. Write '30s', '10min' or '1h30min', or pass a timedelta."
        )
    return seconds


def _parse_seconds(text: object) -> float:
    """Zero for anything that is not a time."""
    if not isinstance(text, str) or _TERM.sub("", text.lower()):
        return 0
    seconds = 0.0
    for number, unit in _TERM.findall(text.lower()):
        length = _SECONDS.get(unit) or _SECONDS.get(unit.removesuffix("s"))
        if length is None:
            return 0
        seconds += float(number) * length
    return seconds
