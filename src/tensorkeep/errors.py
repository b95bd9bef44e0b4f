"""Everything that tensorkeep raises or warns."""

import shlex
import sys
import warnings
from collections.abc import Iterable


class CheckpointError(Exception):
    """A checkpoint could not be saved, found or read."""


class NotFoundError(CheckpointError, FileNotFoundError):
    """There is no such file, checkpoint or part, or it has been removed."""


class DamagedError(CheckpointError):
    """Stored bytes are missing or are not the ones that were written."""


class UnsupportedFileError(DamagedError):
    """Another tool's file is in a format that is not read, or is past a limit. It may well be healthy."""


class MismatchError(CheckpointError):
    """What is stored does not fit the live object."""

    without_assurance: str | None = None
    """The message without its promise that nothing was changed, for a caller that has changed something already."""

    without_waiver: str | None = None
    """The message without its advice on `missing_ok` or `strict`, for a caller whose user cannot pass those."""

    @classmethod
    def before_any_change(cls, finding: str, details: str, waiver: str = "") -> "MismatchError":
        """`details` and `waiver` follow the first sentence, so they begin with a space or a line break."""
        error = cls(f"{finding}; nothing was changed.{details}{waiver}")
        error.without_assurance = f"{finding}.{details}{waiver}"
        if waiver:
            error.without_waiver = f"{finding}; nothing was changed.{details}"
        return error


class ConflictError(CheckpointError):
    """A save would contradict what the run already holds."""


class UnsupportedValueError(CheckpointError):
    """A value cannot be stored, or could not be given back."""


class Preempted(SystemExit):
    """A signal has ended the training, after `step` was saved. Uncaught, it exits with 128 plus the signal."""

    def __init__(self, signal: int, step: int) -> None:
        super().__init__(128 + signal)
        self.signal, self.step = signal, step

    def __reduce__(self) -> tuple[object, ...]:
        return Preempted, (self.signal, self.step)


class CheckpointWarning(UserWarning):
    """The base class of all warnings."""


class ConfigChanged(CheckpointWarning):
    """A run is resumed with other settings than it was saved with."""


class FallbackWarning(CheckpointWarning):
    """Something is damaged or cannot be reached, and is passed over."""


class StateWarning(CheckpointWarning):
    """Some state is left out, or does not come back exactly as it was saved."""


class UsageWarning(CheckpointWarning):
    """What the program does is allowed, but is more often a mistake."""


_NOT_THE_USERS = ("tensorkeep", "contextlib", "functools")


def warn(warning: Warning) -> None:
    """Blame the user's line, however deep in the package the warning arises."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)


def bullet_lines(lines: Iterable[str], most: int = 12) -> str:
    """Indent lines for a message, leaving out what would scroll its first line away."""
    lines = list(lines)
    rest = [f"... and {len(lines) - most} more"] if len(lines) > most else []
    return "".join(f"\n  {line}" for line in lines[:most] + rest)


def choices(names: Iterable[object], most: int = 20) -> str:
    """List what the user could have named instead."""
    shown = [repr(name) for name in names]
    if len(shown) > most:
        shown = [*shown[: most // 2], "...", *shown[-most // 2 :]]
    return ", ".join(shown) or "none"


def command_line(*words: str) -> str:
    """A `tensorkeep` command for a message. It can be pasted into a shell, whatever the paths in it hold."""
    return shlex.join(["tensorkeep", *words])


def format_size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.2f} TB"
