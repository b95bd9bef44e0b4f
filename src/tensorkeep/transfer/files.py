"""Copy a checkpoint's files into another run. The index names files by position, so it is copied as it is."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import msgspec

from tensorkeep.blocks.contents import Progress
from tensorkeep.blocks.damage import Damage, Fault
from tensorkeep.blocks.parallel import IO_THREADS, in_parallel
from tensorkeep.catalog.commit import PendingSave
from tensorkeep.catalog.stored import open_record, run_fetcher
from tensorkeep.format.index import Block, DataFile, moved_blocks
from tensorkeep.format.names import DATA
from tensorkeep.format.record import Record
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.interface import Chunk, Storage, read_range, size_if_present
from tensorkeep.writing.patrol import Patrol

_RANGE = 8 << 20
_RANGES_IN_FLIGHT = 4


class _Move(NamedTuple):
    old: str
    new: str
    size: int


class FileCopier:
    """Remembers which blocks of its last copy it has verified, so that the next copy can borrow them unread."""

    def __init__(self, target: Storage, *, link: bool) -> None:
        self._target, self._link = target, link
        self._verified: set[Block] = set()
        self.patrol = Patrol()
        """It learns of the damage in the target that a copy came upon, and did not borrow."""

    def copy(
        self, source: InRun, summary: Record, parts: list[str], pending: PendingSave, progress: Progress
    ) -> Record:
        """Give the target the files of these parts, verified and synced. Returns `summary` with their new names."""
        original, contents = source.entry.record, source.afresh().contents
        assert original.index
        blocks: dict[DataFile, set[Block]] = defaultdict(set)
        for _, used in contents.used_blocks(parts):
            for block in used:
                blocks[block.file].add(block)
        borrowed = self._borrowable(blocks, pending)
        # A file that none of the parts needs keeps its position, under a name that is never written.
        homes = {file: file.renamed(f"{pending.stem}-{n:03d}.safetensors") for n, file in enumerate(original.files)}
        homes |= borrowed
        at_home = moved_blocks(itertools.chain(*blocks.values()), homes)
        index = msgspec.structs.replace(original.index, name=f"{pending.stem}.index")
        kept_parts = {part: original.parts[part] for part in parts}
        record = msgspec.structs.replace(summary, index=index, files=list(homes.values()), parts=kept_parts)
        moves = [_Move(file.name, homes[file].name, file.size) for file in blocks if file not in borrowed]
        moves.append(_Move(original.index.name, index.name, index.size))
        progress(sum(file.size for file in borrowed))

        # The bytes are verified on the side where reading them again is cheap.
        verify_the_copy = source.storage.remote and not self._target.remote
        if not verify_the_copy:
            contents.fetcher.verified.update(*(blocks[file] for file in borrowed))
            contents.verify(parts)
        try:
            in_parallel(partial(self._move, source.storage, progress), moves, IO_THREADS // 2)
        except (FileNotFoundError, EOFError):
            source.afresh().contents.verify(parts)
            raise
        if verify_the_copy:
            copied = open_record(record, run_fetcher(self._target), place=source.source)
            copied.fetcher.verified = {at_home[block] for file in borrowed for block in blocks[file]}
            copied.verify(parts)
        self._verified = set(at_home.values())
        self._target.sync(DATA)
        return record

    def _borrowable(self, blocks: dict[DataFile, set[Block]], pending: PendingSave) -> dict[DataFile, DataFile]:
        """For each file that the target's previous checkpoint has too, undamaged, its home: the target's own file."""
        if pending.previous is None:
            return {}
        there = {(file.hash, file.size): file for file in pending.previous.files}
        homes = {}
        for file in blocks:
            home = there.get((file.hash, file.size))
            if home and size_if_present(self._target, f"{DATA}/{home.name}") == home.size:
                homes[file] = home
            elif home and home.name in pending.previous.sizes(pending.previous.parts):
                path = f"{DATA}/{home.name}"
                self.patrol.note([Damage(Fault.MISSING, path, f"{path} is missing or has the wrong size")])
        at_home = moved_blocks(itertools.chain(*blocks.values()), homes)
        reread = [] if self._target.remote else self.patrol.next_share(at_home.values(), pending.number)
        for file in {block.file for block in reread}:
            self._target.evict(f"{DATA}/{file.name}")
        damage = run_fetcher(self._target).check(set(at_home.values()).difference(self._verified).union(reread))
        self.patrol.note(damage.values())
        damaged = {block.file for block in damage}
        # A delta whose base is not there cannot be checked.
        return {file: home for file, home in homes.items() if home not in damaged and blocks[file] <= at_home.keys()}

    def _move(self, source: Storage, progress: Progress, move: _Move) -> None:
        old, new = f"{DATA}/{move.old}", f"{DATA}/{move.new}"
        if self._link and self._target.link(new, source, old):
            progress(move.size)
        else:
            self._target.write(new, partial(_read_in_ranges, source, old, move.size, progress))


def _read_in_ranges(storage: Storage, name: str, size: int, progress: Progress) -> Iterator[Chunk]:
    def read(start: int) -> bytearray:
        return read_range(storage, name, start, min(_RANGE, size - start))

    starts = range(0, size, _RANGE)
    at_once = _RANGES_IN_FLIGHT if storage.remote else 1
    for first in range(0, len(starts), at_once):
        for chunk in in_parallel(read, starts[first : first + at_once], at_once):
            yield memoryview(chunk)
            progress(len(chunk))
