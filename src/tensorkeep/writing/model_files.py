"""Put the weights of a model folder into data files of their own, which that folder can then have as hard links.

Such a file holds whole tensors under the folder's keys, even those that another file has too. So it is borrowed or
written as a whole.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tensorkeep.blocks.hashing import HashedArray
from tensorkeep.blocks.write import BlockRange, alignment_order, total_bytes
from tensorkeep.format.index import RAW, Block, DataFile
from tensorkeep.format.model_folder import MODEL_FILE, entry_of

_SHARD_SIZE = 2 << 30
_MAX_SHARDS = 16
_WORTH_A_SHARD = 0.05
"""Frozen weights get shards of their own if they are at least this share of the model."""


class ModelFile(NamedTuple):
    ranges: list[BlockRange]
    """Each is a whole tensor. They are in the order of the file."""
    stored_blocks: list[Block]
    """The blocks of a stored file that has just the same ones, in the same order. Empty if there is no such file."""

    def by_array(self, blocks: list[Block]) -> dict[HashedArray, list[Block]]:
        """Divide the file's blocks, once they are borrowed or written, among its tensors."""
        divided, start = {}, 0
        for tensor in self.ranges:
            divided[tensor.source] = blocks[start : start + tensor.count]
            start += tensor.count
        return divided


def plan_model_files(arrays: Iterable[HashedArray], stored: Iterable[Block]) -> list[ModelFile]:
    """The files for those of the arrays that belong to a model folder. `stored` has the blocks that may be borrowed."""
    by_name: dict[str, list[BlockRange]] = defaultdict(list)
    for item in arrays:
        entry = entry_of(item.path)
        if entry:
            name, _ = entry
            by_name[name].append(BlockRange(item, 0, len(item.hashes), item.array.nbytes))
    if not by_name:
        return []
    stored_files = _files_by_hashes(stored)
    files = []
    for name, tensors in by_name.items():
        shards = _shards(tensors) if name == MODEL_FILE else [tensors]
        for shard in shards:
            ranges = sorted(shard, key=alignment_order)
            hashes = tuple(block_hash for tensor in ranges for block_hash in tensor.hashes)
            if hashes:
                files.append(ModelFile(ranges, stored_files.get(hashes, [])))
    return files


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
    frozen = [blocks for blocks in ranges if blocks.source.payload.stable]
    groups = [ranges]
    if total_bytes(frozen) >= _WORTH_A_SHARD * total_bytes(ranges):
        groups = [frozen, [blocks for blocks in ranges if not blocks.source.payload.stable]]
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
