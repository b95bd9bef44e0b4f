"""Time the phases of a save, and show them in torch's profiler."""

import contextlib
import sys
import time
from collections.abc import Iterator

PHASES = ("admit", "capture", "freeze", "hash", "place", "write", "commit", "follow_up")


class Stopwatch:
    """For one thread at a time. A phase inside another does not count for the outer one."""

    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._current: str | None = None
        self._since = self.began

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._turn_to(name)
        try:
            with _profiled(f"tensorkeep.{name}"):
                yield
        finally:
            self._turn_to(outer)

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.began

    @property
    def own_work(self) -> float:
        """The seconds of the phases in which a rank does not wait for others."""
        return self.seconds["capture"] + self.seconds["hash"] + self.seconds["write"]

    def _turn_to(self, name: str | None) -> str | None:
        now, before = time.perf_counter(), self._current
        if before:
            self.seconds[before] += now - self._since
        self._current, self._since = name, now
        return before


def _profiled(label: str) -> contextlib.AbstractContextManager[object]:
    profiler = sys.modules.get("torch.profiler")  # The commands write too, and do not import torch.
    return profiler.record_function(label) if profiler else contextlib.nullcontext()
