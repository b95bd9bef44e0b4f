"""Refuse a restore in which two different saved values would land in one live object, or in the same memory.

`self.best = self.population[0]` is how many objects begin, and a restore in place would overwrite one with the other.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from tensorkeep.blocks.contents import StoredBytes
from tensorkeep.blocks.tree import Array, Entries, Items, Node, Path, State, fields, path_text, unwrap
from tensorkeep.errors import choices
from tensorkeep.state.plan import Plan, is_dense
from tensorkeep.state.wrappers import unwrapper


class _Span(NamedTuple):
    device: str
    start: int
    stop: int
    strides: tuple[int, ...]
    """In bytes."""
    width: int
    array: Array
    path: Path
    owner: Path


class Sharing:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._objects: dict[tuple[int, str], tuple[Any, Node, Path]] = {}
        self._spans: list[_Span] = []
        self._views: list[tuple[_Span, int, int]] = []
        """With the bounds of the memory that each is a piece of."""

    def add_object(self, live: Any, kind: str, node: Node, path: Path) -> None:
        _, first, first_path = self._objects.setdefault((id(live), kind), (live, node, path))
        if first is not node and not self._agree(first, node, selections=kind == "attributes"):
            raise self._mismatch(first_path, path, "are one live object")

    def add_module(self, module: torch.nn.Module, node: Node, path: Path) -> None:
        stored, plain = fields(node), unwrapper(module)
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            self.add_memory(tensor, stored.get(plain(name)), (*path, plain(name)), path)

    def add_memory(self, live: torch.Tensor | np.ndarray, node: Node, path: Path, owner: Path | None = None) -> None:
        if isinstance(live, np.ndarray):
            device, start, strides = "cpu", live.ctypes.data, live.strides
        elif is_dense(live) and not (live.is_conj() or live.is_neg()):
            device, start, strides = str(live.device), live.data_ptr(), tuple(n * live.itemsize for n in live.stride())
        else:
            return
        fits = isinstance(node, Array) and (node.shape, node.nbytes) == (tuple(live.shape), live.nbytes)
        if isinstance(node, Array) and fits and start and node.nbytes and min(strides, default=0) >= 0:
            stop = start + live.itemsize + sum((n - 1) * stride for n, stride in zip(live.shape, strides, strict=True))
            self._spans.append(_Span(device, start, stop, strides, live.itemsize, node, path, owner or path))

    def add_replaceable(self, live: torch.Tensor | np.ndarray, node: Array, path: Path) -> None:
        """For an attribute or an item, which may merely have begun as a piece of something else."""
        count = len(self._spans)
        self.add_memory(live, node, path)
        if len(self._spans) == count:
            return
        if isinstance(live, torch.Tensor):
            start, size = live.untyped_storage().data_ptr(), live.untyped_storage().nbytes()
        else:
            base = live.base if isinstance(live.base, np.ndarray) else live
            start, size = base.ctypes.data, base.nbytes
        if size > live.nbytes:
            self._views.append((self._spans[-1], start, start + size))

    def check_memory(self) -> None:
        self._check_overlaps()
        covered = {
            bounds: sum(span.array.nbytes for span in self._spans if bounds[0] <= span.start < bounds[1])
            for bounds in {(start, stop) for _, start, stop in self._views}
        }
        if names := [path_text(span.path) for span, start, stop in self._views if covered[start, stop] < stop - start]:
            self._plan.warnings.append(
                UserWarning(
                    f"The restore writes through {choices(names)} into a larger tensor or array that is not tracked. "
                    "If that should keep its values, as a data set should, begin with a copy instead of a view."
                )
            )

    def _check_overlaps(self) -> None:
        """Views are fine if the saved values are such views of each other too. That is tried in scratch memory."""
        for group in self._overlapping():
            places = {(span.start, span.strides, span.array.tie or span.array) for span in group}
            if len(places) == 1 or len({span.owner for span in group}) == 1:  # a module checks its own ties
                continue
            scratch = np.zeros(max(span.stop for span in group) - group[0].start, np.uint8)
            written = np.zeros(len(scratch), bool)
            for position, span in enumerate(group):
                here, taken = (_view(memory, span, group[0].start) for memory in (scratch, written))
                saved = np.frombuffer(StoredBytes(self._plan.contents, span.array)[:], np.uint8).reshape(here.shape)
                if (taken & (here != saved)).any():
                    other = next(earlier for earlier in group[:position] if earlier.stop > span.start)
                    first, second = sorted((other, span), key=self._spans.index)
                    raise self._mismatch(first.path, second.path, "share memory")
                here[...], taken[...] = saved, True

    def _overlapping(self) -> Iterator[list[_Span]]:
        group: list[_Span] = []
        end = 0
        for span in sorted(self._spans, key=lambda span: (span.device, span.start)):
            if group and (span.device != group[0].device or span.start >= end):
                yield group
                group, end = [], 0
            group.append(span)
            end = max(end, span.stop)
        if group:
            yield group

    def _agree(self, first: Node, second: Node, selections: bool = False) -> bool:
        """Whether two nodes can be one object, saved twice. Two selections of its attributes may differ in extent."""
        selections = selections or (isinstance(first, State) and first.kind == "attributes")
        first, second = unwrap(first), unwrap(second)
        if any(isinstance(node, Entries) and node.kind == "reference" for node in (first, second)):
            return True
        if isinstance(first, Array) and isinstance(second, Array):
            return self._same_array(first, second)
        if isinstance(first, Entries) and isinstance(second, Entries):
            one, other = fields(first), fields(second)
            common = one.keys() & other.keys()
            whole = selections or len(common) == len(one) == len(other)
            return whole and all(self._agree(one[name], other[name]) for name in common)
        if isinstance(first, Items) and isinstance(second, Items):
            return len(first.items) == len(second.items) and all(map(self._agree, first.items, second.items))
        return msgspec.json.encode(first) == msgspec.json.encode(second)

    def _same_array(self, first: Array, second: Array) -> bool:
        if (first.dtype, first.shape) != (second.dtype, second.shape):
            return False
        if first.tie is not None and first.tie == second.tie:
            return True
        hashes = [self._plan.contents.hashes(array) for array in (first, second)]
        return None in hashes or hashes[0] == hashes[1]

    def _mismatch(self, first: Path, second: Path, how: str) -> Exception:
        lines = [f"{path_text(first)} and {path_text(second)} {how}, but were saved with different values"]
        remedy = "Give one of them a copy of its own before resuming, or leave it out with Attributes(exclude=...)."
        return self._plan.mismatch(second[:1], lines, remedy)


def _view(memory: np.ndarray, span: _Span, origin: int) -> np.ndarray:
    shape, strides = (*span.array.shape, span.width), (*span.strides, 1)
    return np.ndarray(shape, memory.dtype, memory, span.start - origin, strides)
