"""What `log` is told: the curves, and which values belong to which checkpoint."""

import math
import operator
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from tensorkeep.catalog.metrics import checked_metrics
from tensorkeep.sources.history import ROW, Curves, History

_MOST_ON_DEVICE = 4096


class Journal:
    def __init__(self, history: History | None = None, saved_step: int = -1) -> None:
        self.history = history or History()
        self.saved_step = saved_step
        self.late: deque[tuple[int, dict[str, float]]] = deque()
        """Values for steps that were saved already. The background thread turns them into notes."""
        self._ahead = self.history.rows_from(saved_step)
        self._on_device: list[tuple[int, torch.Tensor]] = []

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if step <= self.saved_step:
            self.late.append((step, checked_metrics(values)))
        history = self.history
        for name, value in values.items():
            number = history.numbers.get(name)
            if number is None or type(value) is not float:
                value = self._number(name, value)
                number = history.numbers.setdefault(name, len(history.numbers))
            history.tail += ROW.pack(number, step, value)
        if len(self._on_device) > _MOST_ON_DEVICE:
            self._fetch()

    def for_save(self, step: int, given: Mapping[str, float]) -> tuple[dict[str, float], dict[str, object]]:
        """The checkpoint's metrics, and its history part."""
        self._fetch()
        self.history.add(step, given)
        self._ahead = [row for row in self._ahead if row[0] >= step] + self.history.rows_from(step, tail_only=True)
        return {name: value for at, name, value in self._ahead if at == step}, self.history.to_part()

    def curves(self) -> Curves:
        self._fetch()
        return self.history.curves()

    def _number(self, name: str, value: Any) -> float:
        if (
            not isinstance(value, torch.Tensor)
            or value.numel() != 1
            or value.is_complex()
            or name not in self.history.numbers
        ):
            return checked_metrics({name: value})[name]
        if value.is_cpu:
            return value.item()
        # Reading it now would make the training wait for the GPU.
        self._on_device.append((len(self.history.tail), value.detach().clone()))
        return math.nan

    def _fetch(self) -> None:
        for offset, tensor in self._on_device:
            number, step, _ = ROW.unpack_from(self.history.tail, offset)
            ROW.pack_into(self.history.tail, offset, number, step, tensor.item())
        self._on_device.clear()


def checked_step(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        raise TypeError(f"A step is a whole number, and comes first. This is a {type(step).__name__}.") from None
    if not 0 <= number < 10**18:
        raise ValueError(f"A step counts the updates completed, so it cannot be {number}.")
    return number
