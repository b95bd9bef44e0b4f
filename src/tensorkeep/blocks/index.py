"""The index: a root with the tree, and one packed block table for each rank that wrote."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from tensorkeep.blocks.boxes import Box, volume, whole
from tensorkeep.blocks.payload import BLOCK_SIZE
from tensorkeep.blocks.seal import hexdigest, parse_json
from tensorkeep.blocks.tree import Array, Count, Node, Path, Shape, arrays, dict_node, fields
from tensorkeep.errors import DamagedError

RAW, PLANES = 0, 1
ROW = struct.Struct("<16sIQIB")
_START = struct.Struct("<II")


class DataFile(msgspec.Struct, frozen=True, gc=False, cache_hash=True):
    name: str
    size: Count
    header: Count
    """The bytes before the first tensor."""
    hash: str
    """Of the header. A header holds the file's first name, so this tells the file under any later one."""


class Block(msgspec.Struct, frozen=True, gc=False):
    hash: bytes
    file: DataFile
    offset: int
    """From the end of the file's header."""
    length: int
    codec: int = RAW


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


def pack_starts(starts: Iterable[tuple[int, int]]) -> bytes:
    return b"".join([_START.pack(*start) for start in starts])


def pack_rows(blocks: Iterable[Block], file_ids: Mapping[DataFile, int]) -> bytes:
    return b"".join([ROW.pack(b.hash, file_ids[b.file], b.offset, b.length, b.codec) for b in blocks])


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
        self._tables: dict[int, tuple[bytes, list[tuple[int, int]], list[Block]]] = {}
        own = self._table(rank)[0] if rank else b""
        self.tree = root.tree
        if own:
            self.tree = dict_node(fields(root.tree) | parse_json(own, dict[str, Node], f"the index of {place}"))
        self.paths = arrays(self.tree)
        self._positions = {array: position for position, array in enumerate(table_order(self.paths))}

    def view(self, rank: int) -> Index:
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
            ranks = {box: rank for rank, box in reversed(list(enumerate(layout)))} | {layout[self.rank]: self.rank}
        except IndexError:
            raise self._malformed("a shard layout is missing") from None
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
        starts = (self._tables.get(rank) or self._table(rank))[1]
        if position >= len(starts):
            raise self._malformed("a tensor has no blocks")
        table, row = starts[position]
        count = -(-nbytes // BLOCK_SIZE)
        blocks = (self._tables.get(table) or self._table(table))[2][row : row + count]
        if len(blocks) != count:
            raise self._malformed(f"a tensor declares {nbytes} bytes, more than its blocks hold")
        return blocks

    def _table(self, rank: int) -> tuple[bytes, list[tuple[int, int]], list[Block]]:
        if rank not in self._tables:
            if rank >= len(self.root.tables):
                raise self._malformed("a block table is missing")
            extent = self.root.tables[rank]
            data = self._fetch(extent.offset, extent.trees + extent.starts + extent.rows)
            if hexdigest(data) != extent.hash:
                raise DamagedError(f"{self.place} is damaged: its index does not match its hash")
            rows_at, files = extent.trees + extent.starts, self.files
            try:
                starts = list(_START.iter_unpack(data[extent.trees : rows_at]))
                rows = [
                    Block(h, files[file], at, n, codec) for h, file, at, n, codec in ROW.iter_unpack(data[rows_at:])
                ]
            except (struct.error, IndexError):
                raise self._malformed("a block table cannot be unpacked") from None
            if any(not 0 < b.length <= BLOCK_SIZE or b.file.header + b.offset + b.length > b.file.size for b in rows):
                raise self._malformed("a block lies outside its file")
            self._tables[rank] = data[: extent.trees], starts, rows
        return self._tables[rank]

    def _malformed(self, cause: str) -> DamagedError:
        return DamagedError(f"the index of {self.place} is malformed: {cause}")
