"""Put the arrays of a `FileGroup` into data files of their own, which others can then have as hard links.

Such a file holds whole arrays, even those that another file has too. So it is borrowed or written as a whole.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tensorkeep.blocks.hashing import HashedArray
from tensorkeep.blocks.write import BlockRange, alignment_order, total_bytes
from tensorkeep.format.index import RAW, Block, DataFile
from tensorkeep.format.model_folder import FileGroup

_SHARD_SIZE = 2 << 30
_MAX_SHARDS = 16
_WORTH_A_SHARD = 0.05
"""Arrays that are unlikely to change get shards of their own if they are at least this share of the group."""


class GroupFile(NamedTuple):
    ranges: list[BlockRange]
    """Each is a whole array. They are in the order of the file."""
    stored_blocks: list[Block]
    """The blocks of a stored file that has just the same ones, in the same order. Empty if there is no such file."""


def plan_group_files(arrays: Iterable[HashedArray], stored: Iterable[Block]) -> list[GroupFile]:
    """The files for those of the arrays that belong to a group. `stored` has the blocks that may be borrowed."""
    groups: dict[FileGroup, list[BlockRange]] = defaultdict(list)
    for item in arrays:
        if group := item.file_group:
            groups[group].append(BlockRange(item, 0, len(item.hashes), item.array.nbytes))
    if not groups:
        return []
    stored_files = _files_by_hashes(stored)
    files = []
    for group, members in groups.items():
        for shard in _shards(members) if group.may_be_sharded else [members]:
            ranges = sorted(shard, key=alignment_order)
            hashes = tuple(block_hash for whole in ranges for block_hash in whole.hashes)
            if hashes:
                files.append(GroupFile(ranges, stored_files.get(hashes, [])))
    return files


def blocks_by_array(ranges: Iterable[BlockRange], blocks: list[Block]) -> dict[HashedArray, list[Block]]:
    """Divide the blocks of a group's file, once they are borrowed or written, among its arrays."""
    divided, start = {}, 0
    for whole in ranges:
        divided[whole.source] = blocks[start : start + whole.count]
        start += whole.count
    return divided


def _files_by_hashes(stored: Iterable[Block]) -> dict[tuple[bytes, ...], list[Block]]:
    """The blocks of each file that is not compressed and holds nothing but blocks in `stored`, in order."""
    by_file: dict[DataFile, list[Block]] = defaultdict(list)
    for block in sorted(stored, key=lambda block: block.offset):
        by_file[block.file].append(block)
    by_hashes = {}
    for file, blocks in by_file.items():
        is_complete = sum(block.length for block in blocks) == file.size - file.header
        if is_complete and all(block.codec == RAW for block in blocks):
            by_hashes[tuple(block.hash for block in blocks)] = blocks
    return by_hashes


def _shards(ranges: list[BlockRange]) -> list[list[BlockRange]]:
    stable = [blocks for blocks in ranges if blocks.source.payload.stable]
    groups = [ranges]
    if total_bytes(stable) >= _WORTH_A_SHARD * total_bytes(ranges):
        groups = [stable, [blocks for blocks in ranges if not blocks.source.payload.stable]]
    limit = max(_SHARD_SIZE, total_bytes(ranges) // _MAX_SHARDS)
    shards: list[list[BlockRange]] = []
    for group in groups:
        filled = limit
        for blocks in group:
            if filled >= limit:
                shards.append([])
                filled = 0
            shards[-1].append(blocks)
            filled += blocks.nbytes
    return shards
