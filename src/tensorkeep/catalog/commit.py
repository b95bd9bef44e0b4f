"""Take the next number, and commit a record under it."""

import contextlib
import time

import msgspec

from tensorkeep.blocks.seal import seal_json
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.names import (
    DATA,
    DATA_NAME,
    FOLDERS,
    RECORDS,
    number_of,
    random_id,
    record_path,
    stem,
    temporary_path,
)
from tensorkeep.catalog.record import Record, read_record
from tensorkeep.catalog.sweep import sweep
from tensorkeep.errors import ConflictError, DamagedError
from tensorkeep.storage.interface import Storage, size_if_present

_UNREADABLE = "unreadable"


class Ticket(msgspec.Struct, frozen=True):
    """A save that has begun."""

    number: int
    id: str
    sequence: int
    previous: Record | None
    """The one record whose files it may borrow."""

    @property
    def stem(self) -> str:
        return stem(self.number, self.id)


class Committer:
    """A run's one writer."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.catalog = Catalog(storage)
        self._highest: int | None = None
        self._head: Record | None = None
        self._sequence = 0
        self._surveyed = False
        self._unsure: dict[str, int] = {}  # saves whose commit failed, and may have happened all the same

    def take_over(self) -> Catalog:
        """Accept the run as it is now. From here on, a record by anyone else is a conflict."""
        self._surveyed = False
        self._highest = self.catalog.refresh().highest
        return self.catalog

    def begin(self) -> Ticket:
        if not self._surveyed:
            self._survey()
        elif self._head and self._head.index:
            landmarks = record_path(self._head.number), f"{DATA}/{self._head.index.name}"
            present = [size_if_present(self.storage, name) is not None for name in landmarks]
            if not all(present):  # a scratch disk's purge may have taken the folders too
                self.storage.prepare(FOLDERS)
                self._head = self._head if present[0] else None
        return self._ticket()

    def commit(self, ticket: Ticket, record: Record) -> Record:
        """The data files, and their folder, must have been synced."""
        record = msgspec.structs.replace(
            record, number=ticket.number, id=ticket.id, sequence=record.sequence or ticket.sequence
        )
        self._surveyed = False
        self._unsure[ticket.id] = ticket.number
        try:
            temporary = temporary_path(ticket.number, ticket.id)
            created = self.storage.publish(record_path(ticket.number), seal_json(record), temporary)
        except OSError:
            # A remote store may have done it and lost the reply. A local error may be a failed sync, which is final.
            holder = self._holder(ticket.number)
            if holder is None or (holder in (ticket.id, _UNREADABLE) and not self.storage.remote):
                raise
            created = False
        if not created and self._holder(ticket.number) != ticket.id:
            raise self._conflict(ticket.number)
        self.storage.sync(RECORDS)
        self._unsure.clear()
        self._highest, self._head, self._surveyed = record.number, record, True
        self._sequence = max(self._sequence, record.sequence)
        return record

    def explain(self, ticket: Ticket) -> None:
        """Raise the conflict behind a failed write, if there is one: the other writer's sweep takes our files."""
        with contextlib.suppress(OSError):
            if self._holder(ticket.number) is not None:
                raise self._conflict(ticket.number)

    def _ticket(self) -> Ticket:
        number = (self._highest or 0) + 1
        return Ticket(number, random_id(), max(number, self._sequence + 1), self._head)

    def _survey(self) -> None:
        self.storage.prepare(FOLDERS)
        catalog = self.catalog.refresh()
        overtaken = self._highest is not None and catalog.highest > self._highest
        own = catalog.head.id in self._unsure if catalog.head else catalog.highest in self._unsure.values()
        if overtaken and not own:
            raise self._conflict(catalog.highest)
        self._highest, self._head, self._sequence = catalog.highest, catalog.head, catalog.last_sequence
        ticket = self._ticket()
        if any(number_of(name, DATA_NAME) == ticket.number for name in self.storage.names(DATA)):
            # Whoever left these may be alive. Taking the number settles that, and lets the sweep have them.
            base = ticket.previous or Record(step=0, time=0)
            changes = {"void": True, "time": time.time(), "parts": {}, "metrics": {}, "pin": None, "origin": None}
            self.commit(ticket, msgspec.structs.replace(base, sequence=max(self._sequence, 1), **changes))
            sweep(catalog)
        self._surveyed = True

    def _holder(self, number: int) -> str | None:
        try:
            return read_record(self.storage, number).id
        except FileNotFoundError:
            return None
        except DamagedError:
            return _UNREADABLE

    def _conflict(self, number: int) -> ConflictError:
        return ConflictError(
            f"Another writer has saved #{number} into {self.storage.location}, and a run has one writer. "
            "Stop the other and call resume(), or give this one a folder of its own."
        )


def discard(storage: Storage, ticket: Ticket) -> None:
    """Delete the files of a save that never tried to commit. What this misses, a sweep takes."""
    with contextlib.suppress(OSError):
        for name in storage.names(DATA):
            if name.startswith(ticket.stem):
                storage.delete(f"{DATA}/{name}")


def continuing(record: Record, parent: Record | None, sequence: int) -> Record:
    """Make `record` the successor of `parent`, or a new beginning, abandoning whatever was saved between."""
    if record.sequence:  # a copy that keeps its place among its source's saves
        return record
    first = parent.sequence + 1 if parent else 1
    abandoned = [*(parent.abandoned if parent else ()), *[(first, sequence - 1)] * (first < sequence)]
    return msgspec.structs.replace(record, continues=parent.save_id if parent else None, abandoned=abandoned)
