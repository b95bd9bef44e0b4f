"""A value's bytes on their way into blocks."""

from collections.abc import Iterator
from typing import Literal, Protocol

import msgspec

from tensorkeep.format.boxes import Box
from tensorkeep.format.index import BLOCK_SIZE
from tensorkeep.format.tree import Array, Node

WINDOW = 4 * BLOCK_SIZE
"""Bytes that are made on demand are asked for in pieces of this size, which bounds the memory that they take."""

Watch = Literal["nan", "nan and infinity"] | None


class Bytes(Protocol):
    """A `memoryview`, or something that makes any range of itself on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> memoryview: ...


class Payload(msgspec.Struct, frozen=True, eq=False, gc=False):
    """The bytes of an array. Tied arrays have one payload."""

    data: Bytes
    dtype: str
    stable: bool = False
    """The bytes are likely to be the same at the next save. This guides which file they go to, and nothing else."""
    watch: Watch = None
    """The values that mark the checkpoint as not finite, if they occur here."""
    boxes: tuple[Box, ...] | None = None
    """For a sharded tensor: which parts of it `data` holds, one after the other."""
    private: bool = False
    """Nothing can change these bytes, so a background save needs no copy of them."""
    known_hashes: list[bytes] | None = None
    """The block hashes of bytes that come from a checkpoint, which spare a reading."""
    is_parameter: bool = False


class Draft(msgspec.Struct, frozen=True):
    """A value that is ready to be written: its tree, and the bytes of each array in it."""

    tree: Node
    payloads: dict[Array, Payload]


def windows(data: Bytes, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
    stop = len(data) if stop is None else stop
    return (data[at : min(at + WINDOW, stop)] for at in range(start, stop, WINDOW))
