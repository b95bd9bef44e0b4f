"""Compare two checkpoints, a window at a time."""

import math
from dataclasses import dataclass, field
from typing import Any

from tensorkeep.blocks.contents import Progress, StoredBytes
from tensorkeep.blocks.payload import WINDOW
from tensorkeep.format.index import BLOCK_SIZE, block_count
from tensorkeep.format.tree import Array, Node, arrays, is_optimizer, path_text, walk
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.parts import find_part, require_part
from tensorkeep.tools.statistics import elements, widened
from tensorkeep.values.compare import changed_values

_STEP = WINDOW // 4
"""The number of elements that are compared at a time."""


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
    """For each changed tensor, the norm of the change over the norm of the first. None if it holds no numbers."""
    unchanged: int = 0
    first_nan: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each source that has a NaN, the name of the tensor and the index at which the first was found."""
    optimizers: list[str] = field(default_factory=list)
    """The paths of the optimizers in either source. Their tensors are listed last."""

    def is_optimizer_state(self, name: str) -> bool:
        return any(name.startswith(f"{optimizer}/") for optimizer in self.optimizers)


def compare(first: Opened, second: Opened, progress: Progress, part: str | None = None) -> Difference:
    """With `part`, nothing else is compared, not even the config. One of the two sources may lack it."""
    old_tree, new_tree = _narrowed_to(part, first, second) if part else (first.tree, second.tree)
    old_tree, new_tree = first.unpacked(old_tree), second.unpacked(new_tree)
    difference = Difference(
        config={}, provenance={}, values=_changed_texts(old_tree, new_tree, "/"), added=[], removed=[]
    )
    if not part:
        difference.config = _changed_texts(first.about_node("config"), second.about_node("config"), ".")
        difference.provenance = _changed_texts(first.about_node("provenance"), second.about_node("provenance"), ".")
    difference.optimizers = sorted(_optimizers_in(first) | _optimizers_in(second))

    before, after = _by_name(old_tree), _by_name(new_tree)
    names = sorted(before | after, key=difference.is_optimizer_state)
    difference.added = [name for name in names if name not in before]
    difference.removed = [name for name in names if name not in after]
    for name in names:
        readers = []
        if name in before:
            readers.append(_TensorReader(first, name, before[name], difference.first_nan))
        if name in after:
            readers.append(_TensorReader(second, name, after[name], difference.first_nan))
        if len(readers) == 2:
            _compare_tensors(difference, name, readers[0], readers[1])
        else:
            readers[0].look_for_nan(compared=False)
        progress(readers[0].array.nbytes)
    return difference


def _narrowed_to(name: str, first: Opened, second: Opened) -> tuple[Node, Node]:
    old, new = find_part(first.tree_to(name), name), find_part(second.tree_to(name), name)
    old_tree = old.tree if old and not old.is_frozen else None
    new_tree = new.tree if new and not new.is_frozen else None
    if old_tree is None and new_tree is None:
        require_part(first.tree_to(name), name, first.source)  # This raises, and names the nearest ones.
    return old_tree, new_tree


def _optimizers_in(opened: Opened) -> set[str]:
    return {path_text(path) for path, node in walk(opened.tree) if is_optimizer(node)}


def _changed_texts(first: Node, second: Node, separator: str) -> dict[str, tuple[str | None, str | None]]:
    return {separator.join(path) or path_text(path): sides for path, sides in changed_values(first, second).items()}


def _by_name(tree: Node) -> dict[str, Array]:
    """The keys 1 and "1" print alike, so the later tensor's name gets an apostrophe."""
    named: dict[str, Array] = {}
    for array, path in arrays(tree).items():
        name = path_text(path)
        while name in named:
            name += "'"
        named[name] = array
    return named


class _TensorReader:
    """Reads one tensor of one source, and notes in `first_nan` the first NaN that it meets."""

    def __init__(self, opened: Opened, name: str, array: Array, first_nan: dict[str, dict[str, Any]]) -> None:
        self.array = array
        self.hashes = opened.contents.hashes(array)
        self.count = math.prod(array.shape)
        self.width = array.nbytes // max(self.count, 1)
        self._opened = opened
        self._name = name
        self._first_nan = first_nan
        self._was_read = False

    def read(self, start: int, stop: int) -> memoryview:
        """The bytes of the elements between two flat positions."""
        return StoredBytes(self._opened.contents, self.array)[start * self.width : stop * self.width]

    def numbers(self, data: memoryview, start: int) -> Any:
        """The values of `data`, which holds the elements from `start` on. None if they are not numbers."""
        import numpy as np

        self._was_read = True
        exact = elements(data, self.array)
        values = None if exact is None else widened(exact)
        if values is None or self._opened.source in self._first_nan:
            return values
        nans = np.isnan(values)
        if nans.any():
            index = np.unravel_index(start + int(nans.argmax()), self.array.shape)
            self._first_nan[self._opened.source] = {"tensor": self._name, "index": [int(at) for at in index]}
        return values

    def look_for_nan(self, *, compared: bool) -> None:
        """Search the tensor, unless the comparison has read it already."""
        if self._was_read or "float" not in self.array.dtype:
            return
        # A tensor that was compared without being read is unchanged. Then a record that says `finite` is trusted.
        if compared and self._opened.record and self._opened.record.finite:
            return
        for start in range(0, self.count, _STEP):
            if self._opened.source in self._first_nan:
                return
            self.numbers(self.read(start, start + _STEP), start)


def _compare_tensors(difference: Difference, name: str, old: _TensorReader, new: _TensorReader) -> None:
    if old.array.dtype != new.array.dtype:
        difference.cast[name] = old.array.dtype, new.array.dtype
    same_shape = old.array.shape == new.array.shape
    if same_shape:
        differs, change = _change(old, new)
        if differs:
            difference.changed[name] = change
        else:
            difference.unchanged += 1
    else:
        difference.reshaped[name] = old.array.shape, new.array.shape
    old.look_for_nan(compared=same_shape)
    new.look_for_nan(compared=same_shape)


def _change(old: _TensorReader, new: _TensorReader) -> tuple[bool, float | None]:
    """Whether two tensors of one shape differ, and by how much relative to the old one, if they hold numbers."""
    same_dtype = old.array.dtype == new.array.dtype
    if _have_equal_hashes(old, new, slice(None)):
        return False, None
    differs = False
    is_numeric = True
    squared_change = squared_size = 0.0
    for start in range(0, old.count, _STEP):
        old_data, new_data, same_bytes = _read_both(old, new, start, min(start + _STEP, old.count))
        old_values = old.numbers(old_data, start)
        new_values = new.numbers(new_data, start)
        if old_values is None or new_values is None:
            is_numeric = False
            differs = differs or not same_bytes
            continue
        squared_size += _squared_norm(_finite(old_values))
        if not same_bytes:
            delta = _delta(old_values, new_values)
            squared_change += _squared_norm(delta)
            # Under one dtype, any other bytes count as a change. Under two, only other values do.
            differs = differs or same_dtype or bool(delta.any())
    if not is_numeric:
        return differs, None
    return differs, _relative_norm(squared_change, squared_size)


def _have_equal_hashes(old: _TensorReader, new: _TensorReader, blocks: slice) -> bool:
    if old.array.dtype != new.array.dtype or old.hashes is None or new.hashes is None:
        return False
    return old.hashes[blocks] == new.hashes[blocks]


def _read_both(old: _TensorReader, new: _TensorReader, start: int, stop: int) -> tuple[memoryview, memoryview, bool]:
    """The same elements of both tensors, and whether they are the same bytes of the same dtype."""
    old_data = old.read(start, stop)
    blocks = slice(start * old.width // BLOCK_SIZE, block_count(stop * old.width))
    if _have_equal_hashes(old, new, blocks):
        # Equal blocks are read from one source only, and only because the norm needs them.
        return old_data, old_data, True
    new_data = new.read(start, stop)
    same_bytes = old.array.dtype == new.array.dtype and old_data.tobytes() == new_data.tobytes()
    return old_data, new_data, same_bytes


def _delta(old: Any, new: Any) -> Any:
    """An infinity or a NaN that is on both sides has not changed."""
    import numpy as np

    with np.errstate(all="ignore"):
        unchanged = (old == new) | (np.isnan(old) & np.isnan(new))
        return np.where(unchanged, 0, new - old)


def _finite(values: Any) -> Any:
    import numpy as np

    return values[np.isfinite(values)]


def _squared_norm(values: Any) -> float:
    import numpy as np

    with np.errstate(all="ignore"):
        return float(np.vdot(values, values).real)


def _relative_norm(squared_change: float, squared_size: float) -> float:
    if squared_size:
        return math.sqrt(squared_change / squared_size)
    if squared_change:
        return squared_change * math.inf  # Any change from zero is infinite, and a NaN stays one.
    return 0.0
