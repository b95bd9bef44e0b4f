"""Arguments as users write them: names, renamings, numbers of bytes and lengths of time."""

import datetime
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

Rename = Mapping[str, str] | Callable[[str], str | None]
"""From old prefixes to new ones, or a function from a key to its new name. None from the function drops the key."""
Duration = str | datetime.timedelta
_SIZE = re.compile(r"\s*(?P<number>[0-9]+\.?[0-9]*)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?\s*", re.IGNORECASE)
_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}
_SECONDS = {
    "ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600,
    "d": 86400, "day": 86400,
}  # fmt: skip
_TERM = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*")


def listed(names: str | Iterable[str]) -> list[str]:
    """Make a list of an argument that is either one name or several."""
    return [names] if isinstance(names, str) else list(names)


def has_prefix(key: str, prefix: str) -> bool:
    """A prefix may not end in the middle of a word or number, so `layer1` is no prefix of `layer10`."""
    if not key.startswith(prefix):
        return False
    following = key[len(prefix) : len(prefix) + 1]
    return not (prefix[-1:].isalnum() and following.isalnum())


def renamed(key: str, rename: Mapping[str, str]) -> str:
    """Replace the key's prefix. If several prefixes in `rename` match, the longest is used."""
    for old in sorted(rename, key=len, reverse=True):
        if has_prefix(key, old):
            return rename[old] + key[len(old) :]
    return key


def checked_rename(rename: Rename | None) -> Rename:
    """Check the argument. A function is wrapped, so that it is asked once for each key and its answers are checked."""
    if isinstance(rename, str):
        raise TypeError(f"rename={rename!r} must be a dict such as {{'old.': 'new.'}}, or a function of a key.")
    if not callable(rename):
        return dict(rename or {})

    @functools.cache
    def checked(key: str) -> str | None:
        new = rename(key)
        if new is not None and not (isinstance(new, str) and new):
            raise TypeError(f"rename gave {new!r} for the key {key!r}. Return the new key, or None to drop it.")
        return new

    return checked


def new_key(key: str, rename: Rename) -> str | None:
    return rename(key) if callable(rename) else renamed(key, rename)


def prefixes_of(rename: Rename) -> Mapping[str, str]:
    """The old and new prefixes, which can be checked for typos. A function has none."""
    return {} if callable(rename) else rename


def byte_count(size: int | str, what: str) -> int:
    """`what` names the argument in the error."""
    match = _SIZE.fullmatch(str(size))
    if not match or not float(match["number"]):
        raise ValueError(f"{size!r} is no {what}. Write '5GB', '500MB' or a number of bytes.")
    count = float(match["number"])
    if match["prefix"]:
        base = 1024 if match["binary"] else 1000
        count *= base ** _POWERS[match["prefix"].lower()]
    return int(count)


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


class Interval(NamedTuple):
    """One of the two is set, or neither."""

    steps: int | None = None
    seconds: float | None = None

    def has_passed(self, step: int, before: int, seconds: float) -> bool:
        """Steps may come in strides, as when they count frames, so passing a multiple counts as reaching it."""
        if self.steps:
            return step // self.steps > before // self.steps
        return self.seconds is not None and seconds >= self.seconds


def interval_of(every: int | Duration | None, argument: str) -> Interval:
    if isinstance(every, (str, datetime.timedelta)):
        return Interval(seconds=seconds_of(every, argument))
    if every is not None and (isinstance(every, bool) or not hasattr(every, "__index__") or every < 1):
        raise ValueError(f"{argument}={every!r} must be a whole number of steps, or a time such as '10min'.")
    return Interval(steps=None if every is None else int(every))
