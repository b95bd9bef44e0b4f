"""Keep loader workers alive when a signal is sent to the whole job.

A scheduler's SIGTERM or a terminal's Ctrl-C reaches every process of the job. The training only notes the signal, and
saves when its step has ended. If the workers died at once, that step would fail for want of a batch.

There are two shields, because there are two kinds of child:

- The workers of a `ResumableLoader` are known to be workers, and run our code as they start, whether they are forked
  or spawned. `WorkerShield` simply makes them ignore the signals.
- Any other process that is forked during a training loop may be a plain `DataLoader`'s worker, or something unrelated.
  `shield_forked_child` holds back each signal only until it is clear whether the parent has received it too.
"""

import mmap
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import time
from types import FrameType

_GRACE = 10.0
"""For how many seconds a child waits to see whether its parent receives the same signal."""
_GRACE_IF_FROM_PARENT = 0.1

_stopping = mmap.mmap(-1, 1)
"""One byte that forked children can read. It is set from a signal's arrival until the loop has dealt with it."""


def set_stopping(stopping: bool) -> None:
    """Tell forked children whether this process has a signal that it has yet to deal with."""
    _stopping[0] = int(stopping)


def unblock(signals: list[signal.Signals]) -> None:
    """Let this process receive signals that it may have had blocked as a shielded child."""
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)


class WorkerShield:
    """Created in the training's process, and installed in each worker of a `ResumableLoader`.

    If the training dies instead of ending its step, torch's watchdog ends the workers.
    """

    def __init__(self) -> None:
        self._parent_is_exiting = multiprocessing.RawValue("b", 0)
        # At exit, multiprocessing sends SIGTERM to its children and waits for them. This sets the flag just before.
        multiprocessing.util.Finalize(self, setattr, (self._parent_is_exiting, "value", 1), exitpriority=100)

    def install(self) -> None:
        ignored = [signal.SIGINT]
        if hasattr(signal, "SIGUSR1"):
            ignored.append(signal.SIGUSR1)
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        unblock([signal.SIGTERM, *ignored])

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        if self._parent_is_exiting.value:
            os._exit(0)


def shield_forked_child(signals: set[signal.Signals]) -> None:
    """Call this in every newly forked child, with the signals that its parent was watching, if any."""
    global _stopping
    parent_stopping = _stopping
    _stopping = mmap.mmap(-1, 1)  # The child may run a loop, and have children, of its own.
    if not signals or not hasattr(signal, "sigwaitinfo"):
        return
    # A handler would not do, because torch replaces a worker's handlers. So a thread takes the blocked signals.
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    threading.Thread(target=_hold_signals, args=(signals, os.getppid(), parent_stopping), daemon=True).start()


def _hold_signals(signals: set[signal.Signals], parent: int, parent_stopping: mmap.mmap) -> None:
    while True:
        received = signal.sigwaitinfo(signals)
        from_parent = received.si_pid == parent
        deadline = time.monotonic() + (_GRACE_IF_FROM_PARENT if from_parent else _GRACE)
        while not parent_stopping[0] and time.monotonic() < deadline and os.getppid() == parent:
            time.sleep(0.002)
        if not parent_stopping[0]:
            _deliver(received.si_signo, signals, from_parent)
        elif received.si_signo == signal.SIGTERM:
            _exit_after_parent_has_saved(parent, parent_stopping)
        # Any other signal to the whole job is for the parent to deal with, and is dropped here.


def _exit_after_parent_has_saved(parent: int, parent_stopping: mmap.mmap) -> None:
    while parent_stopping[0] and os.getppid() == parent:
        time.sleep(0.01)
    os._exit(0)


def _deliver(number: int, blocked: set[signal.Signals], from_parent: bool) -> None:
    """Give a signal that was meant for this process alone the effect that it would have had without the shield."""
    if number == signal.SIGTERM and from_parent and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        os._exit(0)  # This is what torch makes a worker do when its parent ends it.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
