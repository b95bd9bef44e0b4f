"""Pieces of the messages that errors, warnings and commands show."""

import shlex
import time
from collections.abc import Iterable


def bullet_lines(lines: Iterable[str], most: int = 12) -> str:
    """Indent lines for a message, leaving out what would scroll its first line away."""
    lines = list(lines)
    if len(lines) > most:
        lines = [*lines[:most], f"... and {len(lines) - most} more"]
    return "".join(f"\n  {line}" for line in lines)


def choices(names: Iterable[object], most: int = 20) -> str:
    """List what the user could have named instead."""
    shown = [repr(name) for name in names]
    if len(shown) > most:
        shown = [*shown[: most // 2], "...", *shown[-most // 2 :]]
    return ", ".join(shown) or "none"


def command_line(*words: str) -> str:
    """A `tensorkeep` command for a message. It can be pasted into a shell, whatever the paths in it hold."""
    return shlex.join(["tensorkeep", *words])


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_age(moment: float) -> str:
    seconds = max(0.0, time.time() - moment)
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"


def format_size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.2f} TB"


def format_duration(seconds: float) -> str:
    """In a form that `save_every` and the like take."""
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60), ("s", 0.5)):
        if seconds >= 2 * length:
            return f"{seconds / max(length, 1):.3g}{unit}"
    return f"{seconds * 1000:.3g}ms" if seconds >= 1e-6 else "0s"
