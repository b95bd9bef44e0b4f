"""Decide when work that lists a whole run may wait for a later save.

Records and notes are never deleted, so a listing takes longer with every save. Waiting risks nothing: a prune that
comes later still begins with a listing, and keeps more until then.
"""

import contextlib
import time
from collections.abc import Collection, Iterator

from tensorkeep.format.names import stem
from tensorkeep.format.record import Record
from tensorkeep.storage.interface import Storage

_RECORDS_PER_SAVE = 200
"""A run of n records is listed once in n // 200 saves, so that a save's share of the listing stays the same."""
_CHEAP_SHARE = 0.05
"""Work that takes less than this share of the time is not put off."""
_MOST_BYTES, _MOST_REMOTE_BYTES = 256 * 10**6, 4 * 10**9
"""Writing this much takes about as long as a long listing, or longer."""


def written_by(record: Record, parts: Collection[str] | None = None) -> int:
    """The bytes of the files that the save did not borrow, in these parts or in all."""
    own = stem(record.number, record.id)
    return sum(size for name, size in record.sizes(parts).items() if name.startswith(own))


class Pace:
    """Counts the saves, the bytes and the time since the work was last done."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._most_bytes = _MOST_REMOTE_BYTES if storage.traits.slow_requests else _MOST_BYTES
        self._saves = self._bytes = self._highest = 0
        self._cheap_from = 0.0
        """The time from which doing the work again keeps it below `_CHEAP_SHARE`."""

    def note_save(self, record: Record) -> None:
        self._saves += 1
        self._bytes += written_by(record)
        self._highest = record.number

    @property
    def is_due(self) -> bool:
        period = self._highest // _RECORDS_PER_SAVE
        if period <= 1 or self._saves >= period or not self.seconds_left:
            return True
        return self._bytes >= self._most_bytes or not self._has_room()

    @property
    def seconds_left(self) -> float:
        """Until the work is due even without a further save."""
        return max(0.0, self._cheap_from - time.monotonic())

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Surrounds the work, and times it. If the work fails, it stays due."""
        start, self._cheap_from = time.monotonic(), 0.0
        yield
        self._saves = self._bytes = 0
        self._cheap_from = start + (time.monotonic() - start) / _CHEAP_SHARE

    def _has_room(self) -> bool:
        try:
            free = self._storage.free_bytes()
        except OSError:
            return False
        return free is None or free > 2 * self._most_bytes
