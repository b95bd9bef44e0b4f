"""Background saves of this process, so that a read straight after one sees it."""

import os
import threading

from tensorkeep.storage.interface import Storage

_in_flight: dict[threading.Thread, str] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_flight.clear)


def announce(storage: Storage, thread: threading.Thread) -> None:
    _in_flight[thread] = storage.identity


def withdraw(thread: threading.Thread) -> None:
    _in_flight.pop(thread, None)


def wait_for_saves(storage: Storage) -> None:
    if threading.current_thread() not in _in_flight:
        for thread, identity in list(_in_flight.items()):
            if identity == storage.identity and thread.is_alive():
                thread.join()
