"""Replace damaged or missing data files and indexes, each in one step and under its own name."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from tensorkeep.blocks.contents import Progress
from tensorkeep.blocks.damage import Damage, only_damage
from tensorkeep.blocks.fetch import Fetcher
from tensorkeep.blocks.parallel import IO_THREADS, in_parallel
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.stored import run_fetcher, source_name
from tensorkeep.copies.links import relink_folders
from tensorkeep.copies.repair.donors import (
    Donor,
    copies_of,
    find_donors,
    find_index,
    read_if_possible,
    sound_bytes,
    stored_form,
    used_blocks,
)
from tensorkeep.copies.repair.headers import find_header
from tensorkeep.errors import CheckpointError
from tensorkeep.format.index import BLOCK_SIZE, Block, DataFile, with_bases
from tensorkeep.format.names import DATA, FOLDERS
from tensorkeep.format.record import Record
from tensorkeep.messages import bullet_lines, command_line
from tensorkeep.storage.interface import Chunk, Chunks, Storage

_BLOCKS_AT_ONCE = 4 * IO_THREADS


@dataclass(frozen=True)
class Mended:
    path: str
    other_links: int = 0
    """The number of hard links that still lead to the damaged bytes."""
    linked_as: tuple[str, ...] = ()
    """Those of them that are in the runs which the repair was given."""
    relinked: tuple[str, ...] = ()
    """Its links in the model folders beside the run, which now lead to the mended bytes."""

    def describe_links(self) -> str:
        where = ", ".join(self.linked_as) or "in a base, or in a copy that `tensorkeep cp` made"
        count = "1 other hard link" if self.other_links == 1 else f"{self.other_links} other hard links"
        return f"{self.path} had {count}, where the damage stays: {where}. Repair that run from this one."


def mend_files(
    run: Catalog,
    copies: Sequence[Catalog],
    *,
    only: Collection[str] | None = None,
    fetcher: Fetcher | None = None,
    progress: Progress | None = None,
) -> list[Mended]:
    """Check the files that the checkpoints need, or `only` those named, and mend them from `run` and the `copies`.

    A caller that passes a `fetcher` learns from it which blocks were found sound.
    """
    storage, catalogs = run.storage, [run, *copies]
    fetcher = fetcher or run_fetcher(storage, unreadable_is_damage=True)
    mended = []
    needed: dict[DataFile, set[Block]] = defaultdict(set)
    for record, parts in _in_use(run.refresh()):
        blocks = used_blocks(storage, record, parts)
        if blocks is None and record.index and (only is None or record.index.name in only):
            mended += _mend_index(storage, record, catalogs)
            blocks = used_blocks(storage, record, parts)
        for block in blocks or ():
            if only is None or block.file.name in only:
                needed[block.file].add(block)
    for file in needed:
        storage.evict(f"{DATA}/{file.name}")
    damaged = only_damage(fetcher.check([block for blocks in needed.values() for block in blocks], progress))
    donors = find_donors(catalogs, {block.hash for block in with_bases(damaged)}) if damaged else {}
    for file in sorted({block.file for block in damaged} & needed.keys(), key=lambda file: file.name):
        rewrite = _Rewrite(storage, file, needed[file], donors, is_misshapen=fetcher.file_damage(file) is not None)
        header = find_header(run, catalogs, file) if rewrite.may_help(damaged) else None
        if header is not None:
            mended += rewrite.replace(header, copies_of(copies, file))
    return mended


def _in_use(run: Catalog) -> list[tuple[Record, list[str] | None]]:
    """The records and their parts. A save may be borrowing from any part of the highest, even if that is removed."""
    in_use: list[tuple[Record, list[str] | None]]
    in_use = [(entry.record, entry.parts) for entry in run.entries() if entry.number != run.highest]
    if run.head and run.head.index:
        in_use.append((run.head, None))
    return in_use


def _mend_index(storage: Storage, record: Record, catalogs: Sequence[Catalog]) -> list[Mended]:
    assert record.index
    data = find_index(catalogs, record.index)
    return [] if data is None else [_replace(storage, record.index.name, lambda: [data], [])]


def _replace(storage: Storage, file_name: str, chunks: Chunks, copies: list[tuple[Storage, str]]) -> Mended:
    name = f"{DATA}/{file_name}"
    before = storage.stat(name)
    storage.prepare(FOLDERS)
    storage.discard_unfinished(name)
    storage.put(name, chunks, overwrite=True)
    path = f"{storage.location}/{name}"
    if before is None or before.links == 1:
        return Mended(path)
    relinked = relink_folders(storage, name, before.inode)
    linked_as = []
    for other_storage, other_name in copies:
        other = other_storage.stat(f"{DATA}/{other_name}")
        if other and other.inode == before.inode:
            linked_as.append(f"{other_storage.location}/{DATA}/{other_name}")
    return Mended(path, before.links - 1 - len(relinked), tuple(linked_as), tuple(relinked))


class _NothingGained(Exception):
    """Ends a rewrite before it takes the old file's place."""


class _Rewrite:
    """Makes one file anew. Where it finds no sound bytes it keeps the old ones, so it never makes anything worse."""

    def __init__(
        self,
        storage: Storage,
        file: DataFile,
        blocks: set[Block],
        donors: dict[bytes, list[Donor]],
        *,
        is_misshapen: bool,
    ) -> None:
        """`is_misshapen` says that the file is missing, or has the wrong size or header."""
        self._storage, self._file, self._donors, self._is_misshapen = storage, file, donors, is_misshapen
        self._blocks = sorted(blocks, key=lambda block: block.offset)
        self._has_gained = False

    def may_help(self, damaged: Collection[Block]) -> bool:
        return self._is_misshapen or any(self._other_places(block) for block in self._blocks if block in damaged)

    def replace(self, header: bytes, copies: list[tuple[Storage, str]]) -> list[Mended]:
        try:
            return [_replace(self._storage, self._file.name, lambda: self._chunks(header), copies)]
        except _NothingGained:
            return []

    def _chunks(self, header: bytes) -> Iterator[Chunk]:
        yield header
        offset = 0
        threads = max((storage.traits.parallel_requests for storage in self._storages()), default=1)
        for first in range(0, len(self._blocks), _BLOCKS_AT_ONCE):
            batch = self._blocks[first : first + _BLOCKS_AT_ONCE]
            for block, stored in zip(batch, in_parallel(self._sound_bytes, batch, threads), strict=True):
                if stored is not None:
                    yield from self._old_bytes(offset, block.offset)
                    yield stored
                    offset = block.offset + block.length
        if not self._has_gained:
            raise _NothingGained
        yield from self._old_bytes(offset, self._file.size - self._file.header)

    def _sound_bytes(self, block: Block) -> Chunk | None:
        base = self._decoded(block.base) if block.base else None
        stored = stored_form(block, (self._storage, block), base)
        if stored is not None:
            self._has_gained |= self._is_misshapen  # No reader would have accepted it from the old file.
            return stored
        for donor in self._other_places(block):
            stored = stored_form(block, donor, base)
            if stored is not None:
                self._has_gained = True
                return stored
        return None

    def _decoded(self, block: Block) -> memoryview | None:
        found = map(sound_bytes, [(self._storage, block), *self._other_places(block)])
        return next((data for data in found if data is not None), None)

    def _old_bytes(self, start: int, stop: int) -> Iterator[Chunk]:
        for offset in range(start, stop, BLOCK_SIZE):
            length = min(BLOCK_SIZE, stop - offset)
            old = read_if_possible(self._storage, self._file.name, self._file.header + offset, length)
            yield bytes(old) if old else bytes(length)  # Zeros stand for what cannot be read.

    def _other_places(self, block: Block) -> list[Donor]:
        return [donor for donor in self._donors.get(block.hash, ()) if donor != (self._storage, block)]

    def _storages(self) -> set[Storage]:
        return {self._storage} | {storage for places in self._donors.values() for storage, _ in places}


logger = logging.getLogger("tensorkeep")


def heal(storage: Storage, saved: Record, damage: list[Damage], copies: Sequence[Catalog] = ()) -> None:
    """A save has written anew what it found damaged. From those bytes, mend the older checkpoints too."""
    names = {found.file.removeprefix(f"{DATA}/") for found in damage}
    try:
        mended = mend_files(Catalog(storage), copies, only=names)
    except (CheckpointError, OSError) as error:
        outcome = f"The older checkpoints could not be mended: {error}"
    else:
        outcome = f"Files of older checkpoints that were mended from it: {len(mended)} of {len(names)}."
        outcome += "".join(f" {file.describe_links()}" for file in mended if file.other_links)
    logger.warning(
        "%s has damage on its disk:%s\n%s has that data anew. %s `%s` checks everything.",
        storage.location,
        bullet_lines(found.description for found in damage),
        source_name(storage, saved.number),
        outcome,
        command_line("verify", storage.identity),
    )
