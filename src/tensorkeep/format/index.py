"""The index: a root with the tree, and one packed block table for each rank that wrote."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from tensorkeep.format.seal import COMPRESSION, hexdigest
from tensorkeep.format.tree import Array, Count, Node, Path, Shape

BLOCK_SIZE = 1 << 20
RAW, PLANES = 0, 1
_FEATURE_OF_CODEC = {PLANES: COMPRESSION}
ROW = struct.Struct("<16sIQIB")
START = struct.Struct("<II")


class DataFile(msgspec.Struct, frozen=True, gc=False, cache_hash=True):
    name: str
    size: Count
    header: Count
    """The bytes before the first tensor."""
    hash: str
    """The header's hash. The header holds the file's first name, so this identifies the file under any later name."""

    def renamed(self, name: str) -> DataFile:
        return DataFile(name, self.size, self.header, self.hash)


class Block(msgspec.Struct, frozen=True, gc=False):
    hash: bytes
    file: DataFile
    offset: int
    """From the end of the file's header."""
    length: int
    codec: int = RAW

    def moved_to(self, file: DataFile) -> Block:
        """The same block, in a link or a copy of its file."""
        return self if file is self.file else Block(self.hash, file, self.offset, self.length, self.codec)


class Extent(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A table's place in the index file, and the lengths of its three sections."""

    offset: Count
    trees: Count
    starts: Count
    rows: Count
    hash: str


Layout = list[tuple[Count, list[tuple[Shape, Shape]]]]
"""Some ranks, each with the boxes that it holds of a tensor. Its blocks hold those one after the other."""


class Union(msgspec.Struct):
    """What the ranks hold between them, if they do not all hold the same keys."""

    tree: Node
    """Each of its arrays has a position in `arrays` as its `shard`."""
    layouts: list[Layout]
    arrays: list[list[tuple[Count, Count]]]
    """Where each array lies: in the ranks of each of these layouts, at this position of their tables."""
    trees: dict[str, list[int]]
    """For each part and rank: the rank whose tree of that part is the same and is stored, or -1 if it lacks it."""
    uneven: list[Path]
    """The dicts whose keys are not the same on all ranks that have them."""


class Root(msgspec.Struct, omit_defaults=True):
    tree: Node
    tables: list[Extent]
    layouts: list[list[tuple[Shape, Shape]]] = []
    """Each distinct way of splitting a tensor: a box per rank."""
    sharded: list[Count] = []
    """The layout of each sharded array."""
    varies: list[Path] = []
    """Values that are not the same on every rank."""
    conflicts: list[Path] = []
    """Those of them that are parameters."""
    union: Union | None = None


class Table(NamedTuple):
    trees: bytes
    """The parts whose tree on this rank is not the root's, as JSON, or nothing."""
    starts: bytes
    rows: bytes


def block_count(nbytes: int) -> int:
    return -(-nbytes // BLOCK_SIZE)


def pack_starts(starts: Iterable[tuple[int, int]]) -> bytes:
    return b"".join([START.pack(*start) for start in starts])


def pack_rows(blocks: Iterable[Block], file_ids: Mapping[DataFile, int]) -> bytes:
    return b"".join([ROW.pack(b.hash, file_ids[b.file], b.offset, b.length, b.codec) for b in blocks])


def renumber_files(rows: bytes, new_ids: list[int]) -> bytes:
    """Replace each file id in packed rows by the one at that position of `new_ids`."""
    if new_ids == list(range(len(new_ids))):
        return rows
    import numpy as np

    table = np.frombuffer(rows, [("hash", "V16"), ("file", "<u4"), ("rest", f"V{ROW.size - 20}")]).copy()
    table["file"] = np.array(new_ids)[table["file"]]
    return table.tobytes()


def features_of(blocks: Iterable[Block]) -> frozenset[str]:
    """What a reader must support to decode these blocks."""
    return frozenset(_FEATURE_OF_CODEC[block.codec] for block in blocks if block.codec != RAW)


def join_tables(tables: Iterable[Table]) -> tuple[list[Extent], list[bytes]]:
    extents, chunks, offset = [], [], 0
    for table in tables:
        chunks.append(b"".join(table))
        extents.append(Extent(offset, len(table.trees), len(table.starts), len(table.rows), hexdigest(chunks[-1])))
        offset += len(chunks[-1])
    return extents, chunks


def table_order(found: Iterable[Array]) -> list[Array]:
    """Sharded arrays come first, so that any rank finds them without knowing the others' trees."""
    return sorted(found, key=lambda array: (array.shard is None, array.shard or 0))
