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
from tensorkeep.writing import deltas, phases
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
from tensorkeep.writing.data_files import write_files
from tensorkeep.writing.failures import saving_to
from tensorkeep.writing.holdings import describe_holdings, in_agreed_order
from tensorkeep.writing.kept_bases import KeptBases
from tensorkeep.writing.model_files import blocks_by_array, find_unchanged, plan_model_files
from tensorkeep.writing.off_device import EarlyFiles, keep_wanted, write_off_device
from tensorkeep.writing.patrol import Patrol
from tensorkeep.writing.phases import Start
from tensorkeep.writing.placement import plan_files
from tensorkeep.writing.team import Solo, Team, agree, from_leader

_ALONE = Solo()


class _Save(NamedTuple):
    """What one call of `write` has settled before it looks at any bytes."""

    pending: PendingSave
    team: Team
    base: Base | None
    lender: Record | None
    """The checkpoint whose blocks it may borrow."""
    patrol: Patrol | None
    after_awaited: Callable[[], None] | None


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
        them read again first, and is told of any damage. No payload that `is_awaited` is read after `after_awaited`.
        """
        draft = in_agreed_order(draft, {})
        if self._delta_parts:
            draft = deltas.taking_deltas(draft, self._delta_parts)
        is_on_device = any(payload.place != "host" for payload in draft.payloads.values())
        start = agree(team, (summary.step, is_on_device), partial(phases.begin, self.committer, draft.tree))
        pending = start.pending
        lender = base.record if base else pending.previous
        save = _Save(pending, team, base, None if full else lender, patrol, after_awaited)
        try:
            with team.failing_together(), saving_to(self.storage, uncommitted=pending):
                record, blocks, owned = self._write_data(save, start, draft, summary)
        except BaseException as error:
            discard(self.storage, pending)
            if isinstance(error, CheckpointError):
                self.committer.raise_if_overtaken(pending)
            raise
        # The commit is an exchange of its own, so that no rank can be discarding its files while rank 0 commits them.
        record = continuing(record, parent, pending.sequence)
        if self._delta_parts:
            record = msgspec.structs.replace(record, chain=deltas.chain_of(record, save.lender, pending))
        record = from_leader(team, partial(phases.commit, self.committer, pending, record))
        self.remember(record, blocks, [item for item in owned if item.payload.takes_deltas], room_for_bases)
        return record

    def start_from_restore(self, verified: Iterable[Block]) -> None:
        """From now on, trust only the blocks that a restore has just read."""
        self.last_written, self._verified = StoredBlocks(self.storage), frozenset(verified)

    def remember(self, record: Record, blocks: list[Block], with_deltas: list[HashedArray], room: int) -> None:
        by_hash = {block.hash: block for block in blocks}
        by_path = {item.path: [by_hash[block_hash] for block_hash in item.hashes] for item in with_deltas}
        self.last_written = StoredBlocks(self.storage, record.id, by_hash, frozenset(), frozenset(blocks), by_path)
        self._verified = frozenset()
        if self._delta_parts:
            with contextlib.suppress(MemoryError):  # The save is committed, and the next can read its bases back.
                self.kept_bases.keep(with_deltas, room)

    def _write_data(
        self, save: _Save, start: Start, draft: Draft, summary: Record
    ) -> tuple[Record, list[Block], list[HashedArray]]:
        """Everything but the commit. Returns the record, and this rank's blocks and arrays."""
        storage, pending, team, rank = self.storage, save.pending, save.team, save.team.rank

        if rank > 0:
            draft = in_agreed_order(draft, start.leader_parts)
        previous = self._previous_blocks(pending, rank)
        reusable = self._reusable(save, previous)

        hasher, early = Hasher(self._finite_blocks), EarlyFiles(draft)
        # An upload must know its header first, and a second reading costs less than a copy on the local disk.
        if start.is_on_device and not storage.remote:
            early = write_off_device(storage, pending, team, draft, hasher, reusable.by_hash, compress=self.compress)
        hashed = hash_draft(early.draft, hasher)
        self._finite_blocks = hashed.finite_blocks

        # An array stays with the rank that has the bases of its deltas.
        continued = {h for item in hashed.arrays if item.path in self.last_written.by_path for h in item.hashes}
        at_hand = reusable.by_hash.keys() | early.hashes | continued
        holdings = describe_holdings(hashed, at_hand, start.leader_parts if rank > 0 else None)
        assignment = team.exchange(holdings, partial(assign, draft.tree))
        owned = [hashed.arrays[position] for position in sorted(assignment.owned)]

        blocks, placed = self._write_blocks(save, owned, reusable, keep_wanted(storage, early, owned), previous.by_hash)
        contribution = phases.contribute(hashed, assignment, {block.hash: block for block in blocks}, placed)
        finish = partial(phases.finish, storage, pending, summary, assignment.root, phases.part_sizes(hashed))
        return agree(team, contribution, finish), blocks, owned

    def _write_blocks(
        self,
        save: _Save,
        owned: list[HashedArray],
        reusable: StoredBlocks,
        early: list[Block],
        unchanged: Container[bytes],
    ) -> tuple[list[Block], dict[HashedArray, list[Block]]]:
        """Borrow or write every block. Returns them all, and those of the arrays that lie in a model's files."""
        storage, pending, team = self.storage, save.pending, save.team
        model_files = [] if self.compress or self._delta_parts else plan_model_files(owned)
        same_files = find_unchanged(model_files, reusable.everywhere)
        in_model_files = {h for file in model_files for blocks in file for h in blocks.hashes}
        matching = [block for block in matching_blocks(reusable, owned) if block.hash not in in_model_files]
        matching += [block for blocks in same_files.values() for block in blocks]
        with_deltas = [item for item in owned if item.payload.takes_deltas]
        candidates = deltas.find_candidates(with_deltas, reusable)
        borrowed = self._borrow(save, reusable, [*matching, *(candidate.base for candidate in candidates)])
        blocks = [*(borrowed[block] for block in matching if block in borrowed), *early]

        if with_deltas:
            at_hand = {block.hash for block in blocks}
            candidates = [found for found in candidates if found.base in borrowed and found.hash not in at_hand]
            bases = deltas.Bases(self.kept_bases, reusable.storage, borrowed)
            blocks += deltas.write_delta_parts(storage, pending, team, with_deltas, candidates, bases, at_hand)

        kept = {at: [borrowed[block] for block in same] for at, same in same_files.items() if same[0] in borrowed}
        new_model_files = [file for at, file in enumerate(model_files) if at not in kept]
        files = plan_files(owned, in_model_files.union(block.hash for block in blocks), unchanged)
        written = write_files(
            storage, pending, team, new_model_files, files, compress=self.compress, after_awaited=save.after_awaited
        )
        filled = [*((model_files[at], same) for at, same in kept.items()), *zip(new_model_files, written, strict=False)]
        placed = {item: blocks for file, in_file in filled for item, blocks in blocks_by_array(file, in_file)}
        return [*blocks, *itertools.chain(*written)], placed

    def _reusable(self, save: _Save, previous: StoredBlocks) -> StoredBlocks:
        if save.lender is None:
            return StoredBlocks(self.storage)
        stored = stored_blocks(save.base.storage, save.lender, save.team.rank) if save.base else previous
        if self._delta_parts and deltas.may_go_on(save.lender):
            return stored
        return deltas.without_chains(stored) if self._delta_parts or save.lender.uses(DELTAS) else stored

    def _borrow(self, save: _Save, stored: StoredBlocks, blocks: list[Block]) -> dict[Block, Block]:
        """Those of the blocks that can be borrowed, and what each is called in this run. Collective."""
        homes = agree(save.team, bytes_by_file(blocks), partial(choose_files, self.storage, save.pending, save.base))
        borrowed = moved_blocks(blocks, homes)
        wanted = list(borrowed)
        patrol = None if save.base else save.patrol
        damage = find_damage(stored, wanted, patrol.next_share(wanted, save.pending.number) if patrol else [])
        if patrol:
            patrol.note(damage.values())
        if damage:
            for block in wanted:
                if any(link.file in damage for link in block.chain()):
                    del borrowed[block]
        return borrowed

    def _previous_blocks(self, pending: PendingSave, rank: int) -> StoredBlocks:
        """Those of the record before, which is the only one that a save may borrow from."""
        if pending.previous and pending.previous.id == self.last_written.record_id:
            return self.last_written
        return stored_blocks(self.storage, pending.previous, rank, self._verified)
