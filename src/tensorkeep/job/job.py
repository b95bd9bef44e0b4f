"""`Job`: one process's hold on a run. It has the storage, the ranks, the writer, the mirror and the lock."""

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.in_flight import wait_for_saves
from tensorkeep.catalog.lock import Hold, lock_run
from tensorkeep.catalog.lost import find_lost
from tensorkeep.catalog.select import find_best, find_latest
from tensorkeep.copies.mirror import Mirror
from tensorkeep.copies.recovery import Recovery
from tensorkeep.format.notes import Entry
from tensorkeep.job.options import Options
from tensorkeep.sources.checkpoint import Checkpoint
from tensorkeep.sources.runs import read_catalog
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.locations import Location, open_storage
from tensorkeep.team.gloo import Ranks, connect, introduce
from tensorkeep.team.team import Team, from_leader
from tensorkeep.writing.writer import Writer


class Job:
    """Making one writes nothing. A method that is "collective" must be called by every rank."""

    def __init__(self, location: Location, options: Options) -> None:
        self.options = options
        self.storage = open_storage(location, options.timeout)
        self.writer = Writer(self.storage, compress=options.compress, delta=options.delta)
        self.mirror = None if options.mirror is None else Mirror(self.storage, options.mirror, options.timeout)
        self.recovery: Recovery | None = None
        """The last one that was begun."""
        self.passed_over: set[int] = set()
        """The numbers of the checkpoints that a resume has found damaged."""
        self.retreats = 0
        """How often a resume of the run has passed over unhealthy checkpoints, if one of this job has."""
        self.has_saved = self.has_trained = False
        self.leads = True
        """Whether this is rank 0. Until the ranks have connected, every process is."""
        self._ranks: Ranks | None = None
        self._lasting_lock: Hold | None = None
        introduce(options.group)

    @property
    def ranks(self) -> Ranks:
        """The ranks connect at the first collective call, since a job may be made before the process group."""
        if self._ranks is None:
            self._ranks = connect(self.options.group, self.options.timeout)
            self.leads = self._ranks.training.rank == 0
        return self._ranks

    @property
    def team(self) -> Team:
        """For the training thread."""
        return self.ranks.training

    @property
    def catalog(self) -> Catalog:
        """The writer's. It belongs to the thread that saves while that runs."""
        return self.writer.committer.catalog

    # Writing

    def lock(self) -> Hold:
        """Rank 0 locks the run, and all ranks raise if it cannot be saved into. Collective."""
        if self._lasting_lock:
            return self._lasting_lock.again()
        hold = Hold()

        def lock_and_check() -> None:
            nonlocal hold
            with lock_run(self.storage) as locked:
                if not self.has_saved:
                    find_lost(self.catalog.refresh()).require_none_above()
                hold = locked.again()

        from_leader(self.team, lock_and_check)
        return hold

    def stay_locked(self) -> None:
        """Collective."""
        self._lasting_lock = self._lasting_lock or self.lock()

    def unlock(self) -> None:
        lock, self._lasting_lock = self._lasting_lock, None
        if lock:
            lock.release()

    def require_no_other_job(self) -> None:
        """Raise if another process has the run's lock. This writes nothing. Collective."""
        from_leader(self.team, lambda: lock_run(self.storage, create=False).release())

    def become_writer(self) -> Entry | None:
        """Accept the run as it is, without a resume. Returns the latest checkpoint. Collective."""

        def accept() -> Entry | None:
            recovery = self.begin_recovery()
            # A new run takes nothing from a mirror that it was not told to resume.
            if recovery and self.catalog.refresh().entries():
                recovery.take_over(needed=False)
                recovery.log_notices()
            return self.writer.committer.take_over().latest()

        wait_for_saves(self.storage)
        return from_leader(self.team, accept)

    def begin_recovery(self) -> Recovery | None:
        self.recovery = Recovery(self.mirror.storage, self.writer, self.options.at_most) if self.mirror else None
        return self.recovery

    def wait_for_mirror(self) -> None:
        # An evaluator that only reads must not become the mirror's second writer.
        if self.mirror and self.leads and (self.has_saved or self.has_trained):
            self.mirror.catch_up()

    # Reading, which needs no other rank

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first, with all that this process has saved and scored."""
        return [self.checkpoint_of(entry) for entry in read_catalog(self.storage).entries()]

    def latest(self) -> Checkpoint | None:
        entry = find_latest(read_catalog(self.storage))
        return self.checkpoint_of(entry) if entry else None

    def best(self) -> Checkpoint | None:
        entry = find_best(read_catalog(self.storage), self.options.policy.best)
        return self.checkpoint_of(entry) if entry else None

    def mirrored(self) -> Checkpoint | None:
        """This waits neither for the copies in flight, nor for a mirror that does not answer."""
        is_writer = self.recovery is not None or self.has_saved
        latest = self.mirror.latest(may_wait=not is_writer) if self.mirror else None
        return Checkpoint._of(InRun(self.mirror.storage, latest)) if self.mirror and latest else None

    def mirror_has_checkpoints(self) -> bool:
        return self.mirror is not None and Catalog(self.mirror.storage).refresh().latest() is not None

    def checkpoint_of(self, entry: Entry) -> Checkpoint:
        return Checkpoint._of(InRun(self.storage, entry))
