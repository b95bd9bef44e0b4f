"""Keep worker processes alive when a signal is sent to the whole job.

A scheduler's SIGTERM or a terminal's Ctrl-C or SIGHUP reaches every process of the job. The training only notes the
signal, and saves when its step has ended. If the workers died at once, that step would fail for want of a batch.

There are two shields, because there are two kinds of child:

- The workers of a `ResumableLoader` are known to be workers, and run our code as they start, whether they are forked
  or spawned. `WorkerShield` simply makes them do nothing on these signals.
- Any other process that is forked during a training loop may be a plain `DataLoader`'s worker, or something unrelated.
  `ChildShield` holds back each signal only until it is clear whether the parent has received it too.

Both are handlers. A blocked or ignored signal would stay so in every program that the child starts.
"""

import contextlib
import ctypes
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import time
import weakref
from collections.abc import Collection
from types import FrameType

from tensorkeep.tensors import private_torch

HAS_CHILD_SHIELD = hasattr(os, "memfd_create")
ENDING_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT", "SIGHUP") if hasattr(signal, name)
)
HANGUP: int | None = getattr(signal, "SIGHUP", None)

_NO_WAKEUP = -1
_GRACE = 0.2
"""For how many seconds a child waits to see whether its parent receives the same signal."""


def unless_under_nohup(signals: Collection[int]) -> list[int]:
    """A job that ignores SIGHUP is meant to outlive its terminal, and so are the programs that it starts."""
    return [number for number in signals if number != HANGUP or signal.getsignal(number) != signal.SIG_IGN]


class WorkerShield:
    """Created in the training's process, and installed in each worker of a `ResumableLoader`.

    If the training dies instead of ending its step, torch's watchdog ends the workers.
    """

    def __init__(self) -> None:
        self._parent_is_exiting = multiprocessing.RawValue("b", 0)
        # At exit, multiprocessing sends SIGTERM to its children and waits for them. This sets the flag just before.
        multiprocessing.util.Finalize(self, setattr, (self._parent_is_exiting, "value", 1), exitpriority=100)

    def install(self) -> None:
        for number in unless_under_nohup(ENDING_SIGNALS):
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM and self._parent_is_exiting.value:
            os._exit(0)


class ReceivedSignals:
    """The signals that a training has received and not yet dealt with, in a file that its forked children can read.

    Python writes each signal's number there the moment that it arrives, even during a long call into torch.
    """

    def __init__(self) -> None:
        self._descriptor = os.memfd_create("tensorkeep-signals")
        os.set_blocking(self._descriptor, False)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        _replace_wakeup(_NO_WAKEUP, self._descriptor)

    def add(self, number: int) -> None:
        os.write(self._descriptor, bytes([number]))

    def has_any(self, signals: Collection[int]) -> bool:
        arrived = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
        return any(number in arrived for number in signals)

    def stop_listening(self) -> None:
        _replace_wakeup(self._descriptor, _NO_WAKEUP)

    def close(self) -> None:
        self.stop_listening()
        os.ftruncate(self._descriptor, 0)


class ChildShield:
    """Created in a newly forked child, with the signals that its parent is watching."""

    def __init__(self, signals: Collection[int], in_parent: ReceivedSignals) -> None:
        self._in_parent, self._parent = in_parent, os.getppid()
        self._earlier = {number: signal.getsignal(number) for number in signals}
        self._is_loader_worker = False
        self._process = os.getpid()
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)

    def install(self) -> None:
        for number, earlier in self._earlier.items():
            if earlier != signal.SIG_IGN:
                signal.signal(number, self._handle)
        # A handler waits for the main thread, which may be stuck. A signal that ends the process must not wait.
        _replace_wakeup(_NO_WAKEUP, self._writer)
        threading.Thread(target=self._watch, name="tensorkeep-shield", daemon=True).start()
        with contextlib.suppress(private_torch.MissingFromTorch):
            private_torch.after_worker_signal_handlers(self._install_in_loader_worker)

    def uninstall(self) -> None:
        """For a process that was forked from the shielded one, and so lacks its thread."""
        for number, earlier in self._earlier.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, earlier)
        _replace_wakeup(self._writer, _NO_WAKEUP)

    def _install_in_loader_worker(self) -> None:
        """Torch has just replaced the handler of SIGTERM by one that ends the worker."""
        if signal.SIGTERM in self._earlier and os.getpid() == self._process:
            self._is_loader_worker, self._earlier[signal.SIGTERM] = True, signal.SIG_DFL
            signal.signal(signal.SIGTERM, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        earlier = self._earlier[number]
        if not callable(earlier):
            os.write(self._writer, bytes([number]))  # If the child has an event loop, the thread has not been told.
        elif not self._is_for_whole_job():
            earlier(number, frame)

    def _watch(self) -> None:
        while True:
            number = os.read(self._reader, 1)[0]
            if signal.getsignal(number) != self._handle or callable(self._earlier[number]):
                continue
            if not self._is_for_whole_job():
                self._die_of(number)
            elif number == signal.SIGTERM:
                self._exit_after_parent_has_saved()
            # Any other signal to the whole job is for the parent to deal with, and is dropped here.

    def _is_for_whole_job(self) -> bool:
        deadline = time.monotonic() + _GRACE
        while not self._is_parent_stopping() and time.monotonic() < deadline:
            time.sleep(0.002)
        return self._is_parent_stopping()

    def _is_parent_stopping(self) -> bool:
        return os.getppid() == self._parent and self._in_parent.has_any(self._earlier)

    def _exit_after_parent_has_saved(self) -> None:
        while self._is_parent_stopping():
            time.sleep(0.01)
        os._exit(0)

    def _die_of(self, number: int) -> None:
        if number == signal.SIGTERM and self._is_loader_worker:
            os._exit(0)  # This is what torch makes a worker do when its loader ends it.
        ctypes.pythonapi.PyOS_setsig(number, None)  # Unlike `signal.signal`, this works off the main thread.
        signal.raise_signal(number)


def _replace_wakeup(expected: int, new: int) -> None:
    """Python writes signals' numbers to one descriptor. If an event loop has it, the handlers alone must do."""
    current = signal.set_wakeup_fd(new)
    if current != expected:
        signal.set_wakeup_fd(current)
