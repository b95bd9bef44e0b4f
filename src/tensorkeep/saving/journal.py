"""What `log` is told: the curves, and which values belong to which checkpoint."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch

from tensorkeep.catalog.metrics import checked_metrics, storable_name
from tensorkeep.errors import DamagedError, FallbackWarning, warn
from tensorkeep.sources.history import ROW, Curves, History, stored_history
from tensorkeep.sources.stored import InRun

_MOST_ON_DEVICE = 4096
"""How many logged tensors may wait on their device before they are all read."""


class Journal:
    def __init__(self, history: History | None = None, resumed_step: int = 0) -> None:
        self.history = history or History()
        self._ahead = self.history.rows_from(resumed_step)
        """The rows that the next save may have as its metrics, kept apart so that a save need not search all rows."""
        self._on_device: list[tuple[int, torch.Tensor]] = []
        """Values that are not read from their device yet, each with the offset of its row."""

    @property
    def names(self) -> Collection[str]:
        return self.history.numbers

    def after(self, latest: InRun) -> "Journal":
        """A journal in which the curves of a checkpoint come before what has been logged here."""
        try:
            history = stored_history(latest)
        except DamagedError as error:
            warn(FallbackWarning(f"{error}\nThe run's curves begin anew."))
            return self
        history.extend(self.curves())
        return Journal(history)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        history = self.history
        for name, value in values.items():
            number = history.numbers.get(name)
            if number is None or type(value) is not float:  # A float under a known name needs no check.
                value = self._as_float(name, value)
                number = history.numbers.setdefault(storable_name(name), len(history.numbers))
            history.tail += ROW.pack(number, step, value)
        if len(self._on_device) > _MOST_ON_DEVICE:
            self._read_from_device()

    def for_save(
        self, step: int, given: Mapping[str, float], only: Collection[str] | None = None
    ) -> tuple[dict[str, float], dict[str, object]]:
        """The checkpoint's metrics, and its history part. `only` names the logged values that may be metrics."""
        self._read_from_device()
        self.history.add(step, {storable_name(name): value for name, value in given.items()})
        self._ahead = [row for row in self._ahead if row[0] >= step] + self.history.rows_from(step, tail_only=True)
        if only is not None:
            self._ahead = [row for row in self._ahead if row[0] > step or row[1] in only or row[1] in given]
        return {name: value for at, name, value in self._ahead if at == step}, self.history.to_part()

    def curves(self) -> Curves:
        self._read_from_device()
        return self.history.curves()

    def _as_float(self, name: str, value: Any) -> float:
        is_real_tensor = isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex()
        if not is_real_tensor or name not in self.history.numbers:
            return checked_metrics({name: value})[storable_name(name)]
        if value.is_cpu:
            return float(value.item())
        # Reading it now would make the training wait for the GPU.
        self._on_device.append((len(self.history.tail), value.detach().clone()))
        return math.nan

    def _read_from_device(self) -> None:
        for offset, tensor in self._on_device:
            number, step, _ = ROW.unpack_from(self.history.tail, offset)
            ROW.pack_into(self.history.tail, offset, number, step, tensor.item())
        self._on_device.clear()
