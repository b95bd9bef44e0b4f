"""Read a checkpoint that its run may remove at any moment."""

from collections.abc import Callable
from typing import TypeVar

from tensorkeep.errors import CheckpointError, DamagedError, NotFoundError
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.resolve import resolve
from tensorkeep.storage.locations import Location

Result = TypeVar("Result")
SomeOpened = TypeVar("SomeOpened", bound=Opened)

_ATTEMPTS = 10


class GoneError(NotFoundError):
    """A checkpoint was removed after it was found."""


def read_unless_gone(opened: SomeOpened, read: Callable[[SomeOpened], Result]) -> Result:
    """Call `read`. A checkpoint that is removed meanwhile looks damaged, so this raises `GoneError` for it instead."""
    try:
        return read(opened)
    except CheckpointError as error:
        # The readers of other tools' files pass the system's error on.
        is_missing = type(error.__cause__) is FileNotFoundError
        if (is_missing or isinstance(error, DamagedError)) and opened.is_gone():
            raise GoneError(f"{opened.source} has been removed or replaced since it was opened.") from error
        raise


def read_source(source: "Location | Opened", read: Callable[[Opened], Result]) -> Result:
    """Call `read`, and again if the checkpoint is removed meanwhile and a name such as `@latest` now means another."""
    if isinstance(source, Opened):
        return read_unless_gone(source, read)
    opened = resolve(source)
    for _ in range(_ATTEMPTS):
        try:
            return read_unless_gone(opened, read)
        except GoneError as gone:
            opened = _resolve_again(source, gone)
    return read_unless_gone(opened, read)


def _resolve_again(source: Location, gone: GoneError) -> Opened:
    try:
        return resolve(source)
    except NotFoundError as error:
        raise NotFoundError(f"{gone} {error}") from gone
