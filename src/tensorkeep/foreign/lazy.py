"""Tensors that stay in their file until they are wanted, and the tree of a value that holds them."""

import datetime
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tensorkeep.blocks.contents import DraftContents
from tensorkeep.blocks.payload import Bytes, Draft
from tensorkeep.blocks.tree import MAX_DIMENSIONS, Array, Node
from tensorkeep.foreign.pickles import OldText
from tensorkeep.foreign.regions import Window
from tensorkeep.values.classes import Opaque
from tensorkeep.values.decode import Decoder
from tensorkeep.values.encode import Encoder
from tensorkeep.values.memory import dtype_name

_MOST_EXPANSION = 1 << 30


@dataclass(frozen=True, eq=False)
class Lazy:
    dtype: str
    shape: tuple[int, ...]
    data: Bytes
    kind: str = "tensor"
    grad: bool = False
    identity: object = None
    """Equal for two names of one tensor."""


@dataclass(frozen=True, eq=False)
class Composite:
    """A sparse or quantized tensor, by the fields under which it is stored."""

    kind: str
    fields: dict[str, Any]


@dataclass(frozen=True, eq=False)
class TorchStorage:
    dtype: torch.dtype
    data: Bytes


class Materialized:
    """Bytes that can only be made whole. They are held until as many have been read."""

    def __init__(self, size: int, make: Callable[[], memoryview]) -> None:
        self._size, self._make, self._lock = size, make, threading.Lock()
        self._held: memoryview | None = None
        self._unread = 0

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice, /) -> memoryview:
        with self._lock:
            if self._held is None:
                self._held, self._unread = self._make(), self._size
            piece = self._held[span]
            self._unread -= len(piece)
            if self._unread <= 0 or span.indices(self._size)[1] == self._size:
                self._held = None
        return piece


def checked_shape(shape: Any) -> tuple[int, ...]:
    if len(shape) >= MAX_DIMENSIONS or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise ValueError(f"{str(shape)[:80]} is no shape")
    return tuple(shape)


def strided(data: Bytes, width: int, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Bytes:
    """The row-major bytes of a view. Offset and strides count elements of `width` bytes."""
    shape, strides, nbytes = checked_shape(shape), checked_shape(strides), math.prod(shape) * width
    if not nbytes:
        return memoryview(b"")
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    span = Window(data, checked_shape([offset])[0] * width, reach * width)
    if all(
        size == 1 or stride == math.prod(shape[at + 1 :])
        for at, (size, stride) in enumerate(zip(shape, strides, strict=True))
    ):
        return span
    if nbytes > len(span) + _MOST_EXPANSION:
        raise ValueError(f"a view expands {len(span):,} bytes to {nbytes:,}, past the limit of 1 GiB more")
    steps = [0 if size == 1 else stride * width for size, stride in zip(shape, strides, strict=True)]

    def gather() -> memoryview:
        return np.ndarray(shape, f"V{width}", span[:], 0, steps).copy().reshape(-1).view(np.uint8).data

    return Materialized(nbytes, gather)


class _ForeignEncoder(Encoder):
    def instance(self, value: Any) -> Node:
        if isinstance(value, OldText):
            return self.encode(str(value))
        if isinstance(value, (TorchStorage, datetime.timezone)):
            return self.encode(_plain(value))
        if isinstance(value, Composite):
            return self.entries(value.kind, value.fields)
        if not isinstance(value, Lazy):
            return super().instance(value)
        array = Array(value.dtype, value.shape, len(value.data), value.kind, grad=value.grad)
        self.attach(array, value.identity or id(value), value, value.data)
        return array


def _plain(value: TorchStorage | datetime.timezone) -> Any:
    if isinstance(value, TorchStorage):
        return Lazy(dtype_name(value.dtype), (len(value.data) // value.dtype.itemsize,), value.data)
    return Opaque("datetime.timezone", {"offset": value.utcoffset(None)})


def foreign_draft(value: Any) -> Draft:
    encoder = _ForeignEncoder()
    encoder.watch = "nan"
    return encoder.draft(value)


def loaded(value: Any, place: str) -> Any:
    """With real tensors in place of lazy ones."""
    draft = foreign_draft(value)
    return Decoder(DraftContents(draft, place)).load(draft.tree)
