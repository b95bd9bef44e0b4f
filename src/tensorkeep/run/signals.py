"""Turn signals into a flag while a loop runs, so that a step is never cut in half."""

import contextlib
import mmap
import os
import signal
import threading
import time
from collections.abc import Iterable
from types import FrameType
from typing import Any

DEFAULT_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name))

_listening: list["SignalWatch"] = []
_stopping = mmap.mmap(-1, 1)
"""Shared with forked children: set from a signal until the loop has dealt with it."""
_GRACE = 10.0
_GRACE_IF_FROM_PARENT = 0.1


class SignalWatch:
    def __init__(self, signals: Iterable[int] | None) -> None:
        self._signals = [signal.Signals(number) for number in signals or ()]
        self._earlier: dict[int, Any] = {}
        self.received = 0
        self._interrupted = False

    def start(self) -> None:
        if self in _listening or threading.current_thread() is not threading.main_thread():
            return
        for number in self._signals:
            self._earlier[number] = signal.signal(number, self._handle) or signal.SIG_DFL
        if hasattr(signal, "pthread_sigmask"):  # this may be a shielded child that has begun a loop of its own
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self._signals)
        _listening.append(self)

    def stop(self, *, honoured: bool = False) -> None:
        """Hand a pending signal to the earlier handler. That comes after the save, since many such handlers exit."""
        if self not in _listening or threading.current_thread() is not threading.main_thread():
            return
        _listening.remove(self)
        for number, earlier in self._earlier.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, earlier)
        pending, self.received, _stopping[0] = self.received, 0, 0
        self._interrupted = False
        if pending and not (honoured and self._earlier[pending] in (signal.SIG_DFL, signal.default_int_handler)):
            self._pass_on(pending, None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self not in _listening:  # a later handler has chained to this one
            self._pass_on(number, frame)
        elif number == signal.SIGINT and self._interrupted:
            self.received, self._interrupted = 0, False
            raise KeyboardInterrupt
        else:
            if not self.received:
                _acknowledge(number)
            self.received, _stopping[0] = self.received or number, 1
            self._interrupted |= number == signal.SIGINT

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        earlier = self._earlier[number]
        if callable(earlier):
            earlier(number, frame)
        elif earlier == signal.SIG_DFL:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def _acknowledge(number: int) -> None:
    """A long step would make the signal seem lost. Not through `logging`, which the signal may have interrupted."""
    again = " Press Ctrl-C again to stop at once." if number == signal.SIGINT else ""
    with contextlib.suppress(OSError):
        os.write(2, f"tensorkeep: {signal.Signals(number).name}; saving when this step ends.{again}\n".encode())


def _shield_child() -> None:
    """A signal to the whole job reaches loader workers too, and they must not die before the step has ended."""
    global _stopping
    parents, _stopping = _stopping, mmap.mmap(-1, 1)
    numbers = {number for watch in _listening for number in watch._signals}
    for watch in reversed(_listening):
        for number, earlier in watch._earlier.items():
            signal.signal(number, earlier)
    _listening.clear()
    if numbers and hasattr(signal, "sigwaitinfo"):
        # Blocked, because torch replaces a worker's handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        threading.Thread(target=_hold_signals, args=(numbers, os.getppid(), parents), daemon=True).start()


def _hold_signals(numbers: set[signal.Signals], parent: int, stopping: mmap.mmap) -> None:
    while True:
        info = signal.sigwaitinfo(numbers)
        deadline = time.monotonic() + (_GRACE_IF_FROM_PARENT if info.si_pid == parent else _GRACE)
        while not stopping[0] and time.monotonic() < deadline and os.getppid() == parent:
            time.sleep(0.002)
        if stopping[0] and info.si_signo != signal.SIGTERM:
            continue
        if stopping[0]:
            while stopping[0] and os.getppid() == parent:
                time.sleep(0.01)
            os._exit(0)
        # It was meant for this process alone, so it takes its ordinary course.
        if (
            info.si_signo == signal.SIGTERM
            and info.si_pid == parent
            and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        ):
            os._exit(0)  # as torch has a worker do when its parent ends it
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
        signal.raise_signal(info.si_signo)
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shield_child)
