"""What a run holds, read from its records and notes alone."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from tensorkeep.blocks.parallel import IO_THREADS, in_parallel
from tensorkeep.errors import DamagedError
from tensorkeep.format.names import (
    NOTE_NAME,
    NOTES,
    RECORD_NAME,
    RECORDS,
    SPARE,
    SPARE_NOTE_NAME,
    number_of,
    removal_path,
    spare_note_path,
)
from tensorkeep.format.notes import UNPINNED, Entry, Note, combine, with_unpin_markers
from tensorkeep.format.record import Policy, Record, read_record
from tensorkeep.format.seal import unseal_json
from tensorkeep.storage.failures import attempting
from tensorkeep.storage.interface import Storage

Result = TypeVar("Result")


class Catalog:
    """Records and notes never change, so `refresh` reads only those that are new. For one thread at a time."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._forget()

    def _forget(self) -> None:
        self.highest = 0
        """The highest number that has a record."""
        self.head: Record | None = None
        """The highest record, removed or not, if it can be read."""
        self.last_sequence = 0
        """The highest sequence in any record that was read."""
        self.highest_noted = 0
        """The highest number that has a note, whether or not it has a record."""
        self.numbers: set[int] = set()
        """Those of all records, including the void, removed and unreadable ones."""
        self.removed: set[int] = set()
        self.half_removed: dict[int, str] = {}
        """The checkpoints that only a note has removed so far, with the name of that note."""
        self.unreadable: dict[int, DamagedError] = {}
        self._record_names: set[str] = set()
        self._note_names: set[str] = set()
        self._notes: dict[int, set[str]] = defaultdict(set)
        self._entries: dict[int, Entry] = {}
        self._removed_entries: dict[int, Entry | DamagedError] = {}
        self._stale: set[int] = set()
        """The numbers whose record and notes are to be read."""

    def refresh(self) -> "Catalog":
        with attempting(f"read the run {self.storage.location}"):
            # Records first: a removal that is seen then never outruns the record that made it safe.
            records = set(self.storage.names(RECORDS))
            notes = set(self.storage.names(NOTES))
            self._forget_removal_notes(notes)
            if not (self._record_names <= records and self._note_names <= notes):
                self._forget()
            self._learn(records - self._record_names, notes - self._note_names)
            self._record_names, self._note_names = records, notes
            self._read_stale()
        return self

    def confirm(self, numbers: Iterable[int]) -> bool:
        """Whether these checkpoints still have the records that were read. If not, the whole run is read again.

        A folder that was emptied and then filled from its mirror has other records under the same names.
        """
        try:
            if all(read_record(self.storage, number).id == self._entries[number].record.id for number in numbers):
                return True
        except (DamagedError, OSError):
            pass
        self._forget()
        self.refresh()
        return False

    def entries(self) -> list[Entry]:
        """The checkpoints, oldest first."""
        return sorted(self._entries.values(), key=lambda entry: entry.order)

    def entries_up_to(self, record: Record | None) -> list[Entry]:
        return [entry for entry in self.entries() if record and entry.record.sequence <= record.sequence]

    def latest(self) -> Entry | None:
        return max(self._entries.values(), key=lambda entry: entry.order, default=None)

    def entry(self, number: int) -> Entry | None:
        return self._entries.get(number)

    def removed_entries(self, *, only_annotated: bool = False) -> list[Entry]:
        """Reads the records of removed checkpoints, which `refresh` does not. Each is read once."""
        return self._read_removed(set(self._notes) if only_annotated else self.removed)

    def removed_entry(self, number: int) -> Entry | None:
        found = self._read_removed({number})
        return found[0] if found else None

    def annotated_entries(self) -> list[Entry]:
        """The checkpoints that have notes, removed or not."""
        kept = [entry for entry in self._entries.values() if entry.notes]
        return sorted(kept + self.removed_entries(only_annotated=True), key=lambda entry: entry.number)

    def has_notes(self, number: int) -> bool:
        return number in self._notes

    def has_spare(self, note: str) -> bool:
        return note + SPARE in self._record_names

    def learn_removal(self, number: int) -> None:
        """For a removal that the caller has just written, to spare a listing."""
        self.removed.add(number)
        self._entries.pop(number, None)
        self.half_removed.pop(number, None)

    def policy(self) -> Policy:
        """The retention policy that the newest save stored."""
        latest = self.latest()
        if latest:
            return latest.record.policy
        return self.head.policy if self.head else Policy()

    def _read_removed(self, numbers: set[int]) -> list[Entry]:
        numbers = numbers & self.removed & self.numbers
        unread = sorted(numbers.difference(self._removed_entries))
        self._removed_entries.update(zip(unread, self._map(self._read, unread), strict=True))
        found = [self._removed_entries[number] for number in sorted(numbers)]
        return [entry for entry in found if isinstance(entry, Entry) and not entry.record.void]

    def _forget_removal_notes(self, listed: set[str]) -> None:
        """These are the only notes that are ever deleted, which is no reason to read the whole run again."""
        for name in self._note_names - listed:
            number = number_of(name, NOTE_NAME) or 0
            if removal_path(number).partition("/")[2] in listed and not self.has_spare(name):
                self._note_names.discard(name)
                self._notes[number].discard(name)
                if not self._notes[number]:
                    del self._notes[number]

    def _learn(self, record_names: set[str], note_names: set[str]) -> None:
        for name in record_names:
            number = number_of(name, RECORD_NAME)
            if number:
                self.numbers.add(number)
                self._stale.add(number)
                self.highest = max(self.highest, number)
            elif SPARE_NOTE_NAME.fullmatch(name):
                note_names.add(name.removesuffix(SPARE))
        for name in note_names:
            number = number_of(name, NOTE_NAME)
            if number:
                self._stale.add(number)
                self._removed_entries.pop(number, None)
                self.highest_noted = max(self.highest_noted, number)
                if name.endswith(".removed"):
                    self.learn_removal(number)
                else:
                    self._notes[number].add(name)

    def _read_stale(self) -> None:
        for number in self._stale & self.removed:
            self._entries.pop(number, None)
            self.unreadable.pop(number, None)
        wanted = [n for n in self._stale & self.numbers if n not in self.removed or n == self.highest]
        found = self._map(self._read, wanted)
        self._stale = set()
        for number, entry in zip(wanted, found, strict=True):
            self._accept(number, entry)

    def _accept(self, number: int, entry: Entry | DamagedError) -> None:
        if number == self.highest:
            self.head = entry.record if isinstance(entry, Entry) else None
        # Without hard links a file can be seen half written, so what was unreadable is read again next time.
        if isinstance(entry, DamagedError) or entry.protected or entry.spared:
            self._stale.add(number)
        if isinstance(entry, DamagedError):
            self._entries.pop(number, None)
            if number not in self.removed:
                self.unreadable[number] = entry
            return
        self.unreadable.pop(number, None)
        self.last_sequence = max(self.last_sequence, entry.record.sequence)
        if entry.record.void or number in self.removed:
            return
        removal = next((name for name, note in entry.notes.items() if note and note.removal), None)
        if removal:
            self.learn_removal(number)
            self.half_removed[number] = removal
        else:
            self._entries[number] = entry

    def _read(self, number: int) -> Entry | DamagedError:
        known = self._entries.get(number)
        try:
            record = known.record if known else read_record(self.storage, number)
        except DamagedError as error:
            return error.with_traceback(None)
        names = sorted(self._notes.get(number, ()))
        notes = {name: self._read_note(f"{NOTES}/{name}") for name in names if not name.endswith(UNPINNED)}
        spares = {name: self._read_note(spare_note_path(name)) for name, note in notes.items() if note is None}
        entry = combine(record, with_unpin_markers(record, notes | spares, names))
        entry.spared = [name for name, note in spares.items() if note]
        return entry

    def _read_note(self, path: str) -> Note | None:
        try:
            return unseal_json(self.storage.read(path), Note, f"{self.storage.location}/{path}")
        except (DamagedError, FileNotFoundError):
            return None

    def _map(self, read: Callable[[int], Result], numbers: Sequence[int]) -> list[Result]:
        return in_parallel(read, numbers, 2 * IO_THREADS if self.storage.traits.slow_requests else 1)
