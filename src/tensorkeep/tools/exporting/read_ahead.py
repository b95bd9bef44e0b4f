"""Read the next windows on another thread while the last one is being written."""

import queue
import threading
from collections.abc import Generator, Iterator

_WINDOWS_AHEAD = 4


def read_ahead(windows: Iterator[memoryview]) -> Generator[memoryview, None, None]:
    """Yield the same windows, and raise the same error. Closing the generator ends the thread."""
    ready: queue.SimpleQueue[memoryview | BaseException | None] = queue.SimpleQueue()
    room = threading.Semaphore(_WINDOWS_AHEAD)
    abandoned = threading.Event()

    def read() -> None:
        try:
            for window in windows:
                ready.put(window)
                room.acquire()
                if abandoned.is_set():
                    return
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    thread = threading.Thread(target=read, name="tensorkeep-read-ahead", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # At a thread limit or at shutdown, this thread does the reading.
        yield from windows
        return
    try:
        for item in iter(ready.get, None):
            if isinstance(item, BaseException):
                raise item
            room.release()
            yield item
    finally:
        abandoned.set()
        room.release()
        thread.join()
