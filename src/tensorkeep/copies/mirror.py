"""A second place for a run, filled in the background and never waited for until the end."""

import contextlib
import logging
import threading
import time
from collections.abc import Collection, Sequence

from tensorkeep.at_exit import await_at_exit, forget_at_exit
from tensorkeep.catalog.by_name import id_at
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.pace import Pace
from tensorkeep.catalog.prune import prune
from tensorkeep.catalog.retention import Rules, merely_recent
from tensorkeep.copies.comparison import Comparison, identity, remember_mirror
from tensorkeep.copies.copy import Copier
from tensorkeep.copies.reconciling import has_pending_deletions, pin_left_behind, reconcile_notes, repeat_removals
from tensorkeep.copies.repair.files import heal
from tensorkeep.errors import CheckpointError, ConflictError, DamagedError
from tensorkeep.format.notes import Entry, combine
from tensorkeep.format.record import Record
from tensorkeep.messages import command_line
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.interface import Storage
from tensorkeep.storage.locations import Location, open_storage
from tensorkeep.storage.patience import PATIENCE, Glance, impatient
from tensorkeep.storage.peers import LostMachineError
from tensorkeep.values.arguments import Interval
from tensorkeep.writing.writer import Writer

logger = logging.getLogger("tensorkeep")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
_GLANCE = 1.0
_ALWAYS = Interval()


class Mirror:
    """Copies the run's checkpoints on a thread of its own, which `notify` starts and which ends when it is done."""

    def __init__(
        self, run: Storage, location: Location, timeout: float, every: Interval = _ALWAYS, must_measure: bool = False
    ) -> None:
        """Ordinary saves are sent only `every` so often. With `must_measure`, the first is sent too, to time it."""
        self._every, self._is_next_due, self._sent_at = every, must_measure, time.monotonic()
        self.storage, self._timeout = open_storage(location, timeout), timeout
        if self.storage.identity == run.identity:
            raise ValueError(f"mirror={self.storage.location!r} is the run itself. Name another place.")
        self.in_use: Collection[str] = ()
        """The run's files that are being sent. The sweep spares them, or a slow mirror might never get a checkpoint."""
        self.has_more = False
        """Whether it holds checkpoints that the run should have too. Only the run's writer can fetch them."""
        self._run, self._writer = Catalog(run), Writer(self.storage)
        self._copier = Copier(self._writer, link=False, backup=True)
        self._damaged: set[str] = set()
        self._sent: set[str] = set()
        """The ids sent since it last caught up, so that one which the mirror prunes at once is not sent again."""
        self._changed = threading.Condition()
        self._asked = self._done = self._given_up = 0
        """Counts of `notify`: all calls, those caught up with, and those whose failure has been raised."""
        self._is_working = self._is_remembered = False
        self._problem: BaseException | None = None
        self._pace = Pace(self.storage)
        self._newest: Record | None = None
        """The last save that it was told of."""
        self._last_copy: Record | None = None
        """The record of the last copy, if that left nothing else to send."""
        self._is_awaited = False
        """Whether a thread is blocked in `wait`."""
        self.known_latest: Entry | None = None
        """Its newest checkpoint, when it was last looked at or written to."""
        self.longest_upload = 0.0
        self._behind_since: float | None = None
        self._glance = Glance(self._look)

    @property
    def lag(self) -> float:
        """The seconds for which it has lacked a save."""
        since = self._behind_since
        return 0.0 if since is None else time.monotonic() - since

    @property
    def problem(self) -> str | None:
        return None if self._problem is None else str(self._problem)

    def latest(self, *, may_wait: bool) -> Entry | None:
        """What is known after a short look, or with `may_wait` a longer one. While it sends, it needs none."""
        if not self._is_working:
            try:
                self._glance.result(PATIENCE if may_wait and not self.known_latest else _GLANCE)
            except (CheckpointError, OSError, RuntimeError) as error:
                logger.log(logging.WARNING if may_wait else logging.DEBUG, "%s: %s", self.storage.location, error)
        return self.known_latest

    def _look(self) -> None:
        asked, latest = self._asked, Catalog(impatient(self.storage)).refresh().latest()
        if asked == self._asked:
            self.known_latest = latest

    def notify(self, newest: Record | None = None) -> None:
        """Say that the run has changed. `newest` is its last save, if that is known."""
        with self._changed:
            self._asked += 1
            if newest and newest is not self._newest:
                self._is_next_due &= not self.longest_upload
                self._newest, self._behind_since = newest, self._behind_since or time.monotonic()
            self._changed.notify_all()
            if not self._is_working:
                await_at_exit(self.wait)
                threading.Thread(target=self._work, name="tensorkeep-mirror", daemon=True).start()
                self._is_working = True

    def send_what_was_put_off(self) -> None:
        if any(self._every) and self._newest:
            self._is_next_due = True
            self.notify()

    def catch_up(self) -> None:
        """Wait until the mirror has everything, even the pins and scores that other processes have added."""
        self._is_next_due = True
        forget_at_exit(self.catch_up)
        has_just_failed = self._asked == self._given_up and self._asked != self._done
        if not has_just_failed:
            self.notify()
        self.wait()

    def wait(self) -> None:
        with self._changed:
            if self._given_up == self._asked:
                return
            self._is_awaited = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._is_working, self._timeout)
            self._is_awaited = False
            if self._done == self._asked:
                return
            self._given_up = self._asked
        if isinstance(self._problem, ConflictError):
            raise self._problem
        run = self._run.storage
        raise CheckpointError(
            f"{run.location} is saved, but its mirror {self.storage.location} did not catch up within "
            f"{self._timeout:g} s: {self._problem or 'it is still sending'}. "
            f"Finish with: {command_line('cp', '--all', run.identity, self.storage.identity)}"
        )

    def _work(self) -> None:
        pause, refused = _FIRST_PAUSE, None
        while True:
            with self._changed:
                asked = self._asked
                if asked in (self._done, self._given_up, refused):
                    self._is_working = False
                    if asked != refused:
                        forget_at_exit(self.wait)
                    self._changed.notify_all()
                    return
            newest, began = self._newest, time.monotonic()
            try:
                if self._may_put_off_comparing():
                    self._send_newest(asked)
                else:
                    with self._pace.working():
                        if self._advance():
                            self._done = asked
                            self._catch_up_to(newest, began)
                self._problem, pause = None, _FIRST_PAUSE
            except Exception as error:
                if self._problem is None:
                    logger.warning("The mirror %s is behind, and training goes on: %s", self.storage.location, error)
                self._problem, self._last_copy = error, None
                if isinstance(error, ConflictError) or isinstance(error.__cause__ or error, LostMachineError):
                    # Waiting does not help, but the run's next change may.
                    refused = asked
                else:
                    time.sleep(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)
            finally:
                self.in_use = ()

    def _catch_up_to(self, record: Record | None, began: float) -> None:
        """A later save, if there is one, was made after this one's upload `began`."""
        with self._changed:
            is_newest = self._newest is None or (record is not None and record.sequence >= self._newest.sequence)
            self._behind_since = None if is_newest else began

    def _may_put_off_comparing(self) -> bool:
        """Listing a long run in an object store takes seconds. A folder is listed quickly, and may fill up."""
        return (
            self.storage.traits.slow_requests
            and self._last_copy is not None
            and not any(self._every)
            and not (self._pace.is_due or self._is_awaited)
        )

    def _send_newest(self, asked: int) -> None:
        """Send the run's last save without listing either run, or wait for one."""
        newest, last_copy = self._newest, self._last_copy
        assert last_copy is not None
        if newest is None or newest.sequence <= max(last_copy.sequence, self._copier.catalog.last_sequence):
            with self._changed:
                self._changed.wait_for(lambda: self._asked != asked or self._is_awaited, self._pace.seconds_left)
            return
        # If the mirror is not as it was left, or the copy fails, the next comparison finds out why.
        self._last_copy = None
        with contextlib.suppress(CheckpointError, OSError):
            if id_at(self.storage, last_copy.number) == last_copy.id:
                self._send(combine(newest, {}), is_latest=True)

    def _advance(self) -> bool:
        """Send the most urgent checkpoint that the mirror lacks. Returns True once it lacks none."""
        if self._run.refresh().highest and not self._is_remembered:
            remember_mirror(self._run.storage, self.storage)
            self._is_remembered = True
        pair = Comparison(self._run, self._writer.committer.take_over())
        pair.require_one_training()
        pair.require_leading()
        for notice in pin_left_behind(pair):
            logger.warning("%s", notice)
        pair = reconcile_notes(pair)
        self.known_latest = pair.mirror.latest()
        passed_over = self._sent | self._damaged
        unsent = [entry for entry in pair.to_send() if entry.record.id not in passed_over]
        may_wait = self._not_due(pair.saves) if unsent else []
        is_put_off = any(entry in may_wait for entry in unsent)
        if is_put_off:
            unsent = [entry for entry in unsent if entry not in may_wait]
            await_at_exit(self.catch_up)
        if unsent:
            self._send(unsent[0], is_latest=unsent[0] is pair.saves[-1])
            if len(unsent) > 1:  # The next round must compare again, and so find the others.
                self._last_copy = None
        else:
            self._sent.clear()
            if not is_put_off:
                repeat_removals(pair)
            self.has_more = bool(pair.to_fetch())
        # Until a deleted checkpoint is gone there too, retention would keep it, and not the one that was sent for it.
        if pair.ours and not ((unsent or is_put_off) and has_pending_deletions(pair)):
            wanted = {identity(entry.record) for entry in pair.wanted}
            prune(
                pair.mirror,
                Rules(pair.run.policy()),
                may_remove=lambda copy: pair.is_backup(copy) and identity(copy.record) not in wanted,
                may_thin=pair.is_backup,
            )
        return not unsent

    def _not_due(self, saves: Sequence[Entry]) -> list[Entry]:
        """Those that need not be sent yet."""
        if self._is_next_due or not any(self._every):
            return []
        step, there = saves[-1].record.step, self.known_latest.record.step if self.known_latest else 0
        is_due = step < there or self._every.has_passed(step, there, time.monotonic() - self._sent_at)
        return [] if is_due else merely_recent(saves)

    def _send(self, entry: Entry, *, is_latest: bool) -> None:
        self.in_use, self._last_copy, began = entry.sizes(), None, time.monotonic()
        try:
            copy = self._copier.copy(InRun(self._run.storage, entry), in_order=True)
        except DamagedError as error:
            if is_latest:
                raise
            logger.warning("Not mirrored: %s", error)
            self._damaged.add(entry.record.id)
        else:
            self._pace.note_save(copy)
            self.longest_upload = max(self.longest_upload, time.monotonic() - began)
            logger.debug("Mirrored step %d to %s.", copy.step, self.storage.location)
            if damage := self._copier.patrol.take_damage():
                heal(self.storage, copy, damage, [self._run])
            if is_latest:
                self._last_copy, self.known_latest = copy, combine(copy, {})
                self._catch_up_to(entry.record, began)
                self._sent_at = began
        self._sent.add(entry.record.id)
