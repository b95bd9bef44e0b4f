"""Compare two checkpoints, a window at a time."""

import math
from dataclasses import dataclass, field
from typing import Any

from tensorkeep.blocks.contents import Progress, StoredBytes
from tensorkeep.blocks.payload import BLOCK_SIZE, WINDOW, block_count
from tensorkeep.blocks.tree import Array, path_text
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.stored import InRun
from tensorkeep.values.compare import changed_values

_STEP = WINDOW // 4
"""Elements compared at a time."""


@dataclass
class Difference:
    config: dict[str, tuple[str | None, str | None]]
    provenance: dict[str, tuple[str | None, str | None]]
    values: dict[str, tuple[str | None, str | None]]
    added: list[str]
    removed: list[str]
    reshaped: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)
    cast: dict[str, tuple[str, str]] = field(default_factory=dict)
    changed: dict[str, float | None] = field(default_factory=dict)
    """The norm of the change over the norm of the first; None for what is no number."""
    unchanged: int = 0
    first_nan: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By source: the tensor and the index."""


def compare(first: Opened, second: Opened, progress: Progress) -> Difference:
    def texts(one: Any, other: Any, separator: str = ".") -> dict[str, tuple[str | None, str | None]]:
        return {separator.join(path) or path_text(path): sides for path, sides in changed_values(one, other).items()}

    before, after = _by_name(first), _by_name(second)
    difference = Difference(
        config=texts(first.about_node("config"), second.about_node("config")),
        provenance=texts(first.about_node("provenance"), second.about_node("provenance")),
        values=texts(first.tree, second.tree, "/"),
        added=[name for name in after if name not in before],
        removed=[name for name in before if name not in after],
    )
    for name in before | after:
        old, new = before.get(name), after.get(name)
        sides = [_Side(opened, name, array, difference) for opened, array in ((first, old), (second, new)) if array]
        if old and new and old.dtype != new.dtype:
            difference.cast[name] = old.dtype, new.dtype
        if old and new and old.shape != new.shape:
            difference.reshaped[name] = old.shape, new.shape
        elif old and new:
            differs, change = _change(*sides)
            difference.unchanged += not differs
            if differs:
                difference.changed[name] = change
        for side in sides:
            side.look_for_nan(compared=bool(old and new and old.shape == new.shape))
        progress(sides[0].array.nbytes)
    return difference


def _by_name(opened: Opened) -> dict[str, Array]:
    """The keys 1 and "1" print alike, and neither tensor may hide the other."""
    named: dict[str, Array] = {}
    for array, path in opened.paths.items():
        name = path_text(path)
        while name in named:
            name += "'"
        named[name] = array
    return named


class _Side:
    def __init__(self, opened: Opened, name: str, array: Array, difference: Difference) -> None:
        self.array, self.hashes = array, opened.contents.hashes(array)
        self.count = math.prod(array.shape)
        self.width = array.nbytes // max(self.count, 1)
        self._opened, self._name, self._first_nan = opened, name, difference.first_nan
        self._seen: set[int] = set()

    def read(self, start: int, stop: int) -> memoryview:
        """Elements, by their flat positions."""
        return StoredBytes(self._opened.contents, self.array)[start * self.width : stop * self.width]

    def numbers(self, data: memoryview, start: int) -> Any:
        import numpy as np

        self._seen.add(start)
        values = _numbers(data, self.array)
        if values is not None and self._opened.source not in self._first_nan and (nans := np.isnan(values)).any():
            index = np.unravel_index(start + int(nans.argmax()), self.array.shape)
            self._first_nan[self._opened.source] = {"tensor": self._name, "index": [int(at) for at in index]}
        return values

    def look_for_nan(self, *, compared: bool) -> None:
        """In what the comparison did not read. For equal tensors, a record that says `finite` spares the reading."""
        if compared and isinstance(self._opened, InRun) and self._opened.entry.record.finite:
            return
        for start in range(0, self.count if "float" in self.array.dtype and not self._seen else 0, _STEP):
            if self._opened.source not in self._first_nan:
                self.numbers(self.read(start, start + _STEP), start)


def _change(old: _Side, new: _Side) -> tuple[bool, float | None]:
    import numpy as np

    same_dtype = old.array.dtype == new.array.dtype
    if same_dtype and old.hashes is not None and old.hashes == new.hashes:
        return False, None
    differs, numeric, moved, size = False, True, 0.0, 0.0
    for start in range(0, old.count, _STEP):
        stop = min(start + _STEP, old.count)
        blocks = slice(start * old.width // BLOCK_SIZE, block_count(stop * old.width))
        # Equal blocks are read on one side only, for the norm.
        equal = (
            same_dtype
            and old.hashes is not None
            and new.hashes is not None
            and old.hashes[blocks] == new.hashes[blocks]
        )
        data = old.read(start, stop)
        other = data if equal else new.read(start, stop)
        one, two = old.numbers(data, start), new.numbers(other, start)
        equal = equal or (same_dtype and data.tobytes() == other.tobytes())
        if one is None or two is None:
            differs, numeric = differs or not equal, False
            continue
        with np.errstate(all="ignore"):
            # An infinity or a NaN that is on both sides has not moved.
            delta = np.zeros(0) if equal else np.where((one == two) | (np.isnan(one) & np.isnan(two)), 0, two - one)
            moved += float(np.vdot(delta, delta).real)
            finite = one[np.isfinite(one)]
            size += float(np.vdot(finite, finite).real)
        differs = differs or (not equal if same_dtype else bool(delta.any()))
    if not numeric:
        return differs, None
    return differs, math.sqrt(moved / size) if size else moved * math.inf if moved else 0.0


def _numbers(data: memoryview, array: Array) -> Any:
    """As 64-bit floats, or None if the elements are not numbers."""
    import numpy as np

    if array.dtype == "bfloat16":
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    if array.dtype.startswith("float8"):
        import torch

        return torch.frombuffer(bytearray(data), dtype=getattr(torch, array.dtype)).double().numpy()
    try:
        dtype = np.dtype(array.dtype)
    except TypeError:
        return None
    if dtype.kind not in "biufc" or dtype.itemsize * math.prod(array.shape) != array.nbytes:
        return None
    with np.errstate(all="ignore"):
        return np.frombuffer(data, dtype).astype(np.complex128 if dtype.kind == "c" else np.float64)
