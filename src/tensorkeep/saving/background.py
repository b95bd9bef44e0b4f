"""Work off the training thread, whose failure cannot go unnoticed."""

import contextlib
import functools
import logging
import multiprocessing.util
import os
import sys
import tempfile
import threading
import traceback
from collections import deque
from collections.abc import Callable
from typing import Protocol

from tensorkeep.catalog import in_flight
from tensorkeep.storage.interface import Storage


class Waitable(Protocol):
    def wait(self) -> None: ...


_unreported: set[Waitable] = set()
"""Work that is under way, or whose failure nobody has been told of yet."""
_guarded_process = 0
"""The id of the process whose exit waits for that work."""


class Background:
    """Does jobs in order. After a failure, jobs are dropped until `wait` has raised it."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._error: BaseException | None = None
        self._reset()

    @property
    def failed(self) -> bool:
        return self._error is not None

    @property
    def busy(self) -> bool:
        return not self._idle.is_set() and self._process == os.getpid()

    def submit(self, job: Callable[[], object]) -> None:
        if self._process != os.getpid():  # A forked child has our fields, but not our thread.
            self._reset()
        with self._lock:
            if self.failed:
                return
            self._jobs.append(job)
            if self.busy:
                return
            self._idle.clear()
        before_threads()
        settle_at_exit(self)
        # It is no daemon, so that a script which ends without `close` still finishes its last save.
        thread = threading.Thread(target=self._work, name="tensorkeep-save", daemon=False)
        in_flight.announce(self._storage, thread)
        try:
            thread.start()
        except RuntimeError:  # No thread is to be had, as in an `atexit` handler.
            in_flight.withdraw(thread)
            self._work()

    def wait(self) -> None:
        if self.busy:
            self._idle.wait()
        settled(self)
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _reset(self) -> None:
        self._process, self._lock = os.getpid(), threading.Lock()
        self._jobs: deque[Callable[[], object]] = deque()
        self._idle = threading.Event()
        self._idle.set()

    def _work(self) -> None:
        while self._has_more():
            try:
                self._jobs.popleft()()
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)
                self._error = error
        in_flight.withdraw(threading.current_thread())

    def _has_more(self) -> bool:
        """Whether there is a job to do. If not, this thread ends, and the next job starts another."""
        with self._lock:
            if self._jobs and not self.failed:
                return True
            self._jobs.clear()
            if not self.failed:
                settled(self)
            self._idle.set()
            return False


@functools.cache
def before_threads() -> None:
    """Use `tempfile` once on this thread, before any thread of ours does.

    It holds a lock at its first use, and a loader worker that is forked at that moment would wait for it for ever.
    """
    with contextlib.suppress(OSError):
        tempfile.TemporaryFile().close()


def settle_at_exit(work: Waitable) -> None:
    """If nobody else waits for this work, the end of the process does, and fails if it has."""
    global _guarded_process
    if _guarded_process != os.getpid():
        _guarded_process = os.getpid()
        _unreported.clear()
        # Unlike `atexit`, this also runs in processes that `multiprocessing` started, and after their children end.
        multiprocessing.util.Finalize(None, _fail_if_a_save_did, exitpriority=-1000)
    _unreported.add(work)


def settled(work: Waitable) -> None:
    _unreported.discard(work)


def _fail_if_a_save_did() -> None:
    failed = False
    while _unreported:  # A save that ends now may yet set its mirror to work.
        try:
            _unreported.pop().wait()
        except Exception:
            failed = True
            print("tensorkeep: background work failed, and nothing waited for it.", file=sys.stderr)
            traceback.print_exc()
    if failed:
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # By now nothing else can change the exit status.
