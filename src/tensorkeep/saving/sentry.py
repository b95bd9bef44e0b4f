"""Follow a guard's metric and the health of the tensors, so that all ranks see the same, and no step waits for it."""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from tensorkeep.catalog.metrics import checked_metrics, storable_name
from tensorkeep.format.guarding import Trend
from tensorkeep.format.record import Record
from tensorkeep.job.guard import STREAK, Guard, after_bad_state, after_value
from tensorkeep.state.start import numbers_of
from tensorkeep.team.team import Team
from tensorkeep.tensors.devices import Reading

_NOTHING = -(2**63)
_MAGNITUDE = 2**63 - 1
_FLOAT, _BITS = struct.Struct("<d"), struct.Struct("<q")


class _Step:
    """What has come in during one step."""

    __slots__ = ("number", "probes", "values")

    def __init__(self) -> None:
        self.number = 0
        self.values: list[tuple[int, float | Reading]] = []
        """Each with the step that it was logged for."""
        self.probes: list[float | Reading] = []
        """Sums of tensors."""

    def offer(self) -> list[int]:
        """Integers whose maximum over the ranks gives the worst value, its step, and the step of a bad probe."""
        bits = step = _NOTHING
        for at, value in self.values:
            bits = max(bits, _ordered_bits(_read(value)))
            # A script may log under its epoch, or for a step that has just ended.
            step = at if self.number - 1 <= at <= self.number else self.number
        return [bits, step, _NOTHING if math.isfinite(sum(map(_read, self.probes))) else self.number]


class Sentry:
    """A step's values are judged when the next step ends, since a device has worked them out by then."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.streak = STREAK
        self.go_on_from(None)

    def go_on_from(self, record: Record | None) -> None:
        metric = storable_name(self.guard.metric)
        stored = record.trend if record else None
        self.trend = stored if stored and stored.metric == metric else Trend(metric, sound_step=_step_of(record))
        self.rewinds = list(record.rewinds) if record else []
        self.healthy_step = _step_of(record)
        """That of the last checkpoint which is known to be healthy."""
        self._ended, self._current = _Step(), _Step()

    def note_value(self, step: int, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            value = float(value.item()) if value.is_cpu else Reading(value)
        elif type(value) is not float:
            value = checked_metrics({self.guard.metric: value})[self.trend.metric]
        self._current.values.append((step, value))

    def probe(self, tensors: Iterable[torch.Tensor]) -> None:
        """Have these count as trouble in the current step if they are not finite."""
        by_device: dict[torch.device, torch.Tensor] = {}
        for total in _sums_of(tensors):
            if total.is_cpu:
                self._current.probes.append(total.item())
            else:
                by_device[total.device] = by_device[total.device] + total if total.device in by_device else total
        self._current.probes += map(Reading, by_device.values())

    def offer(self, step: int) -> list[int]:
        """End a step. Give the maximum of all ranks' offers to `take`."""
        before, self._ended, self._current = self._ended, self._current, _Step()
        self._ended.number = step
        return before.offer()

    def take(self, agreed: Sequence[int]) -> None:
        bits, step, bad_step = agreed
        if bits != _NOTHING:
            self.trend = after_value(self.trend, self.guard, step, _float_of(bits), self.streak)
        if bad_step != _NOTHING:
            self.trend = after_bad_state(self.trend, bad_step)

    def catch_up(self, team: Team, step: int) -> None:
        """Judge all that has come in up to this step, which waits for the device. Collective."""
        agreed = team.maximum([*self.offer(step), *self.offer(step)])
        self.take(agreed[:3])
        self.take(agreed[3:])

    def note_commit(self, record: Record) -> None:
        if record.finite:
            self.healthy_step = record.step
        else:
            self.trend = after_bad_state(self.trend, record.step, sound_step=self.healthy_step)


def passes_probe(tensor: torch.Tensor) -> bool:
    """This waits for the tensor's device."""
    return all(total.isfinite() for total in _sums_of([tensor]))


def _sums_of(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Each is finite if all elements are, unless they are huge. This is several times quicker than `isfinite`."""
    return (numbers.sum(dtype=torch.float32) for numbers in map(numbers_of, tensors) if type(numbers) is torch.Tensor)


def _read(value: float | Reading) -> float:
    return value if isinstance(value, float) else value.read()


def _step_of(record: Record | None) -> int:
    return record.step if record else 0


def _ordered_bits(value: float) -> int:
    """An integer that is greater for a greater value, and greatest for one that is not finite."""
    bits: int = _BITS.unpack(_FLOAT.pack(value if math.isfinite(value) else math.inf))[0]
    return bits ^ _MAGNITUDE if bits < 0 else bits


def _float_of(bits: int) -> float:
    value: float = _FLOAT.unpack(_BITS.pack(bits ^ _MAGNITUDE if bits < 0 else bits))[0]
    return value
