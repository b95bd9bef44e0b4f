"""Notes: what is said of a checkpoint after its commit."""

from collections.abc import Mapping

import msgspec

from tensorkeep.blocks.seal import FORMAT
from tensorkeep.catalog.record import Record, StoredMetric, is_reserved

RECORD = "record"
"""Stands in `supersedes` for the record's own pin."""


class Note(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    requires: list[str] = []
    supersedes: list[str] = []
    pin: str | None = None
    unpin: str | None = None
    metrics: dict[str, StoredMetric] = {}
    drop: list[str] = []
    """Parts that are removed, for good."""


class Entry(msgspec.Struct, eq=False):
    """A checkpoint as its record and notes together describe it."""

    record: Record
    notes: dict[str, Note | None]
    """By file name; None where a note cannot be read."""
    metrics: dict[str, float]
    pins: list[str]
    parts: list[str]

    @property
    def number(self) -> int:
        return self.record.number

    @property
    def order(self) -> tuple[int, int]:
        return self.record.sequence, self.record.number

    @property
    def thinned(self) -> bool:
        return self.record.thinned or len(self.parts) < len(self.record.parts)

    @property
    def protected(self) -> bool:
        """An unreadable note may be a pin."""
        return None in self.notes.values()

    @property
    def user_parts(self) -> list[str]:
        return [part for part in self.parts if not is_reserved(part)]

    @property
    def nbytes(self) -> int:
        return sum(self.record.parts[part].nbytes for part in self.user_parts)

    def sizes(self) -> dict[str, int]:
        return self.record.sizes(self.parts)


def combine(record: Record, notes: Mapping[str, Note | None]) -> Entry:
    """A note overrides those that it names, for what it speaks of. Between strangers the later name wins."""
    readable = {name: note for name, note in sorted(notes.items()) if note}
    metrics, pins = dict(record.metrics), {RECORD: record.pin}
    overridden = {(old, metric) for note in readable.values() for old in note.supersedes for metric in note.metrics}
    unpinned = {(old, note.unpin) for note in readable.values() for old in note.supersedes}
    for name, note in readable.items():
        metrics.update((metric, value) for metric, value in note.metrics.items() if (name, metric) not in overridden)
        pins[name] = note.pin
    dropped = {part for note in readable.values() for part in note.drop}
    return Entry(
        record,
        dict(notes),
        {name: float(value) for name, value in metrics.items()},
        sorted({pin for name, pin in pins.items() if pin and (name, pin) not in unpinned}),
        [part for part in record.parts if part not in dropped],
    )
