"""Bring back from the mirror what a resume lacks."""

import logging

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.select import fallback_order, select
from tensorkeep.errors import CheckpointError, DamagedError, NotFoundError
from tensorkeep.format.notes import Entry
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

    def fetch(self, local: Entry | None, at: str | None) -> bool:
        """Copy one checkpoint that is better than the run's own candidate. Returns whether there was one."""
        run = self._writer.committer.catalog
        mirror = self._listing(run, needed=local is None)
        if mirror is None:
            return False
        was_empty = not run.entries()
        for entry in self._candidates(run, mirror, local, at):
            if self._copy(entry):
                places = run.storage.location, entry.record.step, self._mirror.location
                logger.warning("%s takes step %d from its mirror, %s.", *places)
                if was_empty:
                    self._copy_earlier(mirror, entry)
                return True
        if local is None and was_empty and (self._tried or mirror.unreadable):
            raise DamagedError(f"The run is gone, and no checkpoint of its mirror is whole:\n{' '.join(self.notices)}")
        return False

    def _candidates(self, run: Catalog, mirror: Catalog, local: Entry | None, at: str | None) -> list[Entry]:
        entries = fallback_order(mirror.entries())
        if at is not None:
            if local or at.startswith("#"):  # Numbers are each run's own.
                return []
            try:
                entries = fallback_order([select(mirror, at)])
            except NotFoundError:
                return []
        elif local:
            entries = [entry for entry in entries if entry.record.sequence > local.record.sequence]
        return [e for e in entries if e.number not in self._tried and not mirroring.is_removed_from(run, e.record)]

    def _copy_earlier(self, mirror: Catalog, resumed: Entry) -> None:
        """The best and the pinned checkpoints come back too, or retention would begin again without them."""
        for entry in mirroring.worth_mirroring(mirror.entries(), mirror.policy()):
            if entry.number not in self._tried and entry.order < resumed.order:
                self._copy(entry)

    def _copy(self, entry: Entry) -> bool:
        self._tried.add(entry.number)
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
                cause = error.__cause__
                if needed or not isinstance(cause, UnreachableError):
                    raise
                self.notices.append(f"The mirror {storage.location} cannot be reached, so it is not compared: {cause}")
                return None
            mirroring.require_one_history(run, self._catalog)
        return self._catalog
