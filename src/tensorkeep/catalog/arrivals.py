"""Find the checkpoints that a run has gained since it was last looked at."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tensorkeep.catalog.by_name import has_record, highest_from, id_at, is_removed
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.in_flight import wait_for_saves
from tensorkeep.catalog.lost import record_damage
from tensorkeep.errors import DamagedError, FallbackWarning, warn
from tensorkeep.format.notes import Entry, combine
from tensorkeep.format.record import read_record
from tensorkeep.storage.interface import Storage

_MOST_BY_NAME = 64
"""More records than this are found by one listing."""
_GAPS = (1, 2, 3, 4, 8, 16, 64, 256, 1024)
"""How many records may be lost before the next one that exists. Each search tries one of these, in turn."""


class Found(NamedTuple):
    entries: list[Entry]
    """Oldest first."""
    is_from_start: bool = False
    """These are all that the run holds, since it is seen for the first time or has been replaced."""


class Arrivals:
    """A writer commits only at the highest record plus one, so the next record can be asked for by its name.

    Notes cannot, so an entry that is found in that way is as it was saved.
    """

    def __init__(self, places: Sequence[Storage], *, latest_only: bool) -> None:
        """The run is in the first of the `places` that has records. With `latest_only`, older ones may be left out."""
        self._places, self._latest_only = places, latest_only
        self.catalog = Catalog(places[0])
        """As of the last listing."""
        self._seen = 0
        """The highest number that has been dealt with."""
        self._seen_id: str | None = None
        """The id in that record. A run that is deleted and begun anew has another there."""
        self._gaps = itertools.cycle(_GAPS)

    def poll(self) -> Found:
        """Ask for the next record by its name. That is one request, unless there is such a record."""
        if not self._seen:
            return self.relist() if self._has_record(1) else Found([])
        highest = highest_from(self.catalog.storage, self._seen)
        if highest == self._seen:
            return Found([])
        return self._read_down_from(highest) or self.relist()

    def search(self, *, exhaustive: bool = False) -> Found:
        """Poll, and spend two more requests on why nothing comes: the run may be replaced, or its next record lost."""
        found = self.poll()
        if found.entries:
            return found
        gap = next(self._gaps)
        if exhaustive or self._is_replaced() or self._has_record(self._seen + gap + 1):
            return self.relist()
        return found

    def relist(self) -> Found:
        """List the run. This misses nothing, but takes longer with every save."""
        seen = 0 if self._is_replaced() else self._seen
        catalog = self.catalog.refresh() if seen else self._find_run()
        damage = record_damage(catalog)
        # If the highest record cannot be read, it may be half written, and is left for the next poll.
        highest = catalog.highest if catalog.head else max(catalog.highest - 1, seen)
        highest_id = catalog.head.id if catalog.head else id_at(catalog.storage, highest)
        self.catalog, self._seen, self._seen_id = catalog, highest, highest_id
        entries = [entry for entry in catalog.entries() if entry.number > seen]
        for number, cause in damage.items():
            if seen < number <= highest:
                warn(FallbackWarning(f"A checkpoint is passed over: {cause}."))
        return Found(entries, is_from_start=not seen)

    def _read_down_from(self, highest: int) -> Found | None:
        """Read the new records by name, newest first. Returns None if the run must be listed instead."""
        storage, numbers = self.catalog.storage, range(highest, self._seen, -1)
        if len(numbers) > _MOST_BY_NAME and not self._latest_only:
            return None
        records = []
        for number in numbers[:_MOST_BY_NAME]:
            try:
                record = read_record(storage, number)
            except (FileNotFoundError, DamagedError):
                # Without hard links, a record can be seen half written.
                return Found([]) if len(numbers) == 1 else None
            records.append(record)
            # This is the latest checkpoint, unless it is void, removed, or a copy, which may be of an older save.
            if self._latest_only and not (record.origin or record.void or is_removed(storage, number)):
                break
        else:
            if len(records) < len(numbers):  # The latest checkpoint is not among those that were read.
                return None
        if self._is_replaced():
            return None
        self._seen, self._seen_id = highest, records[0].id
        entries = [combine(record, {}) for record in records if not record.void]
        return Found(sorted(entries, key=lambda entry: entry.order))

    def _find_run(self) -> Catalog:
        for place in self._places:
            wait_for_saves(place)
            catalog = Catalog(place).refresh()
            if catalog.highest:
                break
        return catalog

    def _has_record(self, number: int) -> bool:
        places = [self.catalog.storage] if self._seen else self._places
        return any(has_record(place, number) for place in places)

    def _is_replaced(self) -> bool:
        return self._seen > 0 and id_at(self.catalog.storage, self._seen) != self._seen_id
