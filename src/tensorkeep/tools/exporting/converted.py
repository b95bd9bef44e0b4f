"""Read a converted tree like any other source. Its tensors are trimmed and cast as their bytes are asked for."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from tensorkeep.blocks.contents import Contents, Request
from tensorkeep.blocks.parallel import in_batches
from tensorkeep.blocks.payload import WINDOW
from tensorkeep.errors import UnsupportedValueError
from tensorkeep.format.tree import Array, KeyPath, Node, arrays, path_text
from tensorkeep.tensors.memory import dtype_name, memory_of

_BATCH_BYTES = 2 * WINDOW
"""The stored bytes that are read together and then cast. This bounds the memory that casting takes."""


class _Cast(NamedTuple):
    """Consecutive elements of a stored array, from the position `first` on, and the flat tensor that they fill."""

    array: Array
    original: Array
    first: int
    target: torch.Tensor


class ConvertedContents:
    """`originals` gives the stored array behind each changed array of `tree`. Any other array is a stored one."""

    def __init__(self, stored: Contents, path: KeyPath, tree: Node, originals: Mapping[Array, Array]) -> None:
        self.tree = tree
        self.paths = arrays(tree)
        self.place = stored.place
        self._stored = stored
        self._path = path
        self._originals = originals

    def check_size(self, array: Array) -> None:
        self._stored.check_size(self._originals.get(array, array))

    def hashes(self, array: Array) -> list[bytes] | None:
        return None if array in self._originals else self._stored.hashes(array)

    def read(self, requests: Sequence[Request]) -> None:
        direct: list[Request] = []
        casts: list[_Cast] = []
        for request in requests:
            original = self._originals.get(request.array, request.array)
            if original.dtype == request.array.dtype:
                # Trimming keeps the first rows, so a trimmed array's bytes lie where they do in the stored one.
                direct.append(Request(original, request.target, request.start, request.box))
            elif request.target:
                casts.extend(_split_cast(request, original))
        if direct:
            self._stored.read(direct)
        for batch in in_batches(casts, _stored_size, _BATCH_BYTES):
            self._read_and_cast(batch)

    def _read_and_cast(self, batch: list[_Cast]) -> None:
        requests, sources = [], []
        for cast in batch:
            source = torch.empty(len(cast.target), dtype=getattr(torch, cast.original.dtype), device="cpu")
            requests.append(Request(cast.original, memory_of(source), cast.first * source.itemsize))
            sources.append(source)
        self._stored.read(requests)
        for cast, source in zip(batch, sources, strict=True):
            cast_into(cast.target, source, f"{path_text((*self._path, *self.paths[cast.array]))} of {self.place}")


def cast_into(target: torch.Tensor, source: torch.Tensor, place: str) -> None:
    """Copy between flat tensors, with rounding only. For a value too large, torch gives infinity, NaN or the limit."""
    target.copy_(source)
    limits = torch.finfo(target.dtype)
    if limits.max >= torch.finfo(source.dtype).max and target.itemsize > 1:
        return
    if source.is_complex():
        source, target = torch.view_as_real(source), torch.view_as_real(target)
    if source.itemsize == 1:  # Torch has hardly any arithmetic for these.
        source = source.float()
    low, high = map(float, source.aminmax())
    if limits.min <= low and high <= limits.max:
        return
    source, result = source.double(), target.double()
    is_rounded = (result - source).abs() <= limits.eps / 2 * result.abs()
    is_lost = (source.abs() > limits.max) & (result != source) & ~(is_rounded & result.isfinite())
    if is_lost.any():
        raise UnsupportedValueError(
            f"{place} has the value {source[is_lost][0].item():.6g}, and the largest {dtype_name(target.dtype)} is "
            f"{limits.max:.6g}. Nothing was written. Choose a dtype with a wider range, such as bfloat16 or float32."
        )


def element_size(array: Array) -> int:
    return array.nbytes // max(1, math.prod(array.shape))


def _split_cast(request: Request, original: Array) -> Iterator[_Cast]:
    """Split a request into casts that each read at most one window of the stored array."""
    assert request.box is None, "an export reads ranges of bytes, never boxes"
    target = torch.frombuffer(request.target, dtype=getattr(torch, request.array.dtype))
    first = request.start // target.itemsize
    step = WINDOW // element_size(original)
    for at in range(0, len(target), step):
        yield _Cast(request.array, original, first + at, target[at : at + step])


def _stored_size(cast: _Cast) -> int:
    return len(cast.target) * element_size(cast.original)
