"""Take a team of ranks through the phases of a save. One process is a team of one."""

import itertools
from collections.abc import Callable, Collection, Iterable, Set
from functools import partial

from tensorkeep.blocks.hashing import FiniteBlock, Hasher, hash_draft
from tensorkeep.blocks.payload import Draft
from tensorkeep.catalog.commit import Committer, PendingSave, continuing, discard
from tensorkeep.errors import CheckpointError
from tensorkeep.format.index import Block, DataFile
from tensorkeep.format.record import Record
from tensorkeep.storage.interface import Storage
from tensorkeep.writing import phases
from tensorkeep.writing.assign import assign
from tensorkeep.writing.borrow import (
    Base,
    StoredBlocks,
    bytes_by_file,
    choose_files,
    find_damage,
    matching_blocks,
    stored_blocks,
)
from tensorkeep.writing.holdings import describe_holdings, in_agreed_order
from tensorkeep.writing.model_files import blocks_by_array, find_unchanged, plan_model_files
from tensorkeep.writing.off_device import EarlyFiles, keep_wanted, write_off_device
from tensorkeep.writing.patrol import Patrol
from tensorkeep.writing.phases import Start, saving_to
from tensorkeep.writing.placement import plan_files
from tensorkeep.writing.team import Solo, Team, agree, from_leader

_ALONE = Solo()


class Writer:
    """Remembers, from one save to the next, the blocks that need not be written or looked at again."""

    def __init__(self, storage: Storage, *, compress: bool = False) -> None:
        self.storage, self.compress = storage, compress
        self.committer = Committer(storage)
        self.last_written = StoredBlocks(storage)
        self._verified: Set[Block] = frozenset()
        self._finite_blocks: Set[FiniteBlock] = frozenset()

    def write(
        self,
        draft: Draft,
        summary: Record,
        parent: Record | None,
        team: Team = _ALONE,
        *,
        full: bool = False,
        base: Base | None = None,
        patrol: Patrol | None = None,
        after_awaited: Callable[[], None] | None = None,
    ) -> Record:
        """Write a dict of parts, and commit `summary`, completed, as the successor of `parent`. Collective.

        Blocks are borrowed from `base`, or else from the record before. With `full`, none is. A `patrol` has some of
        them read again first, and is told of any damage. No payload that `is_awaited` is read after `after_awaited`.
        """
        draft = in_agreed_order(draft, {})
        is_on_device = any(payload.place != "host" for payload in draft.payloads.values())
        start = agree(team, (summary.step, is_on_device), partial(phases.begin, self.committer, draft.tree))
        pending = start.pending
        try:
            with team.failing_together(), saving_to(self.storage, uncommitted=pending):
                record, blocks = self._write_data(start, draft, summary, team, full, base, patrol, after_awaited)
        except BaseException as error:
            discard(self.storage, pending)
            if isinstance(error, CheckpointError):
                self.committer.raise_if_overtaken(pending)
            raise
        # The commit is an exchange of its own, so that no rank can be discarding its files while rank 0 commits them.
        record = continuing(record, parent, pending.sequence)
        record = from_leader(team, partial(phases.commit, self.committer, pending, record))
        self.remember(record, blocks)
        return record

    def remember(self, record: Record, blocks: Collection[Block]) -> None:
        by_hash = {block.hash: block for block in blocks}
        self.last_written = StoredBlocks(self.storage, record.id, by_hash, everywhere=frozenset(blocks))
        self._verified = frozenset()

    def start_from_restore(self, verified: Iterable[Block]) -> None:
        """From now on, trust only the blocks that a restore has just read."""
        self.last_written, self._verified = StoredBlocks(self.storage), frozenset(verified)

    def _write_data(
        self,
        start: Start,
        draft: Draft,
        summary: Record,
        team: Team,
        full: bool,
        base: Base | None,
        patrol: Patrol | None,
        after_awaited: Callable[[], None] | None,
    ) -> tuple[Record, list[Block]]:
        """Everything but the commit. Returns the record, and this rank's blocks."""
        storage, pending, rank = self.storage, start.pending, team.rank

        if rank > 0:
            draft = in_agreed_order(draft, start.leader_parts)
        previous = self._previous_blocks(pending, rank)
        reusable = previous
        if full:
            reusable = StoredBlocks(storage)
        elif base:
            reusable = stored_blocks(base.storage, base.record, rank)

        hasher, early = Hasher(self._finite_blocks), EarlyFiles(draft)
        # An upload must know its header first, and a second reading costs less than a copy on the local disk.
        if start.is_on_device and not storage.remote:
            early = write_off_device(storage, pending, team, draft, hasher, reusable.by_hash, compress=self.compress)
        hashed = hash_draft(early.draft, hasher)
        self._finite_blocks = hashed.finite_blocks

        at_hand = reusable.by_hash.keys() | early.hashes
        holdings = describe_holdings(hashed, at_hand, start.leader_parts if rank > 0 else None)
        assignment = team.exchange(holdings, partial(assign, draft.tree))
        owned = [hashed.arrays[position] for position in sorted(assignment.owned)]

        model_files = [] if self.compress else plan_model_files(owned)
        unchanged = find_unchanged(model_files, reusable.everywhere)
        in_model_files = {h for file in model_files for blocks in file for h in blocks.hashes}
        matching = [block for block in matching_blocks(reusable, owned) if block.hash not in in_model_files]
        matching += [block for blocks in unchanged.values() for block in blocks]
        borrowed_files = agree(team, bytes_by_file(matching), partial(choose_files, storage, pending, base))
        wanted = [block for block in matching if block.file in borrowed_files]
        damaged = self._check_borrowed(reusable, wanted, pending, None if base else patrol)
        borrowed = {block: block.moved_to(borrowed_files[block.file]) for block in wanted if block.file not in damaged}

        kept = {at: [borrowed[block] for block in blocks] for at, blocks in unchanged.items() if blocks[0] in borrowed}
        new_model_files = [file for at, file in enumerate(model_files) if at not in kept]
        blocks = [*borrowed.values(), *keep_wanted(storage, early, owned)]
        files = plan_files(owned, in_model_files.union(block.hash for block in blocks), previous.by_hash)
        written = phases.write_files(
            storage, pending, rank, new_model_files, files, compress=self.compress, after_awaited=after_awaited
        )
        filled = [
            *((model_files[at], blocks) for at, blocks in kept.items()),
            *zip(new_model_files, written, strict=False),
        ]
        placed = {item: blocks for file, all_blocks in filled for item, blocks in blocks_by_array(file, all_blocks)}
        blocks += itertools.chain(*written)

        contribution = phases.contribute(hashed, assignment, {block.hash: block for block in blocks}, placed)
        finish = partial(phases.finish, storage, pending, summary, assignment.root, phases.part_sizes(hashed))
        return agree(team, contribution, finish), blocks

    def _check_borrowed(
        self, stored: StoredBlocks, wanted: list[Block], pending: PendingSave, patrol: Patrol | None
    ) -> Set[DataFile]:
        """Returns the damaged files. What is wanted of them is written again."""
        reread = patrol.next_share(wanted, pending.number) if patrol else []
        damage = find_damage(stored, wanted, reread)
        if patrol:
            patrol.note(damage.values())
        return damage.keys()

    def _previous_blocks(self, pending: PendingSave, rank: int) -> StoredBlocks:
        """Those of the record before, which is the only one that a save may borrow from."""
        if pending.previous and pending.previous.id == self.last_written.record_id:
            return self.last_written
        return stored_blocks(self.storage, pending.previous, rank, self._verified)
