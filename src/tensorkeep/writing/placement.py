"""Decide which blocks go into which new file."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from tensorkeep.blocks.hashing import HashedArray
from tensorkeep.blocks.write import BlockRange, total_bytes
from tensorkeep.format.index import BLOCK_SIZE

_SMALL_PART = BLOCK_SIZE
_MAX_GROUPS = 32
_FILES_PER_SAVE = 16
_SMALLEST_SPLIT = 128 * BLOCK_SIZE
_WORTH_A_FILE = 1 << 15

_Groups = dict[tuple[str | None, bool], list[BlockRange]]
"""By part, or None for the small parts together, and by whether the blocks are unlikely to change."""


def plan_files(
    owned: Sequence[HashedArray], borrowed: Iterable[bytes], unchanged: Container[bytes]
) -> list[list[BlockRange]]:
    """The contents of each new file, largest first. A block that is not borrowed is placed once.

    Each large part gets files of its own, so that it can be removed alone. Blocks that are unlikely to change are kept
    apart from the others, so that the next save wants most of their files.
    """
    groups = _group_by_part(owned, set(borrowed), unchanged)
    file_size = max(_SMALLEST_SPLIT, sum(map(total_bytes, groups.values())) // _FILES_PER_SAVE)
    _join_small_groups(groups, owned)
    files = [file for group in groups.values() for file in _split(group, file_size)]
    return sorted(files, key=total_bytes, reverse=True)


def _group_by_part(owned: Sequence[HashedArray], placed: set[bytes], unchanged: Container[bytes]) -> _Groups:
    groups: _Groups = defaultdict(list)
    for item in owned:
        size = len(item.payload.data)
        for number, block_hash in enumerate(item.hashes):
            if block_hash in placed:
                continue
            placed.add(block_hash)
            group = groups[item.path[0], item.payload.stable or block_hash in unchanged]
            length = min(BLOCK_SIZE, size - number * BLOCK_SIZE)
            last = group[-1] if group else None
            if last and last.source is item and last.first + last.count == number:
                group[-1] = BlockRange(item, last.first, last.count + 1, last.nbytes + length)
            else:
                group.append(BlockRange(item, number, 1, length))
    return groups


def _join_small_groups(groups: _Groups, owned: Sequence[HashedArray]) -> None:
    part_sizes: dict[str | None, int] = defaultdict(int)
    for item in owned:
        part_sizes[item.path[0]] += len(item.payload.data)
    large = [(part, stable) for part, stable in groups if part_sizes[part] > _SMALL_PART]
    kept_apart = sorted(large, key=lambda key: -total_bytes(groups[key]))[:_MAX_GROUPS]
    for part, stable in list(groups):
        if (part, stable) not in kept_apart:
            groups[None, stable] += groups.pop((part, stable))
    for part, stable in list(groups):
        if stable and (part, False) in groups and total_bytes(groups[part, True]) < _WORTH_A_FILE:
            groups[part, False] += groups.pop((part, True))


def _split(group: list[BlockRange], most: int) -> list[list[BlockRange]]:
    """Make files of about equal size, which are written side by side. No range is cut."""
    size = total_bytes(group)
    file_size = size / math.ceil(size / most)
    files: dict[int, list[BlockRange]] = defaultdict(list)
    done = 0
    for blocks in group:
        middle = done + blocks.nbytes / 2
        files[int(middle / file_size)].append(blocks)
        done += blocks.nbytes
    return list(files.values())
