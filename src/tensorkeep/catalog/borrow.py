"""The blocks that a save need not write again."""

import contextlib
import logging
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from tensorkeep.blocks.fetch import Fetcher
from tensorkeep.blocks.index import Block, DataFile
from tensorkeep.catalog.commit import Ticket
from tensorkeep.catalog.names import DATA
from tensorkeep.catalog.record import Record
from tensorkeep.catalog.stored import open_record, run_fetcher
from tensorkeep.errors import DamagedError
from tensorkeep.storage.interface import Storage, size_if_present

logger = logging.getLogger("tensorkeep")


class Lender:
    """The blocks of one record, as one rank knows them."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.blocks: dict[bytes, Block] = {}
        self._record_id: str | None = None
        self._unverified: Fetcher | None = None
        self._read: set[Block] = set()

    def wrote(self, record: Record, blocks: dict[bytes, Block]) -> None:
        self.blocks, self._record_id, self._unverified, self._read = blocks, record.id, None, set()

    def restored(self, verified: Iterable[Block]) -> None:
        """Start afresh from a resume: only what it has just read needs no second check."""
        self.blocks, self._record_id, self._read = {}, None, set(verified)

    def follow(self, record: Record | None, rank: int) -> None:
        """Lend from this record only."""
        if record and record.id == self._record_id:
            return
        self.blocks, self._record_id = {}, None
        if record is None or record.index is None:
            return
        fetcher = run_fetcher(self.storage)
        try:
            index = open_record(record, fetcher, rank).index
            self.blocks = {block.hash: block for array in index.paths for block in index.own_blocks(array)}
        except DamagedError:
            return
        fetcher.verified = self._read
        self._record_id, self._unverified = record.id, fetcher

    def offer(self, hashes: Iterable[bytes]) -> dict[bytes, Block]:
        return {block_hash: self.blocks[block_hash] for block_hash in hashes if block_hash in self.blocks}

    def confirm(self, offered: Mapping[bytes, Block], files: Mapping[DataFile, DataFile]) -> dict[bytes, Block]:
        """The offered blocks in these files that are still there, and that this process wrote or has verified."""
        used = {block.file for block in offered.values()}.intersection(files)
        sound = {file for file in used if size_if_present(self.storage, f"{DATA}/{file.name}") == file.size}
        if fetcher := self._unverified:
            unseen = [block for block in offered.values() if block.file in sound and block not in fetcher.verified]
            sound -= {block.file for block in fetcher.fetch((block, None) for block in unseen)}
        return {block_hash: block for block_hash, block in offered.items() if block.file in sound}


class Base(Lender):
    """A checkpoint of another run. Its files are hard-linked into ours, so neither run depends on the other."""

    def __init__(self, storage: Storage, record: Record) -> None:
        super().__init__(storage)
        self.record = record

    def link(self, files: Sequence[DataFile], target: Storage, ticket: Ticket) -> dict[DataFile, DataFile]:
        linked = {}
        for number, file in enumerate(files):
            name = f"{ticket.stem}-b{number:03d}.safetensors"
            with contextlib.suppress(OSError):
                if target.link(f"{DATA}/{name}", self.storage, f"{DATA}/{file.name}"):
                    linked[file] = msgspec.structs.replace(file, name=name)
        if len(linked) < len(files) or not files:
            cause = "its files cannot be hard-linked from there" if files else "none of its files is mostly ours"
            logger.warning("%s does not share the base %s: %s.", target.location, self.storage.location, cause)
        return linked

    def confirm(self, offered: Mapping[bytes, Block], files: Mapping[DataFile, DataFile]) -> dict[bytes, Block]:
        sound = super().confirm(offered, files)
        return {
            block_hash: msgspec.structs.replace(block, file=files[block.file]) for block_hash, block in sound.items()
        }
