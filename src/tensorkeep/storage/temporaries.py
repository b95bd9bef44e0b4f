"""The temporary files in which local files are written, and how to tell those that a killed process has left.

A writer holds a lock on its file, which ends when it dies. No file is harmed if that misleads, as where each machine
has locks of its own: a writer whose temporary file is gone writes another.
"""

import contextlib
import io
import os
import re
import sys
import time
from collections.abc import Iterator

_NAME = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp", re.DOTALL)
_KEPT_OF_NAME = 64
_IDLE_SECONDS = 3600
"""Without locks, a file counts as abandoned when nothing has been written to it for so long."""
_MANY_FILES = 2000
_LISTING_SECONDS = 60

_listings: dict[str, tuple[float, list[str]]] = {}
"""For each large folder, until when its last listing is used, and that. Filling one would otherwise be quadratic."""


def temporary_name(name: str) -> str:
    folder, file = os.path.split(name)
    return os.path.join(folder, f".{file[:_KEPT_OF_NAME]}.{os.urandom(4).hex()}.tmp")


def final_name(file: str) -> str:
    """The name that a temporary file was going to get. Any other file has its final name already."""
    match = _NAME.fullmatch(file)
    return match[1] if match else file


@contextlib.contextmanager
def in_use(file: io.FileIO) -> Iterator[None]:
    """Keep `abandoned` from naming this file, even after it is closed. Windows deletes no open file anyway."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.dup(file.fileno())
            stack.callback(os.close, descriptor)
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def abandoned(path: str) -> list[str]:
    """The paths of the temporary files for `path` that nobody is writing."""
    folder, file = os.path.split(path)
    found = [os.path.join(folder, name) for name in _temporaries_in(folder) if final_name(name) == file[:_KEPT_OF_NAME]]
    return list(filter(_is_abandoned, found))


def _temporaries_in(folder: str) -> list[str]:
    until, found = _listings.get(folder, (0.0, []))
    if time.monotonic() < until:
        return found
    try:
        names = os.listdir(folder)
    except OSError:  # One may be allowed to write into a folder, and not to list it.
        return []
    found = list(filter(_NAME.fullmatch, names))
    if len(names) > _MANY_FILES:
        _listings[folder] = time.monotonic() + _LISTING_SECONDS, found
    return found


def _is_abandoned(path: str) -> bool:
    if sys.platform == "win32":
        return True
    import fcntl

    with contextlib.suppress(OSError), io.FileIO(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            return time.time() - os.stat(path).st_mtime > _IDLE_SECONDS
        return True
    return False
