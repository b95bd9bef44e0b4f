"""Take a team of ranks through the phases of a save. One process is a team of one."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Container, Iterable, Set
from functools import partial
from typing import NamedTuple

import msgspec

from tensorkeep.blocks.hashing import FiniteBlock, HashedArray, Hasher, hash_draft
from tensorkeep.blocks.payload import Draft
from tensorkeep.catalog.commit import Committer, PendingSave, continuing, discard
from tensorkeep.errors import CheckpointError
from tensorkeep.format.index import Block, moved_blocks
from tensorkeep.format.record import Record
from tensorkeep.format.seal import DELTAS
from tensorkeep.storage.interface import Storage
from tensorkeep.team.assign import assign
from tensorkeep.team.holdings import describe_holdings, in_leaders_order, number_sharded_arrays
from tensorkeep.team.team import Solo, Team, agree, from_leader
from tensorkeep.writing import deltas, phases
from tensorkeep.writing.borrow import (
    Base,
    Patrol,
    StoredBlocks,
    bytes_by_file,
    choose_files,
    find_damage,
    matching_blocks,
    stored_blocks,
)
from tensorkeep.writing.data_files import plan_files, saving_to, write_files
from tensorkeep.writing.deltas import KeptBases
from tensorkeep.writing.model_files import plan_model_files
from tensorkeep.writing.off_device import EarlyFiles, keep_wanted, write_off_device
from tensorkeep.writing.phases import Start

_ALONE = Solo()


class _Save(NamedTuple):
    """What one call of `write` has settled before it looks at any bytes."""

    pending: PendingSave
    team: Team
    base: Base | None
    borrows_from: Record | None
    """The base, or else the checkpoint before. None if nothing is to be borrowed."""
    patrol: Patrol | None
    after_awaited: Callable[[], None] | None


class _Uncommitted(NamedTuple):
    """A save whose files are all written."""

    record: Record
    blocks: list[Block]
    """All that this rank has written or borrowed."""
    with_deltas: list[HashedArray]
    """This rank's arrays in the parts that take deltas."""


class Writer:
    """Remembers, from one save to the next, the blocks that need not be written or looked at again."""

    def __init__(self, storage: Storage, *, compress: bool = False, delta: Collection[str] = ()) -> None:
        self.storage, self.compress, self._delta_parts = storage, compress, delta
        self.committer = Committer(storage)
        self.kept_bases = KeptBases()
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
        room_for_bases: int = 0,
    ) -> Record:
        """Write a dict of parts, and commit `summary`, completed, as the successor of `parent`. Collective.

        Blocks are borrowed from `base`, or else from the record before. With `full`, none is. A `patrol` has some of
        them read again first, and is told of any damage.

        `after_awaited` is called once the payloads that training waits for are written; they are not read after that.
        Up to `room_for_bases` bytes of this save stay in memory, to make the next save's deltas from.
        """
        number_sharded_arrays(draft)
        if self._delta_parts:
            draft = deltas.mark_delta_parts(draft, self._delta_parts)
        is_on_device = any(payload.place != "host" for payload in draft.payloads.values())
        start = agree(team, (summary.step, is_on_device), partial(phases.begin, self.committer, draft.tree))
        pending = start.pending
        earlier = base.record if base else pending.previous
        save = _Save(pending, team, base, None if full else earlier, patrol, after_awaited)
        try:
            with team.failing_together(), saving_to(self.storage, uncommitted=pending):
                written = self._write_data(save, start, draft, summary)
        except BaseException as error:
            discard(self.storage, pending)
            if isinstance(error, CheckpointError):
                self.committer.raise_if_overtaken(pending)
            raise
        record = continuing(written.record, parent, pending.sequence)
        if self._delta_parts:
            record = msgspec.structs.replace(record, chain=deltas.chain_of(record, save.borrows_from, pending))
        # The commit is an exchange of its own, so that no rank can be discarding its files while rank 0 commits them.
        record = from_leader(team, partial(phases.commit, self.committer, pending, record))
        self.remember(record, written.blocks, written.with_deltas, room_for_bases)
        return record

    def start_from_restore(self, verified: Iterable[Block]) -> None:
        """From now on, trust only the blocks that a restore has just read."""
        self.last_written, self._verified = StoredBlocks(self.storage), frozenset(verified)

    def remember(self, record: Record, blocks: list[Block], with_deltas: list[HashedArray], room: int) -> None:
        """Keep this save's blocks, so that the next need not read the index or the bases of its deltas."""
        by_hash = {block.hash: block for block in blocks}
        by_path = {item.path: [by_hash[block_hash] for block_hash in item.hashes] for item in with_deltas}
        self.last_written = StoredBlocks(
            self.storage, record.id, by_hash, all_blocks=frozenset(blocks), by_path=by_path
        )
        self._verified = frozenset()
        if self._delta_parts:
            with contextlib.suppress(MemoryError):  # The save is committed, and the next can read its bases back.
                self.kept_bases.keep(with_deltas, room)

    def _write_data(self, save: _Save, start: Start, draft: Draft, summary: Record) -> _Uncommitted:
        """Everything but the commit: hash, assign the arrays to ranks, borrow or write their blocks, and finish."""
        storage, pending, team, rank = self.storage, save.pending, save.team, save.team.rank

        if rank > 0:
            draft = in_leaders_order(draft, start.leader_parts)
            number_sharded_arrays(draft)
        previous = self._previous_blocks(pending, rank)
        reusable = self._reusable(save, previous)

        hasher, early = Hasher(self._finite_blocks), EarlyFiles(draft)
        # An upload must know its header first, and a second reading costs less than a copy on the local disk.
        if start.is_on_device and storage.traits.can_rewrite_head:
            early = write_off_device(storage, pending, team, draft, hasher, reusable.by_hash, compress=self.compress)
        hashed = hash_draft(early.draft, hasher)
        self._finite_blocks = hashed.finite_blocks

        borrowable = reusable.by_hash.keys() | early.hashes
        for item in hashed.arrays:
            if item.path in self.last_written.by_path:  # An array stays with the rank that has the bases of its deltas.
                borrowable.update(item.hashes)
        holdings = describe_holdings(hashed, borrowable, start.leader_parts if rank > 0 else None)
        assignment = team.exchange(holdings, partial(assign, draft.tree))
        owned = [hashed.arrays[position] for position in sorted(assignment.owned)]

        early_blocks = keep_wanted(storage, early, owned)
        blocks, in_model_files = self._write_blocks(save, owned, reusable, early_blocks, previous.by_hash)
        contribution = phases.contribute(hashed, assignment, {block.hash: block for block in blocks}, in_model_files)
        finish = partial(phases.finish, storage, pending, summary, assignment.root, phases.part_sizes(hashed))
        record = agree(team, contribution, finish)
        return _Uncommitted(record, blocks, [item for item in owned if item.payload.takes_deltas])

    def _write_blocks(
        self,
        save: _Save,
        owned: list[HashedArray],
        reusable: StoredBlocks,
        early_blocks: list[Block],
        unchanged: Container[bytes],
    ) -> tuple[list[Block], dict[HashedArray, list[Block]]]:
        """Borrow or write every block. Returns them all, and those of the arrays that lie in a model's files."""
        storage, pending, team = self.storage, save.pending, save.team
        model_files = [] if self.compress or self._delta_parts else plan_model_files(owned, reusable.all_blocks)
        model_hashes = {block_hash for file in model_files for tensor in file.ranges for block_hash in tensor.hashes}
        with_deltas = [item for item in owned if item.payload.takes_deltas]

        # Borrow the blocks that are stored already, and the bases of those that may become deltas.
        matching = [block for block in matching_blocks(reusable, owned) if block.hash not in model_hashes]
        matching += [block for file in model_files for block in file.stored_blocks]
        candidates = deltas.find_candidates(with_deltas, reusable)
        borrowed = self._borrow(save, reusable, matching + [candidate.base for candidate in candidates])
        blocks = [borrowed[block] for block in matching if block in borrowed] + early_blocks

        if with_deltas:
            placed = {block.hash for block in blocks}
            candidates = [found for found in candidates if found.base in borrowed and found.hash not in placed]
            bases = deltas.BaseReader(self.kept_bases, reusable.storage, borrowed)
            blocks += deltas.write_delta_parts(storage, pending, team, with_deltas, candidates, bases, placed)

        # A model's file is borrowed or written as a whole.
        in_model_files: dict[HashedArray, list[Block]] = {}
        new_model_files = []
        for file in model_files:
            if file.stored_blocks and file.stored_blocks[0] in borrowed:
                in_model_files |= file.by_array([borrowed[block] for block in file.stored_blocks])
            else:
                new_model_files.append(file)

        model_ranges = [file.ranges for file in new_model_files]
        other_ranges = plan_files(owned, model_hashes.union(block.hash for block in blocks), unchanged)
        written = write_files(
            storage, pending, team, model_ranges, other_ranges, compress=self.compress, after_awaited=save.after_awaited
        )
        for file, in_file in zip(new_model_files, written, strict=False):
            in_model_files |= file.by_array(in_file)
        return [*blocks, *itertools.chain(*written)], in_model_files

    def _reusable(self, save: _Save, previous: StoredBlocks) -> StoredBlocks:
        """The blocks that this save may borrow. Deltas are among them only if it goes on with their chains."""
        earlier = save.borrows_from
        if earlier is None:
            return StoredBlocks(self.storage)
        stored = stored_blocks(save.base.storage, earlier, save.team.rank) if save.base else previous
        if self._delta_parts and deltas.may_extend_chains(earlier):
            return stored
        if self._delta_parts or earlier.uses(DELTAS):
            return deltas.without_chains(stored)
        return stored

    def _borrow(self, save: _Save, stored: StoredBlocks, blocks: list[Block]) -> dict[Block, Block]:
        """Those of the blocks that can be borrowed, and what each is called in this run. Collective."""
        homes = agree(save.team, bytes_by_file(blocks), partial(choose_files, self.storage, save.pending, save.base))
        borrowed = moved_blocks(blocks, homes)
        wanted = list(borrowed)
        patrol = None if save.base else save.patrol
        to_reread = patrol.next_share(wanted, save.pending.number) if patrol else []
        damage = find_damage(stored, wanted, to_reread)
        if patrol:
            patrol.note(damage.values())
        if damage:
            for block in wanted:
                if any(link.file in damage for link in block.chain()):
                    del borrowed[block]
        return borrowed

    def _previous_blocks(self, pending: PendingSave, rank: int) -> StoredBlocks:
        """This rank's blocks in the record before, which is the only one of the run that a save may borrow from."""
        if pending.previous and pending.previous.id == self.last_written.record_id:
            return self.last_written
        return stored_blocks(self.storage, pending.previous, rank, self._verified)
