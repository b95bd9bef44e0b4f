"""Whole tensors out of ZeRO's flat partitions. Reading a range of one reads only that range of the partitions.

ZeRO flattens a group of parameters into one vector, a flat group. A partition is one rank's share of that vector.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tensorkeep.foreign.failures import Unsupported
from tensorkeep.foreign.lazy import Lazy
from tensorkeep.foreign.regions import Window

Shapes = Mapping[str, tuple[int, ...]]
"""The parameters of one flat group, in the order in which they lie in it."""

HALF_DTYPES = ("float16", "bfloat16")


def split_joined(partitions: Sequence[Lazy], shapes: Shapes, paddings: Sequence[int]) -> dict[str, Lazy]:
    """ZeRO-1 and ZeRO-2 lay a group's parameters end to end, each with its padding, and cut that into equal parts."""
    dtype, width = _dtype_and_width(partitions)
    sizes = [len(partition.data) for partition in partitions]
    share, total = sizes[0], sum(sizes)
    needed = (sum(map(math.prod, shapes.values())) + sum(paddings)) * width
    is_cut_evenly = all(size == min(share, max(0, total - rank * share)) for rank, size in enumerate(sizes))
    if not is_cut_evenly or not needed <= total <= needed + max_padding(len(partitions)) * width:
        raise _size_mismatch(shapes)
    joined = _Striped(partitions, 0, share, total)
    tensors, offset = {}, 0
    for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
        nbytes = math.prod(shape) * width
        tensors[name] = Lazy(dtype, shape, Window(joined, offset, nbytes))
        offset += nbytes + padding * width
    return tensors


def split_striped(partitions: Sequence[Lazy], shapes: Shapes) -> dict[str, Lazy]:
    """ZeRO-3 cuts each parameter into equal parts, and each rank lays its parts end to end."""
    dtype, width = _dtype_and_width(partitions)
    tensors, offset = {}, 0
    for name, shape in shapes.items():
        count = math.prod(shape)
        elements_per_rank = (count + len(partitions) - 1) // len(partitions)
        share = elements_per_rank * width
        tensors[name] = Lazy(dtype, shape, _Striped(partitions, offset, share, count * width))
        offset += share
    if any(len(partition.data) != offset for partition in partitions):
        raise _size_mismatch(shapes)
    return tensors


def max_padding(ranks: int) -> int:
    """ZeRO-1 and ZeRO-2 pad a group to a multiple of two elements for each rank."""
    return 2 * ranks - 1


def as_float32(value: Any) -> Any:
    """Return a 16-bit floating tensor as float32, and anything else as it is."""
    if not isinstance(value, Lazy) or value.dtype not in HALF_DTYPES:
        return value
    return replace(value, dtype="float32", data=_Float32Bytes(value))


def _dtype_and_width(partitions: Sequence[Lazy]) -> tuple[str, int]:
    """Return the dtype that all the partitions have, and the bytes of one element."""
    (dtype,) = {partition.dtype for partition in partitions}
    return dtype, getattr(torch, dtype).itemsize


def _size_mismatch(shapes: Shapes) -> Unsupported:
    return Unsupported(
        f"has partitions whose sizes do not fit the group of {next(iter(shapes), 'no parameters')}. Either its files "
        "are of different saves, or it is partitioned in a way that tensorkeep does not read, as by MiCS"
    )


class _Striped:
    """The `share` bytes at `offset` of each partition, one after the other, up to a total of `size`."""

    def __init__(self, partitions: Sequence[Lazy], offset: int, share: int, size: int) -> None:
        self._partitions, self._offset, self._share, self._size = partitions, offset, share, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice, /) -> memoryview:
        start, stop, _ = span.indices(self._size)
        pieces = []
        while start < stop:
            rank, inside = divmod(start, self._share)
            length = min(stop - start, self._share - inside)
            first = self._offset + inside
            pieces.append(self._partitions[rank].data[first : first + length])
            start += length
        return pieces[0] if len(pieces) == 1 else memoryview(bytearray().join(pieces))


class _Float32Bytes:
    """The bytes that a 16-bit tensor has as float32."""

    def __init__(self, tensor: Lazy) -> None:
        self._tensor = tensor

    def __len__(self) -> int:
        return 2 * len(self._tensor.data)

    def __getitem__(self, span: slice, /) -> memoryview:
        start, stop, _ = span.indices(len(self))
        first, last = start // 4, (stop + 3) // 4
        stored = self._tensor.data[2 * first : 2 * last]
        wide: np.ndarray[Any, Any]
        if self._tensor.dtype == "float16":
            wide = np.frombuffer(stored, np.float16).astype(np.float32)
        else:  # A bfloat16 is the upper half of a float32.
            wide = np.frombuffer(stored, np.uint16).astype(np.uint32) << 16
        return wide.view(np.uint8).data[start - 4 * first : stop - 4 * first]
