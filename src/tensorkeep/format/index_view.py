"""Read an index: find the tree that a rank saved, and the blocks of any array."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from tensorkeep.errors import DamagedError
from tensorkeep.format.boxes import Box, volume, whole
from tensorkeep.format.index import BLOCK_SIZE, ROW, START, Block, DataFile, Root, block_count, link_bases, table_order
from tensorkeep.format.seal import hexdigest, parse_json
from tensorkeep.format.tree import Array, Node, arrays, dict_node, fields


class Shard(NamedTuple):
    """A box of a tensor, and the blocks in which it lies."""

    box: Box
    rank: int
    position: int
    """The tensor's position in that rank's table."""
    start: int
    """The number of elements in the rank's boxes before this one."""
    total: int
    """The number of elements in all the rank's boxes of the tensor."""


class _UnpackedTable(NamedTuple):
    trees: bytes
    starts: list[tuple[int, int]]
    rows: list[Block]


class Index:
    """One rank's view of a checkpoint. Tables are fetched when a block in them is wanted."""

    def __init__(
        self,
        root: Root,
        files: Sequence[DataFile],
        fetch: Callable[[int, int], bytes],
        place: str,
        rank: int = 0,
        tables: dict[int, _UnpackedTable] | None = None,
    ) -> None:
        self.root, self.files, self.place, self.rank = root, files, place, rank
        self._fetch = fetch
        self._tables = {} if tables is None else tables
        self.tree = self._own_tree()
        """What this rank saved."""
        self.paths = arrays(self.tree)
        self._positions = {array: position for position, array in enumerate(table_order(self.paths))}
        self._layouts: dict[int, list[Shard]] = {}

    @cached_property
    def whole_tree(self) -> Node:
        """What all ranks saved. Where they have different values, it has those of the lowest rank."""
        if self.root.union is None:
            return self.tree
        return dict_node(fields(self.tree) | fields(self.root.union.tree))

    def view(self, rank: int) -> Index:
        """The same checkpoint as another rank saved it."""
        return self if rank == self.rank else Index(self.root, self.files, self._fetch, self.place, rank, self._tables)

    def blocks(self, array: Array) -> list[Block]:
        """The blocks of an array that is not sharded."""
        return self._blocks(self.rank, self._positions[array], array.nbytes)

    def shards(self, array: Array) -> list[Shard]:
        """Each distinct box that holds anything, from a rank that has it: this one where it does."""
        if array.shard is None:
            size = volume(whole(array.shape))
            return [Shard(whole(array.shape), self.rank, self._positions[array], 0, size)]
        by_box: dict[Box, Shard] = {}
        try:
            for layout, position in self._places(array):
                for box, rank, _, start, total in self._distinct_shards(layout):
                    if box not in by_box or rank == self.rank:
                        by_box[box] = Shard(box, rank, position, start, total)
        except LookupError:
            raise self._malformed("a shard layout is missing") from None
        if any(len(side) != len(array.shape) for box in by_box for side in box):
            raise self._malformed("a shard has the wrong number of dimensions")
        return list(by_box.values())

    def shard_blocks(self, array: Array, shard: Shard) -> list[Block]:
        """The blocks of all that the shard's rank has of the array."""
        nbytes = array.nbytes * shard.total // max(1, volume(whole(array.shape)))
        return self._blocks(shard.rank, shard.position, nbytes)

    def own_shards(self, array: Array) -> list[Shard]:
        return [shard for shard in self.shards(array) if shard.rank == self.rank]

    def own_blocks(self, array: Array) -> list[Block]:
        """The blocks that this rank saved of an array."""
        if array.shard is None:
            return self.blocks(array)
        own = self.own_shards(array)
        return self.shard_blocks(array, own[0]) if own else []

    def _own_tree(self) -> Node:
        union, parts = self.root.union, fields(self.root.tree)
        if union is None:
            own = self._stored_trees(self.rank)
            return dict_node(parts | own) if own else self.root.tree
        try:
            holders = {part: ranks[self.rank] for part, ranks in union.trees.items() if ranks[self.rank] >= 0}
            stored = {rank: self._stored_trees(rank) if rank else parts for rank in set(holders.values())}
            return dict_node({part: stored[rank][part] for part, rank in holders.items()})
        except LookupError:
            raise self._malformed("the tree of a rank is missing") from None

    def _stored_trees(self, rank: int) -> dict[str, Node]:
        text = self._table(rank).trees if rank else b""
        trees: dict[str, Node] = parse_json(text or b"{}", dict[str, Node], f"the index of {self.place}")
        return trees

    def _places(self, array: Array) -> list[tuple[int, int]]:
        """Where a sharded array lies: numbers of layouts, each with the array's position in those ranks' tables."""
        assert array.shard is not None
        if self.root.union is None:
            return [(self.root.sharded[array.shard], array.shard)]
        if array in self._positions:  # It is from this rank's tree, where `shard` is a position in the rank's table.
            return self._own_places[array.shard]
        return self.root.union.arrays[array.shard]

    @cached_property
    def _own_places(self) -> dict[int, list[tuple[int, int]]]:
        """By position in this rank's table, where the rest of that array lies."""
        union = self.root.union
        assert union is not None
        own = {number for number, layout in enumerate(union.layouts) if self.rank in dict(layout)}
        return {position: places for places in union.arrays for layout, position in places if layout in own}

    def _distinct_shards(self, number: int) -> list[Shard]:
        """The distinct boxes of one layout. Many arrays share it, so the caller fills in their `position`."""
        if number not in self._layouts:
            if self.root.union:
                layout = self.root.union.layouts[number]
            else:
                layout = [(rank, [box]) for rank, box in enumerate(self.root.layouts[number])]
            by_box: dict[Box, Shard] = {}
            for rank, boxes in layout:
                start, total = 0, sum(map(volume, boxes))
                for box in filter(volume, boxes):
                    if box not in by_box or rank == self.rank:
                        by_box[box] = Shard(box, rank, -1, start, total)
                    start += volume(box)
            self._layouts[number] = list(by_box.values())
        return self._layouts[number]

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
            starts = list(START.iter_unpack(data[extent.trees : rows_at]))
            rows = [
                Block(block_hash, files[file_id], offset, length, codec)
                for block_hash, file_id, offset, length, codec in ROW.iter_unpack(data[rows_at:])
            ]
            link_bases(rows)
        except (struct.error, IndexError, ValueError):
            raise self._malformed("a block table cannot be unpacked") from None
        for block in rows:
            if not 0 < block.length <= BLOCK_SIZE or block.file.header + block.offset + block.length > block.file.size:
                raise self._malformed("a block lies outside its file")
        return _UnpackedTable(data[: extent.trees], starts, rows)

    def _malformed(self, cause: str) -> DamagedError:
        return DamagedError(f"the index of {self.place} is malformed: {cause}")
