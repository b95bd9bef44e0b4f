"""Say what a failed read or write means to the user."""

import contextlib
import errno
from collections.abc import Iterator

from tensorkeep.errors import CheckpointError, ConflictError
from tensorkeep.messages import format_size
from tensorkeep.storage.interface import Chunks, Storage

_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
REFUSALS = {errno.EPERM, errno.EACCES, errno.EIO, errno.EBUSY, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
"""How mounts say that they lack a call, and how Windows says that a file is open."""


class UnreachableError(OSError):
    """An object store did not answer within the time allowed. A later attempt may succeed."""


class MissingCallError(OSError):
    """The file system refuses a call without which a save would not be safe."""


class DiskFullError(CheckpointError):
    """A write failed because the disk is full, or because of a quota or a limit on file size."""

    needed = 0
    """The bytes that were to be written, if that is known."""


def is_full(error: OSError) -> bool:
    return error.errno in _FULL


def delete_if_possible(storage: Storage, name: str) -> OSError | None:
    """Delete a file that does no harm if it stays. Returns the error if the system refused."""
    try:
        storage.delete(name)
    except OSError as error:
        if error.errno not in REFUSALS and not isinstance(error, PermissionError):
            raise
        return error
    return None


@contextlib.contextmanager
def attempting(action: str) -> Iterator[None]:
    """Turn the system's error into one that begins "Could not `action`"."""
    try:
        yield
    except CheckpointError:  # `NotFoundError` is an `OSError` too
        raise
    except OSError as error:
        raise CheckpointError(f"Could not {action}: {error}") from error


def put_file(storage: Storage, name: str, chunks: Chunks, size: int, *, overwrite: bool = True) -> None:
    """Write a file that belongs to no run, atomically and durably."""
    place = f"{storage.location}/{name}"
    try:
        storage.put(name, chunks, overwrite=overwrite)
    except CheckpointError:
        raise
    except OSError as error:
        if isinstance(error, FileExistsError) and not overwrite:
            raise ConflictError(f"{place} exists. Choose another name, or pass overwrite=True.") from None
        raise write_error(error, storage, place, size) from error


def write_error(error: OSError, storage: Storage, place: str, needed: int) -> CheckpointError:
    if not is_full(error):
        return CheckpointError(f"Could not save to {place}: {error}. What was saved before is intact.")
    room = f"It needs {needed:,} bytes ({format_size(needed)})"
    with contextlib.suppress(OSError):
        free = storage.free_bytes()
        if free is not None:
            room += f", and {free:,} ({format_size(free)}) are free"
    full = DiskFullError(
        f"Could not save to {place}: {error.strerror}. {room}. What was saved before is intact. "
        "Free some space or raise the limit, then save again."
    )
    full.needed = needed
    return full
