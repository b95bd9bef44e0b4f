"""Decide which blocks go into which new data file, and name, write and sync those files."""

import contextlib
import enum
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorkeep.blocks.hashing import HashedArray
from tensorkeep.blocks.parallel import IO_THREADS, in_parallel
from tensorkeep.blocks.payload import threads_for
from tensorkeep.blocks.write import (
    BlockRange,
    add_block,
    total_bytes,
    write_compressed_file,
    write_data_file,
    write_model_file,
)
from tensorkeep.catalog.commit import PendingSave, discard
from tensorkeep.errors import CheckpointError
from tensorkeep.format.index import BLOCK_SIZE, Block
from tensorkeep.format.names import DATA
from tensorkeep.storage.failures import write_error
from tensorkeep.storage.interface import Storage
from tensorkeep.team.team import Team

_SMALL_PART = BLOCK_SIZE
_MAX_GROUPS = 32
_FILES_PER_SAVE = 16
_SMALLEST_SPLIT = 128 * BLOCK_SIZE
_WORTH_A_FILE = 1 << 15
FILES_AT_ONCE = IO_THREADS // 2
_FILES_PER_BATCH = 100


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


class Batch(enum.IntEnum):
    """The sets of files that a rank may write in one save. Each has numbers of its own."""

    USUAL = 0
    OFF_DEVICE = 1
    DELTAS = 2
    CHAIN_STARTS = 3


def data_file_name(pending: PendingSave, team: Team, batch: Batch, number: int) -> str:
    first = (batch * team.size + team.rank) * _FILES_PER_BATCH
    return f"{pending.stem}-{first + number:03d}.safetensors"


@contextlib.contextmanager
def writing_files(storage: Storage, pending: PendingSave, rank: int, *, count: int, nbytes: int = 0) -> Iterator[None]:
    """Surrounds the writing of `count` files, which take `nbytes` if that is known. It makes their names durable."""
    with saving_to(storage, nbytes, pending):
        if rank > 0 and storage.traits.has_folders and storage.stat(DATA) is None:
            storage.prepare([DATA])  # Rank 0 finds out later whether this is the same folder as its own.
        yield
        if rank > 0 and count:  # Rank 0 syncs the folder once it has added the index.
            storage.sync(DATA)


def write_files(
    storage: Storage,
    pending: PendingSave,
    team: Team,
    model_files: list[list[BlockRange]],
    other_files: list[list[BlockRange]],
    *,
    compress: bool,
    after_awaited: Callable[[], None] | None = None,
    batch: Batch = Batch.USUAL,
) -> list[list[Block]]:
    """Each rank writes and syncs its new data files. Returns the blocks of each, beginning with the model's.

    The files that the training waits for are written first, and `after_awaited` is called between them and the rest.
    """
    files = model_files + other_files
    write_other = write_compressed_file if compress else write_data_file
    payloads = [[blocks.source.payload for blocks in file] for file in files]
    threads = threads_for(itertools.chain(*payloads), FILES_AT_ONCE)
    written: dict[int, list[Block]] = {}

    def write(number: int) -> None:
        write_file = write_model_file if number < len(model_files) else write_other
        written[number] = write_file(storage, DATA, data_file_name(pending, team, batch, number), files[number])

    with writing_files(storage, pending, team.rank, count=len(files), nbytes=sum(map(total_bytes, files))):
        if after_awaited:
            awaited = [at for at, in_file in enumerate(payloads) if any(payload.is_awaited for payload in in_file)]
            in_parallel(write, awaited, threads)
            after_awaited()
        in_parallel(write, [number for number in range(len(files)) if number not in written], threads)
    return [written[number] for number in range(len(files))]


@contextlib.contextmanager
def saving_to(storage: Storage, needed: int = 0, uncommitted: PendingSave | None = None) -> Iterator[None]:
    """Turn an `OSError` into a `CheckpointError` that explains it, for a save that writes `needed` bytes."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        if uncommitted:  # Its files go first, so that the error gives the free space without them.
            discard(storage, uncommitted)
        raise write_error(error, storage, storage.location, needed) from error
