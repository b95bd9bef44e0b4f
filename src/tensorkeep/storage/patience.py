"""Read from a place that may not answer, and do not wait long for it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

from tensorkeep.storage.interface import Storage
from tensorkeep.storage.locations import open_storage

Result = TypeVar("Result")

PATIENCE = 3.0
"""The seconds for which something that can do without an answer waits for a disk or a store."""


def impatient(storage: Storage, patience: float = PATIENCE) -> Storage:
    """The same storage with a short timeout, so that an abandoned request is not tried again for minutes."""
    return open_storage(storage.location, patience) if storage.traits.slow_requests else storage


class Glance(Generic[Result]):
    """Reads on a thread of its own, since a call to a mount that hangs cannot be interrupted."""

    def __init__(self, read: Callable[[], Result]) -> None:
        self._read = read
        self._last: Future[Result] | None = None

    def result(self, patience: float) -> Result:
        """Raises what the read raises, or `TimeoutError`. While an earlier read hangs, it raises at once."""
        if self._last is None or self._last.done():
            self._last = Future()
            try:
                threading.Thread(target=self._work, args=[self._last], name="tensorkeep-glance", daemon=True).start()
            except RuntimeError as error:  # No thread can start at a thread limit or at shutdown.
                self._last.set_exception(error)
            wait([self._last], patience)
        if not self._last.done():
            raise TimeoutError(f"it gave no answer within {patience:g} s")
        return self._last.result()

    def _work(self, future: Future[Result]) -> None:
        try:
            future.set_result(self._read())
        except Exception as error:
            future.set_exception(error)
