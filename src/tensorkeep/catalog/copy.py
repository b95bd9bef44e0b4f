"""Copy a checkpoint file by file, as a save of the target's. The index names files by id, so it is copied as it is."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator

import msgspec

from tensorkeep.blocks.contents import Progress
from tensorkeep.blocks.index import Block, DataFile
from tensorkeep.blocks.parallel import IO_THREADS, in_parallel
from tensorkeep.blocks.reader import BlockContents, damage_error
from tensorkeep.catalog.commit import Committer, Ticket, continuing, discard
from tensorkeep.catalog.likeness import copied_parts, copy_further_pins, summary_of_copy
from tensorkeep.catalog.names import DATA
from tensorkeep.catalog.notes import Entry
from tensorkeep.catalog.record import Record
from tensorkeep.catalog.stored import open_record, run_fetcher
from tensorkeep.storage.interface import Chunk, Storage, read_range, size_if_present

_RANGE = 8 << 20


class Copier:
    def __init__(self, committer: Committer, *, link: bool = True) -> None:
        """`link`: hard links will do. They will not for a mirror, which must outlive damage to the run's files."""
        self.committer, self.target, self._link = committer, committer.storage, link
        self._sound: set[Block] = set()
        """The blocks of the last copy, which this process has verified."""

    def copy(
        self,
        source: Storage,
        entry: Entry,
        *,
        in_order: bool,
        parts: Collection[str] | None = None,
        progress: Progress = lambda _: None,
    ) -> Record:
        """`in_order` is as in `summary_of_copy`."""
        contents = open_record(entry.record, run_fetcher(source))
        ticket = self.committer.begin()
        summary, parent = summary_of_copy(source, entry, self.committer.catalog, in_order=in_order)
        try:
            record = self._transfer(source, summary, contents, copied_parts(entry, parts), ticket, progress)
            self.target.sync(DATA)
        except BaseException:
            discard(self.target, ticket)
            raise
        record = self.committer.commit(ticket, continuing(record, parent, ticket.sequence))
        copy_further_pins(entry, record, self.committer.catalog)
        return record

    def _transfer(
        self,
        source: Storage,
        original: Record,
        contents: BlockContents,
        parts: list[str],
        ticket: Ticket,
        progress: Progress,
    ) -> Record:
        assert original.index
        blocks: dict[DataFile, set[Block]] = defaultdict(set)
        for _, used in contents.used_blocks(parts):
            for block in used:
                blocks[block.file].add(block)
        # A file that no kept part needs keeps its position under a name that is never written.
        homes = {
            file: msgspec.structs.replace(file, name=f"{ticket.stem}-{n:03d}.safetensors")
            for n, file in enumerate(original.files)
        }
        borrowed = self._borrow(blocks, ticket.previous)
        homes |= borrowed
        record = msgspec.structs.replace(
            original,
            index=msgspec.structs.replace(original.index, name=f"{ticket.stem}.index"),
            files=list(homes.values()),
            parts={part: original.parts[part] for part in parts},
        )
        assert record.index
        progress(sum(file.size for file in borrowed))
        moves = [(file.name, homes[file].name, file.size) for file in blocks if file not in borrowed]
        moves.append((original.index.name, record.index.name, original.index.size))
        lent = {_moved(block, borrowed[file]) for file in borrowed for block in blocks[file]}
        # The bytes are checked on the side where reading them again is cheap.
        check_after = source.remote and not self.target.remote
        if not check_after:
            contents.fetcher.verified = {block for file in borrowed for block in blocks[file]}
            _require_whole(contents, parts)
        try:
            in_parallel(functools.partial(self._move, source, progress), moves, IO_THREADS // 2)
        except (FileNotFoundError, EOFError):
            _require_whole(open_record(original, run_fetcher(source)), parts)
            raise
        if check_after:
            copied = open_record(record, run_fetcher(self.target), place=contents.place)
            copied.fetcher.verified = set(lent)
            _require_whole(copied, parts)
        self._sound = {_moved(block, homes[file]) for file in blocks for block in blocks[file]}
        return record

    def _borrow(self, blocks: dict[DataFile, set[Block]], previous: Record | None) -> dict[DataFile, DataFile]:
        """The target's names for the files that the record before has too, if they are sound."""
        theirs = {(file.hash, file.size): file for file in (previous.files if previous else ())}
        homes = {file: theirs[file.hash, file.size] for file in blocks if (file.hash, file.size) in theirs}
        homes = {
            file: home
            for file, home in homes.items()
            if size_if_present(self.target, f"{DATA}/{home.name}") == home.size
        }
        unseen = {_moved(block, home) for file, home in homes.items() for block in blocks[file]} - self._sound
        damaged = {block.file for block in run_fetcher(self.target).fetch((block, None) for block in unseen)}
        return {file: home for file, home in homes.items() if home not in damaged}

    def _move(self, source: Storage, progress: Progress, move: tuple[str, str, int]) -> None:
        old, new, size = f"{DATA}/{move[0]}", f"{DATA}/{move[1]}", move[2]

        def chunks() -> Iterator[Chunk]:
            starts, at_once = range(0, size, _RANGE), 4 if source.remote else 1
            for first in range(0, len(starts), at_once):
                for chunk in in_parallel(
                    lambda at: read_range(source, old, at, min(_RANGE, size - at)),
                    starts[first : first + at_once],
                    at_once,
                ):
                    yield memoryview(chunk)
                    progress(len(chunk))

        if self._link and self.target.link(new, source, old):
            progress(size)
        else:
            self.target.write(new, chunks)


def _moved(block: Block, file: DataFile) -> Block:
    return msgspec.structs.replace(block, file=file)


def _require_whole(contents: BlockContents, parts: Collection[str]) -> None:
    if damage := contents.find_damage(parts):
        raise damage_error(contents.place, damage)
