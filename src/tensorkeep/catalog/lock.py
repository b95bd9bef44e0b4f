"""Refuse a second job on a run's folder. This is a courtesy: the commit protocol is safe without it.

It is a POSIX record lock. Such a lock belongs to one process, is not inherited by its workers, and ends when it dies.
"""

import contextlib
import errno
import os
import socket
import sys
import threading
import weakref
from dataclasses import dataclass

from tensorkeep.errors import ConflictError
from tensorkeep.storage.interface import Storage

_LOCK_NAME = ".tensorkeep-lock"


@dataclass
class _Lock:
    descriptor: int
    holds: int = 0


_locks: dict[str, _Lock] = {}
"""By path. Closing any descriptor of the file would end the lock, so all users in this process share one."""
_guard = threading.RLock()


class Hold:
    """Keeps the lock until it is released, leaves a `with` block, or is collected."""

    def __init__(self, path: str | None = None) -> None:
        self._path = path
        self.release = weakref.finalize(self, _release, path, os.getpid())
        with _guard:
            if path in _locks:
                _locks[path].holds += 1

    def again(self) -> "Hold":
        """Another hold on the same lock, which may outlast this one."""
        return Hold(self._path if self._path in _locks else None)

    def __enter__(self) -> "Hold":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def lock_run(storage: Storage, *, create: bool = True) -> Hold:
    """Raises `ConflictError` if another process has the lock. Without `create`, it writes nothing.

    Where there are no locks, as in an object store, on Windows and on some network file systems, it does nothing.
    """
    path = storage.local_path(_LOCK_NAME)
    if path is None or sys.platform == "win32":
        return Hold()
    with _guard:
        if path not in _locks:
            try:
                if create and not os.path.isdir(os.path.dirname(path)):
                    storage.prepare(())
                _locks[path] = _Lock(_acquire(path, storage.location, create=create))
            except OSError:
                return Hold()
        return Hold(path)


def _acquire(path: str, place: str, *, create: bool) -> int:
    import fcntl

    while True:
        with contextlib.ExitStack() as undo:
            descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o666)
            undo.callback(os.close, descriptor)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    os.unlink(path)
                    raise
                raise _refusal(place, os.read(descriptor, 200)) from None
            if _is_still_there(descriptor, path):  # Otherwise its last holder has just deleted it.
                with contextlib.suppress(OSError):
                    os.ftruncate(descriptor, 0)
                    os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
                undo.pop_all()
                return descriptor


def _refusal(place: str, holder: bytes) -> ConflictError:
    who = f" ({holder.decode(errors='replace')})" if holder else ""
    return ConflictError(
        f"Another job{who} is training in {place}, and a run has one writer. Stop it, or give this job a folder of "
        "its own."
    )


def _is_still_there(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def _release(path: str | None, process: int) -> None:
    if path is None or process != os.getpid():
        return
    with _guard:
        lock = _locks[path]
        lock.holds -= 1
        if lock.holds == 0:
            del _locks[path]
            with contextlib.suppress(OSError):
                if _is_still_there(lock.descriptor, path):
                    os.unlink(path)
            os.close(lock.descriptor)


def _after_fork_in_child() -> None:
    global _guard
    _guard = threading.RLock()
    for lock in _locks.values():
        os.close(lock.descriptor)
    _locks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
