"""The index: a root with the tree, and one packed block table for each rank that wrote."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from tensorkeep.errors import DamagedError
from tensorkeep.format.boxes import Box, volume, whole
from tensorkeep.format.seal import COMPRESSION, hexdigest, parse_json
from tensorkeep.format.tree import Array, Count, Node, Path, Shape, arrays, dict_node, fields

BLOCK_SIZE = 1 << 20
RAW, PLANES = 0, 1
_FEATURE_OF_CODEC = {PLANES: COMPRESSION}
ROW = struct.Struct("<16sIQIB")
_START = struct.Struct("<II")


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


class Root(msgspec.Struct, omit_defaults=True):
    tree: Node
    tables: list[Extent]
    layouts: list[list[tuple[Shape, Shape]]] = []
    """Each distinct way of splitting a tensor: a box per rank."""
    sharded: list[Count] = []
    """The layout of each sharded array."""
    varies: list[Path] = []
    """Values that are not the same on every rank."""


class Table(NamedTuple):
    trees: bytes
    """The parts whose tree on this rank is not the root's, as JSON, or nothing."""
    starts: bytes
    rows: bytes


class _UnpackedTable(NamedTuple):
    trees: bytes
    starts: list[tuple[int, int]]
    rows: list[Block]


def block_count(nbytes: int) -> int:
    return -(-nbytes // BLOCK_SIZE)


def pack_starts(starts: Iterable[tuple[int, int]]) -> bytes:
    return b"".join([_START.pack(*start) for start in starts])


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


class Index:
    """One rank's view of a checkpoint. Tables are fetched when a block in them is wanted."""

    def __init__(
        self, root: Root, files: Sequence[DataFile], fetch: Callable[[int, int], bytes], place: str, rank: int = 0
    ) -> None:
        self.root, self.files, self.place, self.rank = root, files, place, rank
        self._fetch = fetch
        self._tables: dict[int, _UnpackedTable] = {}
        own = self._table(rank).trees if rank else b""
        self.tree = root.tree
        if own:
            self.tree = dict_node(fields(root.tree) | parse_json(own, dict[str, Node], f"the index of {place}"))
        self.paths = arrays(self.tree)
        self._positions = {array: position for position, array in enumerate(table_order(self.paths))}

    def view(self, rank: int) -> Index:
        """The same checkpoint as another rank saved it."""
        if rank == self.rank:
            return self
        other = Index(self.root, self.files, self._fetch, self.place, rank)
        other._tables = self._tables
        return other

    def blocks(self, array: Array) -> list[Block]:
        """The blocks of an array that is not sharded."""
        return self._blocks(self.rank, self._positions[array], array.nbytes)

    def boxes(self, array: Array) -> dict[Box, int]:
        """Each distinct shard that holds anything, and a rank that has it: this one where it does."""
        if array.shard is None:
            return {whole(array.shape): self.rank}
        try:
            layout = self.root.layouts[self.root.sharded[array.shard]]
            own_box = layout[self.rank]
        except IndexError:
            raise self._malformed("a shard layout is missing") from None
        ranks = {box: rank for rank, box in reversed(list(enumerate(layout)))}
        ranks[own_box] = self.rank
        if any(len(side) != len(array.shape) for box in ranks for side in box):
            raise self._malformed("a shard has the wrong number of dimensions")
        return {box: rank for box, rank in ranks.items() if volume(box)}

    def shard_blocks(self, array: Array, box: Box, rank: int) -> list[Block]:
        if array.shard is None:
            return self.blocks(array)
        return self._blocks(rank, array.shard, array.nbytes * volume(box) // volume(whole(array.shape)))

    def own_blocks(self, array: Array) -> list[Block]:
        """The blocks that this rank saved of an array."""
        if array.shard is None:
            return self.blocks(array)
        own = [box for box, rank in self.boxes(array).items() if rank == self.rank]
        return self.shard_blocks(array, own[0], self.rank) if own else []

    def _blocks(self, rank: int, position: int, nbytes: int) -> list[Block]:
        starts = self._table(rank).starts
        if position >= len(starts):
            raise self._malformed("a tensor has no blocks")
        owner, row = starts[position]
        count = block_count(nbytes)
        blocks = self._table(owner).rows[row : row + count]
        if len(blocks) != count:
            raise self._malformed(f"a tensor declares {nbytes} bytes, more than its blocks hold")
        return blocks

    def _table(self, rank: int) -> _UnpackedTable:
        if rank not in self._tables:
            self._tables[rank] = self._read_table(rank)
        return self._tables[rank]

    def _read_table(self, rank: int) -> _UnpackedTable:
        if rank >= len(self.root.tables):
            raise self._malformed("a block table is missing")
        extent, files = self.root.tables[rank], self.files
        data = self._fetch(extent.offset, extent.trees + extent.starts + extent.rows)
        if hexdigest(data) != extent.hash:
            raise DamagedError(f"{self.place} is damaged: its index does not match its hash")
        rows_at = extent.trees + extent.starts
        try:
            starts = list(_START.iter_unpack(data[extent.trees : rows_at]))
            rows = [
                Block(block_hash, files[file_id], offset, length, codec)
                for block_hash, file_id, offset, length, codec in ROW.iter_unpack(data[rows_at:])
            ]
        except (struct.error, IndexError):
            raise self._malformed("a block table cannot be unpacked") from None
        for block in rows:
            if not 0 < block.length <= BLOCK_SIZE or block.file.header + block.offset + block.length > block.file.size:
                raise self._malformed("a block lies outside its file")
        return _UnpackedTable(data[: extent.trees], starts, rows)

    def _malformed(self, cause: str) -> DamagedError:
        return DamagedError(f"the index of {self.place} is malformed: {cause}")
