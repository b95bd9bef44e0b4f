"""Get a frozen draft into the run, on the thread that saves: with its base, its provenance, and room on the disk."""

import contextlib
import logging
from dataclasses import dataclass
from functools import partial

import msgspec

from tensorkeep.blocks.payload import Draft
from tensorkeep.catalog.stored import source_name
from tensorkeep.copies.repair.files import heal
from tensorkeep.errors import CheckpointError
from tensorkeep.format.record import ABOUT_PART, Record
from tensorkeep.format.tree import dict_node
from tensorkeep.job.job import Job
from tensorkeep.messages import choices
from tensorkeep.saving.lineage import Lineage
from tensorkeep.saving.parts import thinned, with_part
from tensorkeep.saving.provenance import Provenance
from tensorkeep.saving.snapshots.buffer import room_for
from tensorkeep.saving.snapshots.headroom import available_memory
from tensorkeep.saving.snapshots.taking import LiveBytes
from tensorkeep.saving.upkeep import Upkeep
from tensorkeep.sources.checkpoint import Source, target_of
from tensorkeep.sources.removal import read_source
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.failures import DiskFullError
from tensorkeep.storage.locations import open_storage
from tensorkeep.team.team import Team, from_leader
from tensorkeep.writing.borrow import Base, Patrol
from tensorkeep.writing.stopwatch import Stopwatch

logger = logging.getLogger("tensorkeep")

_MOST_RANKS_ON_A_MACHINE = 8


@dataclass(frozen=True)
class Frozen:
    """All that the training thread hands over of a save."""

    draft: Draft
    summary: Record
    lineage: Lineage
    watch: Stopwatch
    full: bool
    is_final: bool
    keeps_training_waiting: bool
    live_bytes: LiveBytes | None
    """If the draft reads live bytes in the background. It can then be written only once."""


class Storer:
    def __init__(self, job: Job, upkeep: Upkeep) -> None:
        self._job, self._upkeep = job, upkeep
        self.provenance = Provenance()
        self._patrol = None if job.storage.traits.slow_requests else Patrol()

    def store(self, frozen: Frozen) -> None:
        """Place, write and commit. Collective."""
        team = self._job.ranks.saving
        self._upkeep.check_room()
        saved = self._write(frozen, team)
        self._upkeep.note_commit(saved, None if frozen.full else frozen.draft)
        damage = self._patrol.take_damage() if self._patrol else []
        if damage:
            heal(self._job.storage, saved, damage)

    def _write(self, frozen: Frozen, team: Team) -> Record:
        job, parent = self._job, self._upkeep.newest
        base = None if parent else self._base(frozen.lineage, team)
        about = None
        if team.rank == 0:
            provenance = frozen.lineage.added_to(self.provenance.node(team.size), parent)
            about = dict_node({"config": job.options.config, "provenance": provenance})
        draft, summary = with_part(frozen.draft, ABOUT_PART, Draft(about, {})), frozen.summary
        patrol = None if frozen.is_final else self._patrol
        write = partial(job.writer.write, parent=parent, team=team, base=base, patrol=patrol, watch=frozen.watch)
        room = self._room_for_bases(draft, team) if job.options.delta else 0
        after_awaited = frozen.live_bytes.note_written if frozen.live_bytes else None
        try:
            return write(draft, summary, full=frozen.full, after_awaited=after_awaited, room_for_bases=room)
        except DiskFullError as error:
            has_made_room = team.rank == 0 and self._upkeep.make_room()
            # Other ranks may have failed for other reasons, so a team's second attempt waits for them to agree.
            if has_made_room and team.size == 1 and not frozen.live_bytes:
                return self._write(frozen, team)
            has_thin_save = parent is not None and parent.thinned and parent.time == summary.time
            kept = None if has_thin_save or frozen.live_bytes else thinned(team, draft, summary.policy)
            sentences = [str(error)]
            if kept is not None:
                with contextlib.suppress(DiskFullError):
                    self._upkeep.note_commit(saved := write(kept, msgspec.structs.replace(summary, thinned=True)))
                    sentences.append(
                        f"Only {choices(summary.policy.thin_to or ())} fitted, and is saved as "
                        f"{source_name(job.storage, saved.number)}, which cannot be resumed."
                    )
            if team.rank == 0:
                sentences.append(self._upkeep.advice_for_room(error.needed))
            raise DiskFullError(" ".join(filter(None, sentences))) from error.__cause__

    def _base(self, lineage: Lineage, team: Team) -> Base | None:
        """The checkpoint of another run whose files the first save shares. It only saves room. Collective."""
        source, storage, named = lineage.branch_source, self._job.storage, self._job.options.base
        if isinstance(source, InRun) and source.storage.traits.has_hard_links and storage.traits.has_hard_links:
            return Base(source.storage, source.entry.record, was_asked_for=False)
        found = None if named is None else from_leader(team, partial(_locate_base, named, storage.location))
        return Base(open_storage(found[0]), found[1]) if found else None

    def _room_for_bases(self, draft: Draft, team: Team) -> int:
        """The bytes of memory in which this rank may keep the last save, to compute deltas from.

        The snapshot has the first claim on memory, since the training would have to wait without it.
        """
        if self._job.options.max_memory is not None:
            return self._job.options.max_memory - room_for(set(draft.payloads.values()))
        ranks_here = min(team.size, _MOST_RANKS_ON_A_MACHINE)
        return self._job.writer.kept_bases.nbytes + available_memory() // (2 * ranks_here)


def _locate_base(source: Source, place: str) -> tuple[str, Record] | None:
    try:
        opened = read_source(target_of(source), lambda opened: opened)
    except CheckpointError as error:
        cause = str(error)
    else:
        if isinstance(opened, InRun):
            return opened.storage.identity, opened.entry.record
        cause = f"{opened.source} is not in a run. `tensorkeep import` makes one of it"
    logger.warning("%s is saved without its base: %s", place, cause)
    return None
