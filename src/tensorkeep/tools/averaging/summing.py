"""Add up the tensors of many sources, a piece at a time."""

import io
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from tensorkeep.blocks.contents import Request
from tensorkeep.errors import CheckpointError
from tensorkeep.foreign.lazy import Materialized
from tensorkeep.format.index import BLOCK_SIZE
from tensorkeep.format.tree import Array, KeyPath, Node, loaded_size, path_text
from tensorkeep.sources.foreign import InForeign
from tensorkeep.sources.opened import Opened
from tensorkeep.storage.failures import attempting
from tensorkeep.tensors.memory import memory_of
from tensorkeep.tools.averaging.weights import Weights, read_or_report

_PIECE = 1 << 20
"""The number of elements that are added at a time. In any dtype they fill whole blocks, so that none is read twice."""
_OPEN_BYTES = 64 << 20
"""The memory that the open sources may take between them."""
_BYTES_PER_ARRAY = 2000
_BYTES_PER_BLOCK = 300

_SUMMABLE = ("float64", "float32", "float16", "bfloat16", "float8_e4", "float8_e5", "complex64", "complex128")


def is_summable(node: Node) -> bool:
    return isinstance(node, Array) and node.dtype.startswith(_SUMMABLE)


def pieces(start: int, stop: int) -> Iterator[range]:
    return (range(at, min(at + _PIECE, stop)) for at in range(start, stop, _PIECE))


class _Term(NamedTuple):
    opened: Opened
    array: Array
    coefficient: float


class Sum:
    """The sum of the sources' floating tensors, each times its coefficient. It is computed as it is read.

    An open source takes memory for its index. Once too many are open, their sum in `scratch` takes their place.
    """

    def __init__(self, scratch: io.BufferedRandom) -> None:
        self.nans: dict[KeyPath, None] = {}
        """The tensors that were found to have a NaN in the same place in all sources."""
        self._scratch = scratch
        self._offsets: dict[KeyPath, int] = {}
        self._scratch_source = ""
        """One of the sources whose sum is in `scratch`."""
        self._terms: dict[KeyPath, dict[object, _Term]] = {}
        self._open_bytes = 0

    def add(self, weights: Weights, coefficient: float) -> None:
        opened = weights.opened
        needed = _memory_when_open(opened)
        if self._terms and self._open_bytes + needed > _OPEN_BYTES:
            self._move_to_scratch()
        self._open_bytes += needed
        for path, array in weights.tensors.items():
            if isinstance(array, Array) and is_summable(array):
                opened.contents.check_size(array)
                terms = self._terms.setdefault(path, {})
                # A tensor that has not changed between sources, such as a frozen one, is read once.
                hashes = opened.contents.hashes(array)
                key = (array.dtype, *hashes) if hashes else array
                earlier = terms[key].coefficient if key in terms else 0.0
                terms[key] = _Term(opened, array, earlier + coefficient)

    def read(self, path: KeyPath, piece: range) -> torch.Tensor:
        """These flat elements of a tensor's sum, in 64 bits."""
        addends = self._addends(path, piece)
        first_source, coefficient, values = next(addends)
        first_mask = _not_finite(values)
        total = values * coefficient
        for source, coefficient, values in addends:
            mask = _not_finite(values)
            if mask is not None and (first_mask is None or (mask & ~first_mask).any()):
                raise _not_finite_error(source, path)
            if first_mask is not None and (mask is None or not torch.equal(mask, first_mask)):
                raise _not_finite_error(first_source, path)
            total.add_(values, alpha=coefficient)
        if first_mask is not None:
            # All sources have these, as in an attention mask. A negative coefficient would make NaN of an infinity.
            total[first_mask] = values[first_mask]
            if total.isnan().any():
                self.nans[path] = None
        return total

    def _addends(self, path: KeyPath, piece: range) -> Iterator[tuple[str, float, torch.Tensor]]:
        """The name, the coefficient and the values of each source in turn."""
        terms = list(self._terms[path].values())
        wide = torch.complex128 if "complex" in terms[0].array.dtype else torch.float64
        if path in self._offsets:
            values = torch.empty(len(piece), dtype=wide, device="cpu")
            self._scratch.seek(self._offsets[path] + piece.start * wide.itemsize)
            self._scratch.readinto(memory_of(values))
            yield self._scratch_source, 1.0, values
        for term in terms:
            yield term.opened.source, term.coefficient, _read(term, piece).to(wide)

    def _move_to_scratch(self) -> None:
        offset = 0
        for path, terms in self._terms.items():
            term, start = next(iter(terms.values())), offset
            for piece in pieces(0, math.prod(term.array.shape)):
                total = self.read(path, piece)
                with attempting("keep the sum of so many sources in a temporary file"):
                    self._scratch.seek(offset)
                    offset += self._scratch.write(memory_of(total))
                    self._scratch.flush()
            self._offsets[path], self._scratch_source = start, term.opened.source
            terms.clear()
        self._open_bytes = 0


def _read(term: _Term, piece: range) -> torch.Tensor:
    values = torch.empty(len(piece), dtype=getattr(torch, term.array.dtype), device="cpu")
    request = Request(term.array, memory_of(values), piece.start * values.itemsize)
    read_or_report(term.opened, lambda opened: opened.contents.read([request]))
    return values


def _not_finite(values: torch.Tensor) -> torch.Tensor | None:
    """A mask, or None if all are finite. A sum tells that much sooner than `isfinite` does."""
    if values.sum().isfinite():
        return None
    mask = ~values.isfinite()
    return mask if mask.any() else None


def _not_finite_error(source: str, path: KeyPath) -> CheckpointError:
    return CheckpointError(
        f"{source} has NaN or infinity in {path_text(path)}, which would spoil the average. Leave that source out."
    )


def _memory_when_open(opened: Opened) -> int:
    """Estimate the bytes that a source takes while it is open, most of them for its index."""
    contents = opened.contents
    blocks = loaded_size(contents.tree) // BLOCK_SIZE
    if opened.record and opened.record.chain:
        blocks *= 1 + opened.record.chain.length
    size = len(contents.paths) * _BYTES_PER_ARRAY + blocks * _BYTES_PER_BLOCK
    if isinstance(opened, InForeign):
        # A transposed or compressed tensor is held whole until its last piece has been read.
        held = [payload.data for payload in opened.contents.payloads.values() if isinstance(payload.data, Materialized)]
        size += max(map(len, held), default=0)
    return size
