"""Report a source that is removed in the middle of an average."""

from collections.abc import Callable
from typing import TypeVar

from tensorkeep.errors import CheckpointError, NotFoundError
from tensorkeep.sources.foreign import InForeign
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.resolve import GoneError, read_unless_gone
from tensorkeep.storage.locations import stat_of

Result = TypeVar("Result")


def read_or_report(opened: Opened, read: Callable[[Opened], Result]) -> Result:
    try:
        return read_unless_gone(opened, read)
    except CheckpointError as error:
        if not (isinstance(error, GoneError) or _is_deleted(opened, error)):
            raise
        raise NotFoundError(
            f"{opened.source} is gone: it was removed or replaced while it was being averaged, and nothing was "
            "written. Pin or copy the sources first, if a training is still pruning them."
        ) from error


def _is_deleted(opened: Opened, error: CheckpointError) -> bool:
    """Another tool's checkpoint has no notes that would tell. Its folder loses one file after the other."""
    if not isinstance(opened, InForeign):
        return False
    return isinstance(error.__cause__, FileNotFoundError) or not stat_of(opened.found.place)
