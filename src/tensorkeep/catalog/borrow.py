"""The blocks that a save need not write again."""

from collections.abc import Collection, Iterable, Mapping

from tensorkeep.blocks.fetch import Fetcher
from tensorkeep.blocks.index import Block, DataFile
from tensorkeep.catalog.names import DATA
from tensorkeep.catalog.record import Record
from tensorkeep.catalog.stored import open_record, run_fetcher
from tensorkeep.errors import DamagedError
from tensorkeep.storage.interface import Storage, size_if_present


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

    def confirm(self, offered: Mapping[bytes, Block], files: Collection[DataFile]) -> dict[bytes, Block]:
        """The offered blocks in these files that are still there, and that this process wrote or has verified."""
        used = {block.file for block in offered.values()}.intersection(files)
        sound = {file for file in used if size_if_present(self.storage, f"{DATA}/{file.name}") == file.size}
        if fetcher := self._unverified:
            unseen = [block for block in offered.values() if block.file in sound and block not in fetcher.verified]
            sound -= {block.file for block in fetcher.fetch((block, None) for block in unseen)}
        return {block_hash: block for block_hash, block in offered.items() if block.file in sound}
