"""Tensors that stay in their file until they are wanted, and the tree of a value that holds them."""

import datetime
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tensorkeep.blocks.contents import DraftContents
from tensorkeep.blocks.payload import Bytes, Draft
from tensorkeep.foreign.failures import Malformed, Unsupported
from tensorkeep.foreign.pickling.parse import OldText
from tensorkeep.foreign.regions import Window
from tensorkeep.format.tree import MAX_DIMENSIONS, Array, Node
from tensorkeep.tensors.memory import dtype_name
from tensorkeep.values.classes import Opaque
from tensorkeep.values.decode import Decoder
from tensorkeep.values.encode import Context, Encoder

_MAX_EXPANSION = 1 << 30


@dataclass(frozen=True, eq=False)
class Lazy:
    """A dense tensor or NumPy array whose bytes have not been read."""

    dtype: str
    shape: tuple[int, ...]
    data: Bytes
    kind: str = "tensor"
    grad: bool = False
    identity: object = None
    """If a file holds one tensor under two names, both have the same identity."""
    storage: "TorchStorage | None" = None
    """The storage of which it is a view. `omissions.py` warns of any storage that no tensor of the result has."""


@dataclass(frozen=True, eq=False)
class Composite:
    """A sparse or quantized tensor, by the fields under which it is stored."""

    kind: str
    fields: dict[str, Any]


@dataclass(frozen=True, eq=False)
class TorchStorage:
    """The flat memory of which tensors in a torch.save file are views."""

    dtype: torch.dtype
    data: Bytes


class Materialized:
    """Bytes that can only be made all at once, such as by inflating them.

    They are made at the first read, and dropped once all of them, or the last of them, have been read.
    """

    def __init__(self, size: int, make: Callable[[], memoryview]) -> None:
        self._size = size
        self._make = make
        self._lock = threading.Lock()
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
            _, stop, _ = span.indices(self._size)
            if self._unread <= 0 or stop == self._size:
                self._held = None
        return piece


def checked_shape(shape: Any) -> tuple[int, ...]:
    if len(shape) >= MAX_DIMENSIONS or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise Malformed(f"{str(shape)[:80]} is no shape")
    return tuple(shape)


def strided(data: Bytes, width: int, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Bytes:
    """Return the bytes of a view in row-major order. Offset and strides count elements of `width` bytes."""
    shape, strides = checked_shape(shape), checked_shape(strides)
    nbytes = math.prod(shape) * width
    if not nbytes:
        return memoryview(b"")
    elements_spanned = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    (offset,) = checked_shape([offset])
    span = Window(data, offset * width, elements_spanned * width)
    if _is_contiguous(shape, strides):
        return span
    if nbytes > len(span) + _MAX_EXPANSION:
        raise Unsupported(f"has a view that expands {len(span):,} bytes to {nbytes:,}, past the limit of 1 GiB more")
    byte_strides = [0 if size == 1 else stride * width for size, stride in zip(shape, strides, strict=True)]

    def gather() -> memoryview:
        view = np.ndarray(shape, f"V{width}", buffer=span[:], strides=byte_strides)
        return view.copy().reshape(-1).view(np.uint8).data

    return Materialized(nbytes, gather)


def _is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))


def detached(tensor: Any) -> Any:
    """A state dict holds plain tensors where the module has parameters."""
    if isinstance(tensor, Lazy):
        return replace(tensor, kind="tensor", grad=False)
    if isinstance(tensor, Composite):
        return Composite(tensor.kind, tensor.fields | {"parameter": False})
    return tensor


class ForeignEncoder(Encoder):
    """Also encodes the types that only the readers of other tools' files make."""

    def __init__(self) -> None:
        super().__init__(Context(is_watched=True))
        self.storages: set[TorchStorage | None] = set()
        """The storages of all the tensors that it has encoded."""

    def instance(self, value: Any) -> Node:
        if isinstance(value, OldText):
            return self.encode(str(value))
        if isinstance(value, TorchStorage):
            length = len(value.data) // value.dtype.itemsize
            return self.encode(Lazy(dtype_name(value.dtype), (length,), value.data, storage=value))
        if isinstance(value, datetime.timezone):
            return self.encode(Opaque("datetime.timezone", {"offset": value.utcoffset(None)}))
        if isinstance(value, Composite):
            return self.entries(value.kind, value.fields)
        if not isinstance(value, Lazy):
            return super().instance(value)
        self.storages.add(value.storage)
        array = Array(value.dtype, value.shape, len(value.data), value.kind, grad=value.grad)
        self.attach(array, value.identity or id(value), value, value.data)
        return array


def foreign_draft(value: Any) -> Draft:
    """Encode a value that holds lazy tensors, without reading them."""
    return ForeignEncoder().draft(value)


def loaded(value: Any, place: str) -> Any:
    """Return the value with real tensors in place of lazy ones."""
    draft = foreign_draft(value)
    return Decoder(DraftContents(draft, place)).load(draft.tree)
