"""A second place for a run, filled in the background and never waited for until the end."""

import logging
import threading
import time
from collections.abc import Collection

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.errors import CheckpointError, ConflictError, DamagedError
from tensorkeep.run.background import settle_at_exit, settled
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.interface import Storage
from tensorkeep.storage.locations import Location, open_storage
from tensorkeep.transfer import mirroring
from tensorkeep.transfer.copy import Copier
from tensorkeep.writing.writer import Writer

logger = logging.getLogger("tensorkeep")


class Mirror:
    def __init__(self, run: Storage, location: Location, timeout: float) -> None:
        self.storage, self._timeout = open_storage(location, timeout), timeout
        if self.storage.identity == run.identity:
            raise ValueError(f"mirror={self.storage.location!r} is the run itself. Name another place.")
        self._run, self._copier = Catalog(run), Copier(Writer(self.storage), link=False)
        self.in_use: Collection[str] = ()
        """The run's files that are being sent. Were they swept, a mirror slower than the saves would never get one."""
        self._changed = threading.Condition()
        self._asked = self._done = self._given_up = 0
        self._working = False
        self._problem: BaseException | None = None
        self._settled: set[str] = set()
        """Sent once, or damaged. What the mirror's own pruning removes is not sent again."""

    def notify(self) -> None:
        """The run has changed."""
        with self._changed:
            self._asked += 1
            if not self._working:
                settle_at_exit(self)
                threading.Thread(target=self._work, name="tensorkeep-mirror", daemon=True).start()
                self._working = True

    def catch_up(self) -> None:
        """Also with the pins and scores that other processes have added."""
        if self._asked == self._done:
            self.notify()
        self.wait()

    def wait(self) -> None:
        with self._changed:
            if self._given_up == self._asked:  # that has been raised already
                return
            self._changed.wait_for(lambda: not self._working, self._timeout)
            if self._done == self._asked:
                return
            self._given_up, place = self._asked, self._run.storage.location
        if isinstance(self._problem, ConflictError):
            raise self._problem
        raise CheckpointError(
            f"{place} is saved, but its mirror "
            f"{self.storage.location} did not catch up within {self._timeout:g} s: "
            f"{self._problem or 'it is still sending'}. "
            f"Finish with: tensorkeep cp --all {place} {self.storage.location}"
        )

    def _work(self) -> None:
        pause = 0.25
        while True:
            with self._changed:
                if self._asked in (self._done, self._given_up) or isinstance(self._problem, ConflictError):
                    self._working = False
                    if self._asked in (self._done, self._given_up):
                        settled(self)
                    self._changed.notify_all()
                    return
                asked = self._asked
            try:
                if self._advance():
                    self._done = asked
                self._problem, pause = None, 0.25
            except Exception as error:
                if self._problem is None:
                    logger.warning("The mirror %s is behind, and training goes on: %s", self.storage.location, error)
                self._problem = error
                time.sleep(pause)
                pause = min(2 * pause, 5.0)
            finally:
                self.in_use = ()

    def _advance(self) -> bool:
        """Send the most urgent checkpoint that is missing. Returns whether none was."""
        run, mirror = self._run.refresh(), self._copier.catalog.refresh()
        mirroring.require_one_history(run, mirror)
        there = mirroring.by_identity(mirror.entries())
        for entry in mirroring.worth_mirroring(run.entries(), run.policy()):
            if mirroring.identity(entry.record) not in there and entry.record.id not in self._settled:
                self.in_use = entry.sizes()
                try:
                    self._copier.copy(InRun(run.storage, entry), in_order=True)
                except DamagedError as error:
                    if entry is run.entries()[-1]:
                        raise
                    logger.warning("Not mirrored: %s", error)
                self._settled.add(entry.record.id)
                mirroring.follow_notes(run, mirror, removals=False)
                return False
        if run.entries():
            mirroring.follow_notes(run, mirror, removals=True)
        return True
