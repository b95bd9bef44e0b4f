"""Numbers of bytes, as users write them."""

import re

_SIZE = re.compile(r"\s*(?P<number>[0-9]+\.?[0-9]*)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?\s*", re.IGNORECASE)
_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}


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
