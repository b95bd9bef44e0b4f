"""One job at a time, off the training thread, whose failure cannot go unnoticed."""

import contextlib
import functools
import logging
import multiprocessing.util
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import Protocol

from tensorkeep.catalog import pending
from tensorkeep.storage.interface import Storage


class Waitable(Protocol):
    def wait(self) -> None: ...


_unreported: set[Waitable] = set()
_guarded_process = 0


class Background:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._done = threading.Event()
        self._done.set()
        self._process = os.getpid()
        self._error: BaseException | None = None

    @property
    def failed(self) -> bool:
        return self._error is not None

    @property
    def busy(self) -> bool:
        return not self._done.is_set() and self._process == os.getpid()

    def start(self, job: Callable[[], object]) -> None:
        before_threads()
        settle_at_exit(self)
        # Not a daemon: a script that ends without `close` still finishes its last save.
        thread = threading.Thread(target=self._run, args=(job,), name="tensorkeep-save", daemon=False)
        self._process = os.getpid()
        self._done.clear()
        pending.announce(self._storage, thread)
        try:
            thread.start()
        except RuntimeError:  # no thread is to be had, as in an `atexit` handler
            pending.withdraw(thread)
            self._run(job)

    def wait(self) -> None:
        if self.busy:
            self._done.wait()
        _unreported.discard(self)
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _run(self, job: Callable[[], object]) -> None:
        try:
            job()
            _unreported.discard(self)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            self._error = error
        finally:
            pending.withdraw(threading.current_thread())
            self._done.set()


@functools.cache
def before_threads() -> None:
    """`tempfile` holds a lock at its first use. A loader worker forked at that moment would wait for it for ever."""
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
    while _unreported:  # a save that ends now may yet set its mirror to work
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
        os._exit(1)  # by now nothing else can change the exit status
