"""Report a source that is removed in the middle of an average."""

from collections.abc import Callable
from typing import TypeVar

from tensorkeep.errors import CheckpointError, NotFoundError
from tensorkeep.sources.opened import Opened

Result = TypeVar("Result")


def read_or_report(opened: Opened, read: Callable[[Opened], Result]) -> Result:
    """Call `read`. Unlike `read_source`, this does not try again: earlier sources may have been added already."""
    try:
        return read(opened)
    except CheckpointError as error:
        # A folder that is being deleted loses one file after the other, so a missing file counts too.
        is_file_missing = type(error.__cause__) is FileNotFoundError
        if not (is_file_missing or opened.is_gone()):
            raise
        raise NotFoundError(
            f"{opened.source} is gone: it was removed or replaced while it was being averaged, and nothing was "
            "written. Pin or copy the sources first, if a training is still pruning them."
        ) from error
