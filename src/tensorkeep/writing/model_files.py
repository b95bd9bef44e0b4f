"""Put the weights of a model folder into data files of their own, which that folder can then have as hard links.

Such a file holds whole tensors under the folder's keys, even those that another file has too. So it is borrowed or
written as a whole.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tensorkeep.blocks.hashing import HashedArray
from tensorkeep.blocks.write import BlockRange, alignment_order, total_bytes
from tensorkeep.format.index import RAW, Block, DataFile
from tensorkeep.format.model_folder import MODEL_FILE, entry_of

ModelFile = list[BlockRange]

_SHARD_SIZE = 2 << 30
_MAX_SHARDS = 16
_WORTH_A_SHARD = 0.05
"""Frozen weights get shards of their own if they are at least this share of the model."""


def plan_model_files(arrays: Iterable[HashedArray]) -> list[ModelFile]:
    by_file: dict[str, ModelFile] = defaultdict(list)
    for item in arrays:
        entry = entry_of(item.path)
        if entry:
            by_file[entry[0]].append(BlockRange(item, 0, len(item.hashes), item.array.nbytes))
    files = [
        shard for name, ranges in by_file.items() for shard in (_shards(ranges) if name == MODEL_FILE else [ranges])
    ]
    return [sorted(ranges, key=alignment_order) for ranges in files if total_bytes(ranges)]


def find_unchanged(files: Sequence[ModelFile], stored: Iterable[Block]) -> dict[int, list[Block]]:
    """By position in `files`, the blocks of a stored file that has just the same ones, in the same order."""
    if not files:
        return {}
    by_file: dict[DataFile, list[Block]] = defaultdict(list)
    for block in sorted(stored, key=lambda block: block.offset):
        by_file[block.file].append(block)
    by_hashes = {
        tuple(block.hash for block in blocks): blocks
        for file, blocks in by_file.items()
        if all(block.codec == RAW for block in blocks)
        and sum(block.length for block in blocks) == file.size - file.header
    }
    wanted = [tuple(block_hash for blocks in file for block_hash in blocks.hashes) for file in files]
    return {position: by_hashes[hashes] for position, hashes in enumerate(wanted) if hashes in by_hashes}


def blocks_by_array(file: ModelFile, blocks: Sequence[Block]) -> Iterator[tuple[HashedArray, list[Block]]]:
    start = 0
    for whole in file:
        yield whole.source, list(blocks[start : start + whole.count])
        start += whole.count


def _shards(ranges: ModelFile) -> list[ModelFile]:
    frozen = [blocks for blocks in ranges if blocks.source.payload.stable]
    groups = [ranges]
    if total_bytes(frozen) >= _WORTH_A_SHARD * total_bytes(ranges):
        groups = [frozen, [blocks for blocks in ranges if not blocks.source.payload.stable]]
    limit = max(_SHARD_SIZE, total_bytes(ranges) // _MAX_SHARDS)
    shards: list[ModelFile] = []
    for group in groups:
        filled = limit
        for blocks in group:
            if filled >= limit:
                shards.append([])
                filled = 0
            shards[-1].append(blocks)
            filled += blocks.nbytes
    return shards
