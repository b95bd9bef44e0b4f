"""Read a converted tree like any other source. Its tensors are trimmed and cast as their bytes are asked for."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from tensorkeep.blocks.contents import Contents, Request
from tensorkeep.blocks.parallel import in_batches
from tensorkeep.blocks.payload import WINDOW
from tensorkeep.format.tree import Array, Node, arrays
from tensorkeep.tensors.memory import memory_of

_BATCH_BYTES = 2 * WINDOW
"""The stored bytes that are read together and then cast. This bounds the memory that casting takes."""


class _Cast(NamedTuple):
    """Consecutive elements of a stored array, from the position `first` on, and the flat tensor that they fill."""

    original: Array
    first: int
    target: torch.Tensor


class ConvertedContents:
    """`originals` gives the stored array behind each changed array of `tree`. Any other array is a stored one."""

    def __init__(self, stored: Contents, tree: Node, originals: Mapping[Array, Array]) -> None:
        self.tree = tree
        self.paths = arrays(tree)
        self.place = stored.place
        self._stored = stored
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
            cast.target.copy_(source)


def element_size(array: Array) -> int:
    return array.nbytes // max(1, math.prod(array.shape))


def _split_cast(request: Request, original: Array) -> Iterator[_Cast]:
    """Split a request into casts that each read at most one window of the stored array."""
    assert request.box is None, "an export reads ranges of bytes, never boxes"
    target = torch.frombuffer(request.target, dtype=getattr(torch, request.array.dtype))
    first = request.start // target.itemsize
    step = WINDOW // element_size(original)
    for at in range(0, len(target), step):
        yield _Cast(original, first + at, target[at : at + step])


def _stored_size(cast: _Cast) -> int:
    return len(cast.target) * element_size(cast.original)
