"""Say what a failed write means to the user."""

import contextlib
import errno

from tensorkeep.errors import CheckpointError, format_size
from tensorkeep.storage.interface import Storage

_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


class UnreachableError(OSError):
    """A store has not answered for as long as was allowed. It may again."""


class DiskFullError(CheckpointError):
    """The disk, a quota or a limit on file size was in the way."""


def write_error(error: OSError, storage: Storage, place: str, needed: int) -> CheckpointError:
    if error.errno not in _FULL:
        return CheckpointError(f"Could not save to {place}: {error}. What was saved before is intact.")
    room = f"It needs {needed:,} bytes ({format_size(needed)})"
    with contextlib.suppress(OSError):
        if (free := storage.free_bytes()) is not None:
            room += f", and {free:,} ({format_size(free)}) are free"
    return DiskFullError(
        f"Could not save to {place}: {error.strerror}. {room}. What was saved before is intact. "
        "Free some space or raise the limit, then save again."
    )
