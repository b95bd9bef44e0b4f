"""What `log` is told: the curves, and which values belong to which checkpoint."""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import torch

from tensorkeep.catalog.metrics import checked_metrics, storable_name
from tensorkeep.errors import DamagedError, FallbackWarning, warn
from tensorkeep.sources.history import ROW, Curves, History, stored_history
from tensorkeep.sources.stored import InRun
from tensorkeep.tensors.devices import Reading

_MOST_ON_DEVICE = 4096
"""How many logged tensors may wait on a device that cannot say when it has worked them out."""


class Journal:
    """It belongs to the training thread, except for `rows_since`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        """Held while rows move. Adding one needs no lock."""
        self.go_on_from(History())

    def go_on_from(self, history: History, resumed_step: int = 0) -> None:
        with self._lock:
            self.history = history
            self._on_device: deque[tuple[int, Reading]] = deque()
            """Values that are not read from their device yet, each with the offset of its row in the tail."""
        self._ahead = history.rows_from(resumed_step)
        """The rows that the next save may have as its metrics, kept apart so that a save need not search all rows."""
        self._seen_waiting: Reading | None = None
        self._is_overdue = False

    @property
    def names(self) -> Collection[str]:
        return self.history.numbers

    def put_after(self, latest: InRun) -> None:
        """Have the curves of a checkpoint come before what has been logged here."""
        history = history_to_continue(latest)
        history.extend(self.curves())
        self.go_on_from(history)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        history = self.history
        for name, value in values.items():
            number = history.numbers.get(name)
            if number is None or type(value) is not float:  # A float under a known name needs no check.
                value = self._as_float(name, value)
                number = history.numbers.setdefault(storable_name(name), len(history.numbers))
            history.tail += ROW.pack(number, step, value)
        if self._on_device:
            self.read_from_device(only_ready=not self._is_overdue and len(self._on_device) <= _MOST_ON_DEVICE)

    def for_save(
        self, step: int, given: Mapping[str, float], only: Collection[str] | None = None
    ) -> tuple[dict[str, float], dict[str, object]]:
        """The checkpoint's metrics, and its history part. `only` names the logged values that may be metrics."""
        self.read_from_device()
        self.history.add(step, {storable_name(name): value for name, value in given.items()})
        self._ahead = [row for row in self._ahead if row[0] >= step] + self.history.rows_from(step, tail_only=True)
        if only is not None:
            self._ahead = [row for row in self._ahead if row[0] > step or row[1] in only or row[1] in given]
        with self._lock:
            return {name: value for at, name, value in self._ahead if at == step}, self.history.to_part()

    def curves(self) -> Curves:
        self.read_from_device()
        return self.history.curves()

    def rows_since(self, offset: int) -> tuple[list[str], bytes]:
        """The names, and the packed rows from this byte on, up to the first that is still on a device."""
        with self._lock:
            history = self.history
            end = len(history.tail)
            with contextlib.suppress(IndexError):
                first, reading = self._on_device[0]
                end = min(end, first)
                # This thread must not touch a device, so the next `log` reads what is still there after a whole beat.
                self._is_overdue, self._seen_waiting = reading is self._seen_waiting, reading
            pieces: list[bytes | bytearray] = []
            for chunk in history.chunks:
                pieces += [chunk[offset:]] if offset < len(chunk) else []
                offset = max(0, offset - len(chunk))
            return list(history.numbers), b"".join([*pieces, history.tail[offset:end]])

    def _as_float(self, name: str, value: Any) -> float:
        is_real_tensor = isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex()
        if not is_real_tensor or name not in self.history.numbers:
            return checked_metrics({name: value})[storable_name(name)]
        if value.is_cpu:
            return float(value.item())
        # Reading it now would make the training wait for the GPU.
        self._on_device.append((len(self.history.tail), Reading(value)))
        return math.nan

    def read_from_device(self, *, only_ready: bool = False) -> None:
        waiting, tail = self._on_device, self.history.tail
        while waiting and (not only_ready or waiting[0][1].is_ready):
            offset, reading = waiting[0]
            if offset < len(tail):  # Otherwise Ctrl-C came before its row was added.
                number, step, _ = ROW.unpack_from(tail, offset)
                ROW.pack_into(tail, offset, number, step, reading.read())
            waiting.popleft()
        self._is_overdue = False


def history_to_continue(latest: InRun) -> History:
    try:
        return stored_history(latest)
    except DamagedError as error:
        warn(FallbackWarning(f"{error}\nThe run's curves begin anew."))
        return History()
