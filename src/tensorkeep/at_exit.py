"""Have the end of the process wait for background work, and fail if that has failed unnoticed."""

import logging
import multiprocessing.util
import os
import sys
import traceback
from collections.abc import Callable

_awaited: set[Callable[[], object]] = set()
"""Each waits for some work, and raises if that has failed."""
_told: set[Callable[[BaseException | None], object]] = set()
"""Each is called after those, with the error of one that has failed."""
_guarded_process = 0


def await_at_exit(wait: Callable[[], object]) -> None:
    _guard_process()
    _awaited.add(wait)


def tell_at_exit(tell: Callable[[BaseException | None], object]) -> None:
    _guard_process()
    _told.add(tell)


def forget_at_exit(function: Callable[..., object]) -> None:
    _awaited.discard(function)
    _told.discard(function)


def _guard_process() -> None:
    global _guarded_process
    if _guarded_process != os.getpid():
        _guarded_process = os.getpid()
        _awaited.clear()
        _told.clear()
        # Unlike `atexit`, this also runs in processes that `multiprocessing` started, and after their children end.
        multiprocessing.util.Finalize(None, _fail_if_any_work_did, exitpriority=-1000)


def _fail_if_any_work_did() -> None:
    failed = None
    while _awaited:  # A save that ends now may yet set its mirror to work.
        try:
            _awaited.pop()()
        except Exception as error:
            failed = error
            print("tensorkeep: background work failed, and nothing waited for it.", file=sys.stderr)
            traceback.print_exc()
    while _told:
        _told.pop()(failed)
    if failed:
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # By now nothing else can change the exit status.
