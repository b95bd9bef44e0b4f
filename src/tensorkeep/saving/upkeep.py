"""What follows a commit: late scores, the prune and the mirror."""

import contextlib
import logging
from collections import defaultdict, deque

from tensorkeep.catalog import annotate
from tensorkeep.catalog.garbage import collect_garbage
from tensorkeep.catalog.pace import Pace
from tensorkeep.catalog.prune import prune
from tensorkeep.catalog.retention import Rules
from tensorkeep.catalog.select import current_line
from tensorkeep.errors import CheckpointError, NotFoundError
from tensorkeep.format.notes import combine
from tensorkeep.format.record import Record
from tensorkeep.job.job import Job
from tensorkeep.saving.standings import Standings
from tensorkeep.storage.failures import attempting

logger = logging.getLogger("tensorkeep")


class Upkeep:
    """It belongs to the thread that saves while that runs. Only `late_scores` may be added to meanwhile."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.newest: Record | None = None
        """The checkpoint that the next save continues."""
        self.standings = Standings(job.options.policy)
        self.late_scores: deque[tuple[int, dict[str, float]]] = deque()
        """Steps that were saved already, with the values logged for them since."""
        self._pace = Pace(job.storage)
        self._is_put_off = False
        self._has_left_garbage = False
        """Whether the last prune left files because the mirror was still reading them."""

    def go_on_from(self, parent: Record | None) -> None:
        self.newest = parent
        self.standings = Standings.of_run(self._job.options.policy, self._job.catalog, parent)

    def note_commit(self, record: Record) -> None:
        self.newest = record
        self.standings = self.standings.including(record.step, combine(record, {}).metrics)
        self._pace.note_save(record)

    def follow_commit(self, *, is_final: bool) -> None:
        if not is_final:
            self.fetch_from_mirror()
        # Under `at_most`, a framework counts on the exact number of checkpoints.
        if self._pace.is_due or self.late_scores or self._job.options.at_most is not None:
            self.prune()
        else:
            self._is_put_off = True
            self._notify_mirror()

    def prune(self) -> None:
        """Write the late scores, prune, and tell the mirror."""
        job, policy = self._job, self.standings.policy
        self._is_put_off = False
        try:
            with self._pace.working():
                self._note_late_scores()
                if policy.keep_last is not None or policy.thin_to or job.catalog.refresh().removed:
                    in_use = job.mirror.in_use if job.mirror else ()
                    prune(job.catalog, Rules(policy, job.options.at_most, passed_over=job.passed_over), in_use=in_use)
                    self._has_left_garbage = bool(in_use)
        except OSError as error:
            raise CheckpointError(
                f"The checkpoint is saved, but {job.storage.location} could not be pruned: {error}"
            ) from error
        self.standings = Standings.of(policy, job.catalog.entries())
        self._notify_mirror()

    def prune_if_put_off(self) -> bool:
        """Returns whether a prune had been put off."""
        was_put_off = self._is_put_off
        if was_put_off:
            self.prune()
        return was_put_off

    def write_late_scores(self) -> None:
        if self.late_scores:
            with attempting(f"add late metrics to {self._job.storage.location}"):
                self._note_late_scores()
            self._notify_mirror()

    def try_late_scores(self) -> None:
        """This does not raise, since only rank 0 would know. After a failure, the next save or wait tries again."""
        with contextlib.suppress(Exception):
            self.write_late_scores()

    def fetch_from_mirror(self) -> bool:
        """Bring back what the folder has lost while it was in use. Returns whether the mirror had anything."""
        mirror, recovery = self._job.mirror, self._job.recovery
        if not (mirror and mirror.has_more and recovery):
            return False
        mirror.has_more = False
        try:
            recovery.reconcile()
        except CheckpointError as error:
            logger.warning("%s lacks checkpoints that its mirror has: %s", self._job.storage.location, error)
        recovery.log_notices()
        return True

    def finish(self) -> None:
        """Call this when the mirror has caught up, at the end of the job."""
        if self.fetch_from_mirror():
            self.prune()
            self._job.wait_for_mirror()
        if self._has_left_garbage:
            with attempting(f"prune {self._job.storage.location}"):
                collect_garbage(self._job.catalog)
            self._has_left_garbage = False

    def _note_late_scores(self) -> None:
        """Turn them into notes on the checkpoints that lead to the newest. After a failure, all are still waiting."""
        late, catalog = self.late_scores, self._job.catalog
        count = len(late)
        by_step: dict[int, dict[str, float]] = defaultdict(dict)
        for position in range(count):
            step, values = late[position]
            by_step[step].update(values)
        line = current_line(catalog.refresh().entries_up_to(self.newest)) if by_step else []
        entries = {entry.record.step: entry for entry in line}
        for step, values in by_step.items():
            if step in entries and not values.items() <= entries[step].metrics.items():
                with contextlib.suppress(NotFoundError):  # It was removed just now. The curves still have the values.
                    annotate.add_metrics(catalog, entries[step].number, values)
                    self.standings = self.standings.including(step, values)
        for _ in range(count):
            late.popleft()

    def _notify_mirror(self) -> None:
        if self._job.mirror:
            self._job.mirror.notify(self.newest)
