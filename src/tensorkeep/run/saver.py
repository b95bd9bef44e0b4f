"""The engine's work on the thread that saves: write a checkpoint, heal, prune, and tell the mirror."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from tensorkeep.blocks.payload import Draft
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.garbage import collect_garbage
from tensorkeep.catalog.lock import Hold
from tensorkeep.catalog.pace import Pace
from tensorkeep.catalog.prune import prune
from tensorkeep.catalog.retention import Rules
from tensorkeep.catalog.stored import source_name
from tensorkeep.copies.mirror import Mirror
from tensorkeep.copies.recovery import Recovery
from tensorkeep.copies.repair.files import heal
from tensorkeep.errors import CheckpointError
from tensorkeep.format.notes import Entry
from tensorkeep.format.record import ABOUT_PART, Record
from tensorkeep.job.options import Options
from tensorkeep.messages import choices
from tensorkeep.run.bases import base_for_branch, find_base
from tensorkeep.run.late_metrics import LateMetrics, note_late_metrics
from tensorkeep.run.state import EngineState
from tensorkeep.saving.failure import Outage
from tensorkeep.saving.parts import about_part, thinned, with_part
from tensorkeep.saving.provenance import Provenance
from tensorkeep.saving.snapshots.headroom import available_memory
from tensorkeep.saving.snapshots.taking import LiveBytes
from tensorkeep.saving.standings import Standings
from tensorkeep.sources.checkpoint import Checkpoint
from tensorkeep.storage.failures import DiskFullError, attempting
from tensorkeep.storage.interface import Storage
from tensorkeep.team.team import Team, from_leader
from tensorkeep.tensors.snapshot import room_for
from tensorkeep.writing.borrow import Base, Patrol
from tensorkeep.writing.writer import Writer

logger = logging.getLogger("tensorkeep")

_MOST_RANKS_ON_A_MACHINE = 8


@dataclass
class SaveJob:
    """One save. If it fails it can be run again, and does only what is left."""

    draft: Draft | None
    """None once the checkpoint is committed, so that the job no longer holds its memory."""
    summary: Record
    full: bool = False
    is_urgent: bool = False
    """The process is about to end, so the save does nothing that can wait."""
    is_replaceable: bool = False
    """A save of a later step would do as well."""
    may_thin: bool = True
    """Whether to save at least the parts in `thin_to` if the disk is full."""
    complete_snapshot: Callable[[Team], None] | None = None
    """For an overlapped save, whose draft does not hold all its bytes yet."""
    live_bytes: LiveBytes | None = None
    """For a background save that reads live bytes. It can be run only once, since the training then goes on."""
    follow_ups: deque[Callable[[], object]] = field(default_factory=deque)
    """What is left to do once the checkpoint is durable, in order."""

    def run_follow_ups(self) -> None:
        while self.follow_ups:
            self.follow_ups[0]()
            self.follow_ups.popleft()


class Saver:
    """Only one thread at a time may use it, except to add to `late_metrics`."""

    def __init__(self, storage: Storage, options: Options, state: EngineState, outage: Outage) -> None:
        self._storage, self._options, self._state, self._outage = storage, options, state, outage
        self.writer = Writer(storage, compress=options.compress, delta=options.delta)
        self.mirror = None if options.mirror is None else Mirror(storage, options.mirror, options.timeout)
        self.provenance = Provenance()
        self.late_metrics: LateMetrics = deque()
        self.branch_source: Checkpoint | None = None
        """It takes the place of `base` in the first save."""
        self._recovery: Recovery | None = None
        self._patrol = None if storage.traits.slow_requests else Patrol()
        self._pace = Pace(storage)
        self._is_untidy = False
        """Whether the prune after the last save was put off."""
        self._has_spared_files = False
        """Whether the last prune left files because the mirror was still reading them."""

    @property
    def catalog(self) -> Catalog:
        return self.writer.committer.catalog

    def new_recovery(self) -> Recovery | None:
        self._recovery = Recovery(self.mirror.storage, self.writer, self._options.at_most) if self.mirror else None
        return self._recovery

    def take_over(self) -> Entry | None:
        """Become the run's writer without a resume. Returns the latest checkpoint."""
        recovery = self.new_recovery()
        is_empty = not self.catalog.refresh().entries()
        if recovery and not is_empty:  # A new run takes nothing from a mirror that it was not told to resume.
            recovery.take_over(needed=False)
            self._log_notices(recovery)
        return self.writer.committer.take_over().latest()

    def run(self, job: SaveJob, team: Team) -> None:
        """Make one attempt at the job. Collective."""
        if job.complete_snapshot:
            job.complete_snapshot(team)
            job.complete_snapshot = None
        try:
            self._commit(job, team)
            from_leader(team, partial(self._after_commit, job))
            job.run_follow_ups()
        except Exception:
            self._outage.note_failure()
            raise
        self._outage.note_success()

    def run_and_unlock(self, job: SaveJob, team: Team, lock: Hold) -> None:
        """Run a background save. However it ends, the lock is released, and so is a training that waits for it."""
        try:
            with lock:
                self.run(job, team)
        finally:
            if job.live_bytes:
                job.live_bytes.release()

    def tidy(self) -> None:
        """Write the late metrics, prune, and tell the mirror."""
        state, catalog = self._state, self.catalog
        self._is_untidy = False
        try:
            with self._pace.working():
                self._note_late_metrics()
                if state.policy.keep_last is not None or state.policy.thin_to or catalog.refresh().removed:
                    in_use = self.mirror.in_use if self.mirror else ()
                    prune(catalog, Rules(state.policy, self._options.at_most), in_use=in_use)
                    self._has_spared_files = bool(in_use)
        except OSError as error:
            raise CheckpointError(
                f"The checkpoint is saved, but {self._storage.location} could not be pruned: {error}"
            ) from error
        state.standings = Standings.of(state.policy, catalog.entries())
        self._notify_mirror()

    def tidy_if_put_off(self) -> bool:
        """Returns whether a prune had been put off."""
        was_untidy = self._is_untidy
        if was_untidy:
            self.tidy()
        return was_untidy

    def sweep_spared_files(self) -> None:
        """Call this when the mirror has caught up."""
        if self._has_spared_files:
            with attempting(f"prune {self._storage.location}"):
                collect_garbage(self.catalog)
            self._has_spared_files = False

    def write_late_metrics(self) -> None:
        if self.late_metrics:
            with attempting(f"add late metrics to {self._storage.location}"):
                self._note_late_metrics()
            self._notify_mirror()

    def try_late_metrics(self) -> None:
        """This does not raise, since only rank 0 would know. After a failure, the next save or wait tries again."""
        with contextlib.suppress(CheckpointError):
            self.write_late_metrics()

    def fetch_from_mirror(self) -> bool:
        """Bring back what the folder has lost while it was in use. Returns whether the mirror had anything."""
        if not (self.mirror and self.mirror.has_more and self._recovery):
            return False
        self.mirror.has_more = False
        try:
            self._recovery.reconcile()
        except CheckpointError as error:
            logger.warning("%s lacks checkpoints that its mirror has: %s", self._storage.location, error)
        self._log_notices(self._recovery)
        return True

    def _commit(self, job: SaveJob, team: Team) -> None:
        if job.draft is None:  # An earlier attempt has got this far.
            return
        saved = self._write_making_room(job, job.draft, team)
        job.draft = None
        self._pace.note_save(saved)
        damage = self._patrol.take_damage() if self._patrol else []
        if damage:
            heal(self._storage, saved, damage)

    def _write_making_room(self, job: SaveJob, draft: Draft, team: Team) -> Record:
        """If the disk is full while a prune is put off, prune and write again.

        No prune is put off when the free space is low, but a quota does not show in the free space.
        """
        try:
            return self._write(job, draft, team)
        except DiskFullError:
            has_pruned = self.tidy_if_put_off()
            # Other ranks may have failed for other reasons, so a team's second attempt is left to the engine.
            if not has_pruned or job.live_bytes or team.size > 1:
                raise
        return self._write(job, draft, team)

    def _write(self, job: SaveJob, draft: Draft, team: Team) -> Record:
        state, options = self._state, self._options
        base = self._base(team)
        about = None
        if team.rank == 0:
            about = about_part(
                options.config, self.provenance.node(team.size), state.parent, state.first_parent, state.started_from
            )
        draft = with_part(draft, ABOUT_PART, Draft(about, {}))
        summary = msgspec.structs.replace(job.summary, policy=state.policy, mirrored=self.mirror is not None)
        patrol = None if job.is_urgent else self._patrol
        write = partial(self.writer.write, parent=state.parent, team=team, base=base, patrol=patrol)
        room = self._room_for_bases(draft, team) if options.delta else 0
        after_awaited = job.live_bytes.note_written if job.live_bytes else None
        try:
            state.parent = write(draft, summary, full=job.full, after_awaited=after_awaited, room_for_bases=room)
        except DiskFullError as error:
            kept = thinned(team, draft, state.policy) if job.may_thin and not job.live_bytes else None
            if kept is None:
                raise
            state.parent = write(kept, msgspec.structs.replace(summary, thinned=True))
            job.may_thin = False
            raise DiskFullError(
                f"{error} Only {choices(state.policy.thin_to or ())} fitted, and is saved as "
                f"{source_name(self._storage, state.parent.number)}, which cannot be resumed."
            ) from error
        return state.parent

    def _base(self, team: Team) -> Base | None:
        """Only the first save of a run has a base. Collective."""
        if self._state.parent is not None:
            return None
        base = base_for_branch(self.branch_source, self._storage) if self.branch_source else None
        if base is None and self._options.base is not None:
            base = find_base(team, self._options.base, self._storage.location)
        return base

    def _room_for_bases(self, draft: Draft, team: Team) -> int:
        """The bytes of memory in which this rank may keep the last save, to compute deltas from.

        The snapshot has the first claim on memory, since the training would have to wait without it.
        """
        if self._options.max_memory is not None:
            return self._options.max_memory - room_for(set(draft.payloads.values()))
        ranks_here = min(team.size, _MOST_RANKS_ON_A_MACHINE)
        return self.writer.kept_bases.nbytes + available_memory() // (2 * ranks_here)

    def _log_notices(self, recovery: Recovery) -> None:
        for notice in recovery.take_notices():
            logger.warning("%s", notice)

    def _after_commit(self, job: SaveJob) -> None:
        if not job.is_urgent:
            self.fetch_from_mirror()
        # Under `at_most`, a framework counts on the exact number of checkpoints.
        if self._pace.is_due or self.late_metrics or self._options.at_most is not None:
            self.tidy()
        else:
            self._is_untidy = True
            self._notify_mirror()

    def _note_late_metrics(self) -> None:
        noted = note_late_metrics(self.catalog, self._state.parent, self.late_metrics)
        for step, values in noted.items():
            self._state.standings = self._state.standings.including(step, values)

    def _notify_mirror(self) -> None:
        if self.mirror:
            self.mirror.notify(self._state.parent)
