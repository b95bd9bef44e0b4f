"""Keep the fingerprints of frozen weights up to date, without reading all of the weights at every save."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorkeep.tensors import private_torch, shards
from tensorkeep.tensors.fingerprints import fingerprints, local_sum, plain_parts, quick_hash

_SAVES_PER_ROTATION = 50
"""Within this many saves, every frozen weight is read once."""
_MIN_BYTES_PER_SAVE = 16 << 20


class _Reading(NamedTuple):
    """What this rank's part of a frozen value was, when it was last read."""

    stamp: object
    quick_hash: object
    """Cheaper than the sum, and enough to show that the value is unchanged. None if the value has no such hash."""
    sum: int
    """This rank's contribution to the fingerprint."""


class FingerprintCache:
    def __init__(self) -> None:
        self.at_start: dict[str, str] = {}
        """The first fingerprint that was taken under each name."""
        self._readings: dict[str, _Reading] = {}
        """By name, with the one that was read longest ago first."""

    def refresh(self, values: Mapping[str, Any]) -> dict[str, str]:
        """Return each value's fingerprint. If the values are sharded, all ranks must call this.

        It reads the values that are new or show signs of a change, and a few of the others in rotation.
        """
        due = self._due_in_rotation(values)
        by_stamp: dict[object, _Reading] = {}  # Tied weights have equal stamps, and are read once.
        for name, value in values.items():
            stamp = _stamp(value)
            last = self._readings.get(name)
            if last and last.stamp == stamp and name not in due:
                continue
            if stamp not in by_stamp:
                by_stamp[stamp] = _read(value, stamp, last)
            self._readings.pop(name, None)  # This moves it to the end of the rotation.
            self._readings[name] = by_stamp[stamp]
        now = fingerprints(values, {name: self._readings[name].sum for name in values})
        self.at_start = now | self.at_start
        return now

    def _due_in_rotation(self, values: Mapping[str, Any]) -> set[str]:
        sizes = {
            name: sum(shards.held_here(part).nbytes for part in plain_parts(value)) for name, value in values.items()
        }
        budget = max(_MIN_BYTES_PER_SAVE, sum(sizes.values()) / _SAVES_PER_ROTATION)
        due = set()
        for name in self._readings:
            if name in sizes and budget > 0:
                due.add(name)
                budget -= sizes[name]
        return due


def _read(value: Any, stamp: object, last: _Reading | None) -> _Reading:
    quick = quick_hash(value)
    if last is not None and quick is not None and last.quick_hash == quick and last.stamp == stamp:
        return last
    return _Reading(stamp, quick, local_sum(value))


def _stamp(value: Any) -> object:
    """The value's addresses, shapes and version counters. They show most changes, but not those through `.data`."""
    stamps: list[object] = [tuple(value.shape), getattr(value, "start", None)]
    for part in plain_parts(value):
        local = shards.held_here(part)
        stamps += [local.data_ptr(), local.shape, local.stride(), local.dtype, private_torch.version_of(local)]
        if shards.is_dtensor(part):  # It has a counter of its own, beside that of its local tensor.
            stamps.append(private_torch.version_of(part))
    return tuple(stamps)
