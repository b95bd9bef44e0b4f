"""One save, from hashing to commit, by one rank or many."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec

from tensorkeep.blocks.datafile import Stretch, write_compressed_file, write_data_file
from tensorkeep.blocks.finite import FiniteCheck
from tensorkeep.blocks.index import Block, DataFile, Root, Table, pack_rows, pack_starts, table_order
from tensorkeep.blocks.parallel import IO_THREADS, in_parallel
from tensorkeep.blocks.payload import Draft, Payload, block_count, hash_payloads
from tensorkeep.blocks.seal import COMPRESSION
from tensorkeep.blocks.tree import Array, Path, arrays, fields
from tensorkeep.catalog import owners
from tensorkeep.catalog.assemble import Contribution, describe_parts, merge_files, write_index
from tensorkeep.catalog.borrow import Base, Lender
from tensorkeep.catalog.commit import Committer, Ticket, continuing, discard
from tensorkeep.catalog.names import DATA
from tensorkeep.catalog.placement import plan_files, wanted_bytes, worth_borrowing
from tensorkeep.catalog.record import Record
from tensorkeep.catalog.team import Solo, Team, agree, from_leader
from tensorkeep.errors import CheckpointError
from tensorkeep.storage.failures import write_error
from tensorkeep.storage.interface import Storage, size_if_present

_FILES_PER_RANK = 100

Result = TypeVar("Result")
_Row = tuple[Array, Path, Payload]


class Writer:
    def __init__(self, storage: Storage, *, compress: bool = False) -> None:
        self.storage, self.compress = storage, compress
        self.base: Base | None = None
        """Lends to the next save only."""
        self.committer = Committer(storage)
        self.lender = Lender(storage)
        self.finite_check = FiniteCheck()

    def save(
        self, draft: Draft, summary: Record, parent: Record | None, team: Team | None = None, *, full: bool = False
    ) -> Record:
        """Write a dict of parts, and commit `summary`, completed, as the successor of `parent`. Collective."""
        return _Save(self, draft, team or Solo(), full).run(summary, parent)


class _Save:
    """Each step is an exchange: the ranks work, then rank 0 decides."""

    def __init__(self, writer: Writer, draft: Draft, team: Team, full: bool) -> None:
        self.writer, self.storage, self.lender = writer, writer.storage, writer.lender
        self.tree, self.team, self.full = draft.tree, team, full
        paths = arrays(draft.tree)
        self.rows: list[_Row] = [(array, paths[array], draft.payloads[array]) for array in table_order(paths)]
        self.root = Root(draft.tree, [])
        self.own_trees = b""
        self.offered: dict[bytes, Block] = {}
        self.blocks: dict[bytes, Block] = {}
        self.needed = 0

    def run(self, summary: Record, parent: Record | None) -> Record:
        team, committer = self.team, self.writer.committer
        ticket, leader_hashes = agree(team, lambda: summary.step, lambda steps: self._guard(lambda: self._begin(steps)))
        try:
            share = team.exchange(lambda: self._guard(lambda: self._hash(ticket, leader_hashes)), self._assign)
            lent = agree(team, lambda: self._want(share), lambda wants: self._choose_borrowed(ticket, wants))
            record = agree(
                team,
                lambda: self._guard(lambda: self._write(ticket, share, lent), ticket),
                lambda done: self._guard(lambda: self._assemble(ticket, summary, done), ticket),
            )
        except BaseException:
            discard(self.storage, ticket)
            raise
        record = continuing(record, parent, ticket.sequence)
        # An exchange of its own, so that no rank can still be discarding its files while rank 0 commits them.
        record = from_leader(team, lambda: self._guard(lambda: committer.commit(ticket, record)))
        self.lender.wrote(record, self.blocks)
        self.writer.base = None
        return record

    def _begin(self, steps: list[int]) -> tuple[Ticket, dict[str, bytes]]:
        if len(set(steps)) > 1:
            raise CheckpointError(
                f"The ranks are saving different steps, {sorted(set(steps))}. Every rank must make every save."
            )
        return self.writer.committer.begin(), owners.part_hashes(self.tree) if self.team.size > 1 else {}

    def _hash(self, ticket: Ticket, leader_hashes: dict[str, bytes]) -> owners.Listing | None:
        payloads = [payload for _, _, payload in self.rows]
        self.writer.finite_check = FiniteCheck(self.writer.finite_check)
        hash_payloads(payloads, self.writer.finite_check)
        self.lender.follow(ticket.previous, self.team.rank)
        if base := self.writer.base:
            base.follow(base.record, self.team.rank)
        if self.team.size == 1 and not any(payload.box for payload in payloads):
            return None
        self.own_trees = owners.own_trees(self.tree, leader_hashes) if self.team.rank else b""
        parts = [path[0] for _, path, _ in self.rows]
        return owners.list_arrays(payloads, parts, () if self.full else self.lender.blocks, self.own_trees)

    def _assign(self, listings: list[owners.Listing | None]) -> Sequence[owners.Share]:
        if complete := [listing for listing in listings if listing]:
            self.root = owners.shared_root(self.tree, complete)
            return owners.assign(complete)
        starts, row = [], 0
        for array, _, _ in self.rows:
            starts.append((0, row))
            row += block_count(array.nbytes)
        return [owners.Share(list(range(len(starts))), starts, [])]

    def _want(self, share: owners.Share) -> Counter[DataFile]:
        if not self.full:
            hashes = [block_hash for at in share.owned for block_hash in self.rows[at][2].hashes or ()]
            self.offered = (self.writer.base or self.lender).offer(hashes)
        return wanted_bytes(self.offered.values())

    def _choose_borrowed(self, ticket: Ticket, wants: list[Counter[DataFile]]) -> dict[DataFile, DataFile]:
        """Each file to borrow from, and what it is called here."""
        total: Counter[DataFile] = Counter()
        for want in wants:
            total.update(want)
        files = worth_borrowing(total, self.team.size)
        return (
            self.writer.base.link(files, self.storage, ticket) if self.writer.base else {file: file for file in files}
        )

    def _write(self, ticket: Ticket, share: owners.Share, lent: dict[DataFile, DataFile]) -> Contribution:
        self.blocks = (self.writer.base or self.lender).confirm(self.offered, lent)
        plan = plan_files((self.rows[at] for at in sorted(share.owned)), self.blocks, self.lender.blocks)
        self.needed = sum(stretch.nbytes for file in plan for stretch in file)

        def write(numbered: tuple[int, list[Stretch]]) -> list[Block]:
            name = f"{ticket.stem}-{self.team.rank * _FILES_PER_RANK + numbered[0]:03d}.safetensors"
            return (write_compressed_file if self.writer.compress else write_data_file)(
                self.storage, DATA, name, numbered[1]
            )

        if self.team.rank and not self.storage.remote and self.storage.stat(DATA) is None:
            self.storage.prepare([DATA])  # rank 0 then finds out whether it is the same folder

        for written in in_parallel(write, list(enumerate(plan)), IO_THREADS // 2):
            self.blocks.update((block.hash, block) for block in written)
        if self.team.rank and plan:
            self.storage.sync(DATA)
        return self._contribution(share)

    def _contribution(self, share: owners.Share) -> Contribution:
        ids: dict[DataFile, int] = {}
        needs: dict[str, set[int]] = defaultdict(set)
        table: list[Block] = []
        uses = [(at, self.rows[at][1][0]) for at in share.owned]
        for count, (at, part) in enumerate(uses + share.also_for):
            for block_hash in self.rows[at][2].hashes or ():
                block = self.blocks[block_hash]
                needs[part].add(ids.setdefault(block.file, len(ids)))
                if count < len(uses):
                    table.append(block)
        packed = Table(self.own_trees, pack_starts(share.starts), pack_rows(table, ids))
        return Contribution(
            packed, list(ids), dict(needs), self.writer.finite_check.finite, any(block.codec for block in table)
        )

    def _assemble(self, ticket: Ticket, summary: Record, contributions: list[Contribution]) -> Record:
        for rank, contribution in enumerate(contributions[1:], 1):
            new = [file for file in contribution.files if file.name.startswith(ticket.stem)]
            if new and size_if_present(self.storage, f"{DATA}/{new[0].name}") is None:
                raise CheckpointError(
                    f"Rank 0 cannot see the files that rank {rank} wrote to {self.storage.location}: the ranks do "
                    "not share a disk. Use a shared folder or an object store."
                )
        files, tables, needs = merge_files(contributions)
        index = write_index(self.storage, ticket.stem, self.root, tables)
        self.storage.sync(DATA)
        sizes = dict.fromkeys(fields(self.tree), 0)
        for part, _, nbytes in {(path[0], payload, array.nbytes) for array, path, payload in self.rows}:
            sizes[part] += nbytes
        return msgspec.structs.replace(
            summary,
            requires=[COMPRESSION] * any(contribution.compressed for contribution in contributions),
            ranks=self.team.size,
            finite=summary.finite and all(contribution.finite for contribution in contributions),
            index=index,
            files=files,
            parts=describe_parts(sizes, needs),
        )

    def _guard(self, step: Callable[[], Result], ticket: Ticket | None = None) -> Result:
        """Say what an operating system's error means. With a ticket, the save has not yet tried to commit."""
        try:
            return step()
        except CheckpointError:
            raise
        except OSError as error:
            if ticket:
                discard(self.storage, ticket)
                self.writer.committer.explain(ticket)
            raise write_error(error, self.storage, self.storage.location, self.needed) from error
