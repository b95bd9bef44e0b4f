"""Decide which files a save borrows from, and which blocks go into which new file."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Mapping

from tensorkeep.blocks.datafile import Stretch
from tensorkeep.blocks.index import Block, DataFile
from tensorkeep.blocks.payload import BLOCK_SIZE, Payload
from tensorkeep.blocks.tree import Array, Path

MAX_BORROWED_FILES = 128
"""Per rank."""
_SMALL_PART = BLOCK_SIZE
_MAX_GROUPS = 32
_FILES_PER_SAVE = 16
_SMALLEST_SPLIT = 128 * BLOCK_SIZE
_WORTH_A_FILE = 1 << 15


def wanted_bytes(blocks: Iterable[Block]) -> Counter[DataFile]:
    wanted: Counter[DataFile] = Counter()
    for block in blocks:
        wanted[block.file] += block.length
    return wanted


def worth_borrowing(wanted: Mapping[DataFile, int], ranks: int) -> list[DataFile]:
    """Files that are mostly still wanted. What is wanted of the others is written again, so that they can go."""
    files = [file for file, nbytes in wanted.items() if 2 * nbytes > file.size - file.header]
    return sorted(files, key=lambda file: (-wanted[file], file.name))[: MAX_BORROWED_FILES * ranks]


def plan_files(
    owned: Iterable[tuple[Array, Path, Payload]], borrowed: Collection[bytes], unchanged: Container[bytes]
) -> list[list[Stretch]]:
    """Place each block that is not borrowed, once.

    Parts get files of their own, so that one can be removed alone; and what is unlikely to change is kept apart from
    what is, so that its files stay wanted.
    """
    placed = set(borrowed)
    groups: dict[tuple[str | None, bool], list[Stretch]] = defaultdict(list)
    part_sizes: Counter[str] = Counter()
    for array, path, payload in owned:
        part_sizes[path[0]] += (size := len(payload.data))
        stretch, was_stable = None, False
        for number, block_hash in enumerate(payload.hashes or ()):
            if block_hash in placed:
                stretch = None
                continue
            placed.add(block_hash)
            stable = payload.stable or block_hash in unchanged
            left = size - number * BLOCK_SIZE
            length = BLOCK_SIZE if left > BLOCK_SIZE else left
            if stretch and stable == was_stable:
                stretch.count += 1
                stretch.nbytes += length
            else:
                stretch, was_stable = Stretch(array, path, payload, number, 1, length), stable
                groups[path[0], stable].append(stretch)
    sizes = {key: _size(group) for key, group in groups.items()}
    large = sorted((key for key in groups if part_sizes[key[0] or ""] > _SMALL_PART), key=lambda key: -sizes[key])
    for key in [key for key in groups if key not in large[:_MAX_GROUPS]]:
        groups[None, key[1]] += groups.pop(key)
    for part, stable in list(groups):
        if stable and (part, False) in groups and _size(groups[part, True]) < _WORTH_A_FILE:
            groups[part, False] += groups.pop((part, True))
    most = max(_SMALLEST_SPLIT, sum(sizes.values()) // _FILES_PER_SAVE)
    return sorted((file for group in groups.values() for file in _split(group, most)), key=_size, reverse=True)


def _size(stretches: list[Stretch]) -> int:
    return sum(stretch.nbytes for stretch in stretches)


def _split(group: list[Stretch], most: int) -> list[list[Stretch]]:
    """Files of even size, to be written side by side. Tensors stay whole."""
    size = _size(group)
    share = size / math.ceil(size / most)
    files: dict[int, list[Stretch]] = defaultdict(list)
    done = 0
    for stretch in group:
        nbytes = stretch.nbytes
        files[int((done + nbytes / 2) / share)].append(stretch)
        done += nbytes
    return list(files.values())
