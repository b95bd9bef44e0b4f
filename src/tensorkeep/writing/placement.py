"""Decide which blocks go into which new file."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from tensorkeep.blocks.hashing import HashedArray
from tensorkeep.blocks.write import BlockRange, add_block, total_bytes
from tensorkeep.format.index import BLOCK_SIZE

_SMALL_PART = BLOCK_SIZE
_MAX_GROUPS = 32
_FILES_PER_SAVE = 16
_SMALLEST_SPLIT = 128 * BLOCK_SIZE
_WORTH_A_FILE = 1 << 15


class _Group(NamedTuple):
    """What the blocks of one file have in common."""

    part: str | None
    """None for the small parts together."""
    is_stable: bool
    """The blocks are unlikely to change."""
    is_awaited: bool
    """Training waits until the blocks are written, so their files are written first."""


_Groups = dict[_Group, list[BlockRange]]


def plan_files(
    owned: Sequence[HashedArray], borrowed: Iterable[bytes], unchanged: Container[bytes]
) -> list[list[BlockRange]]:
    """The contents of each new file, largest first. A block that is not borrowed is placed once.

    Each large part gets files of its own, so that it can be removed alone. Blocks that are unlikely to change are kept
    apart from the others, so that the next save wants most of their files.
    """
    groups: _Groups = defaultdict(list)
    placed = set(borrowed)
    for item in owned:
        part, payload = item.path[0], item.payload
        for number, block_hash in enumerate(item.hashes):
            if block_hash not in placed:
                placed.add(block_hash)
                is_stable = payload.stable or block_hash in unchanged
                add_block(groups[_Group(part, is_stable, payload.is_awaited)], item, number)
    return _files_of(groups, owned)


def plan_unhashed_files(items: Sequence[HashedArray]) -> list[list[BlockRange]]:
    """As `plan_files`, before the hashes are known, so with every array whole."""
    groups: _Groups = defaultdict(list)
    for item in items:
        whole = BlockRange(item, 0, len(item.hashes), len(item.payload.data))
        groups[_Group(item.path[0], item.payload.stable, is_awaited=False)].append(whole)
    return _files_of(groups, items)


def _files_of(groups: _Groups, items: Sequence[HashedArray]) -> list[list[BlockRange]]:
    file_size = max(_SMALLEST_SPLIT, sum(map(total_bytes, groups.values())) // _FILES_PER_SAVE)
    _join_small_groups(groups, items)
    files = [file for group in groups.values() for file in _split(group, file_size)]
    return sorted(files, key=total_bytes, reverse=True)


def _join_small_groups(groups: _Groups, items: Sequence[HashedArray]) -> None:
    """Avoid many small files: the small parts share theirs, and a few stable blocks join the changing ones."""
    part_sizes: dict[str | None, int] = defaultdict(int)
    for item in items:
        part_sizes[item.path[0]] += len(item.payload.data)
    large = [group for group in groups if part_sizes[group.part] > _SMALL_PART]
    kept_apart = sorted(large, key=lambda group: -total_bytes(groups[group]))[:_MAX_GROUPS]
    for group in list(groups):
        if group not in kept_apart:
            groups[group._replace(part=None)] += groups.pop(group)
    for group in list(groups):
        changing = group._replace(is_stable=False)
        if group.is_stable and changing in groups and total_bytes(groups[group]) < _WORTH_A_FILE:
            groups[changing] += groups.pop(group)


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
