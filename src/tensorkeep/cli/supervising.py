"""Run a command as if it were this process, but outlast a launcher that a signal kills before its training has saved.

A shell script, `swift` and `llamafactory-cli` all die of SIGTERM at once, and pass it to nobody. A scheduler would then
take the job for ended, and kill the rest.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from typing import NoReturn

import psutil

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_WITNESS_DIES_WITHIN_SECONDS = 0.5
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def run_command(command: list[str]) -> int:
    """Returns its status, which is negative if a signal killed it."""
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, lambda *_: None)  # The console gives Ctrl-C to the command itself.
        return subprocess.call(command)
    return _Supervisor(command).wait()


def exit_like(status: int) -> NoReturn:
    if status < 0:
        import resource  # Windows has neither this nor a negative status.

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the command's.
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
        status = 128 - status  # A container's first process survives that.
    sys.exit(status)


class _Supervisor:
    def __init__(self, command: list[str]) -> None:
        self._arrived: list[int] = []
        self._signal = 0
        self._group_has_it = False
        self._launcher_is_gone = False
        self._told: set[int] = set()
        self._witness = _start_witness()
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self._command = subprocess.Popen(
            command, close_fds=False, preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        )
        for number in (getattr(signal, name) for name in _PASSED_ON):
            if signal.getsignal(number) != signal.SIG_IGN:  # As under `nohup`.
                signal.signal(number, self._handle)

    def wait(self) -> int:
        while (ended := os.wait())[0] != self._command.pid:
            pass
        status = self._command.returncode = os.waitstatus_to_exitcode(ended[1])
        if status and self._signal:
            self._launcher_is_gone = True
            while self._pass_on():  # Each that ends may leave further orphans.
                os.wait()
        self._witness.communicate()
        return status

    def _handle(self, number: int, frame: object) -> None:
        self._arrived.append(number)
        if len(self._arrived) == 1:  # Otherwise this call has interrupted another, which goes on to this signal.
            while self._arrived:
                self._take(self._arrived[0])
                self._arrived.pop(0)

    def _take(self, number: int) -> None:
        try:
            self._witness.wait(_WITNESS_DIES_WITHIN_SECONDS)
        except subprocess.TimeoutExpired:
            self._group_has_it = False
        else:
            self._group_has_it, self._witness = True, _start_witness()
        self._signal, self._told = number, set()
        self._pass_on()

    def _pass_on(self) -> bool:
        """Signal the command, or else the orphans that it left. Returns whether there are any."""
        children = [child.pid for child in psutil.Process().children() if child.pid != self._witness.pid]
        for pid in set(children if self._launcher_is_gone else [self._command.pid]) - self._told:
            self._told.add(pid)
            with contextlib.suppress(OSError):
                if not (self._group_has_it and os.getpgid(pid) == os.getpgrp()):
                    os.kill(pid, self._signal)
        return bool(children)


def _start_witness() -> subprocess.Popen[bytes]:
    """It dies of a signal that went to the whole process group, which the command must then not get a second time."""
    idle = [sys.executable, "-I", "-S", "-c", "input()"]
    return subprocess.Popen(idle, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))
