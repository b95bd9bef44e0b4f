"""Bring back from the mirror what a resume lacks."""

import logging

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.notes import Entry
from tensorkeep.catalog.select import select
from tensorkeep.errors import CheckpointError, DamagedError, NotFoundError
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.failures import UnreachableError
from tensorkeep.storage.interface import Storage
from tensorkeep.storage.locations import open_storage
from tensorkeep.transfer import mirroring
from tensorkeep.transfer.copy import Copier
from tensorkeep.writing.writer import Writer

logger = logging.getLogger("tensorkeep")

_BRIEF = 5.0
"""The seconds that a resume waits for a mirror that it can do without."""


class Recovery:
    """For one resume. What it copies are new saves of the run."""

    def __init__(self, mirror: Storage, writer: Writer) -> None:
        self._mirror, self._writer = mirror, writer
        self._catalog: Catalog | None = None
        self._tried: set[int] = set()
        self.notices: list[str] = []

    def fetch(self, sound: list[Entry], at: str | None) -> bool:
        """Copy one checkpoint that is better than the run's sound ones. Returns whether there was one."""
        run = self._writer.committer.catalog
        if (mirror := self._listing(run, needed=not sound)) is None:
            return False
        for entry in self._candidates(run, mirror, sound, at):
            self._tried.add(entry.number)
            was_empty = not run.entries()
            if self._copy(entry):
                places = run.storage.location, entry.record.step, self._mirror.location
                logger.warning("%s takes step %d from its mirror, %s.", *places)
                # The best and the pins as well, or retention would begin again without them.
                for other in mirroring.worth_mirroring(mirror.entries(), mirror.policy()) if was_empty else ():
                    if other.number not in self._tried and other.order < entry.order:
                        self._tried.add(other.number)
                        self._copy(other)
                return True
        if not sound and not run.entries() and (self._tried or mirror.unreadable):
            raise DamagedError(f"The run is gone, and no checkpoint of its mirror is whole:\n{' '.join(self.notices)}")
        return False

    def _candidates(self, run: Catalog, mirror: Catalog, sound: list[Entry], at: str | None) -> list[Entry]:
        entries = [
            entry for entry in mirror.entries() if not sound or entry.record.sequence > sound[-1].record.sequence
        ]
        if at is not None:
            try:
                entries = [] if sound or at.startswith("#") else [select(mirror, at)]
            except NotFoundError:
                entries = []
        usable = (entry for entry in reversed(entries) if not entry.thinned and entry.number not in self._tried)
        return [entry for entry in usable if not mirroring.is_removed_from(run, entry.record)]

    def _copy(self, entry: Entry) -> bool:
        try:
            Copier(self._writer, link=False).copy(InRun(self._mirror, entry), in_order=True)
        except DamagedError as error:
            self.notices.append(str(error))
            return False
        return True

    def _listing(self, run: Catalog, *, needed: bool) -> Catalog | None:
        if self._catalog is None:
            storage = self._mirror if needed or not self._mirror.remote else open_storage(self._mirror.location, _BRIEF)
            try:
                self._catalog = Catalog(storage).refresh()
            except CheckpointError as error:
                if needed or not isinstance(cause := error.__cause__, UnreachableError):
                    raise
                self.notices.append(f"The mirror {storage.location} cannot be reached, so it is not compared: {cause}")
                return None
            mirroring.require_one_history(run, self._catalog)
        return self._catalog
