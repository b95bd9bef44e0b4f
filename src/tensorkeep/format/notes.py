"""Notes: what is said of a checkpoint after its commit."""

from collections.abc import Mapping

import msgspec

from tensorkeep.format.record import Record, StoredMetric, is_reserved
from tensorkeep.format.seal import FORMAT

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
    readable = {name: note for name, note in sorted(notes.items()) if note}
    dropped = {part for note in readable.values() for part in note.drop}
    parts = [part for part in record.parts if part not in dropped]
    return Entry(record, dict(notes), _metrics(record, readable), _pins(record, readable), parts)


def _metrics(record: Record, notes: Mapping[str, Note]) -> dict[str, float]:
    """If neither of two notes supersedes the other, the one whose file name sorts last wins."""
    superseded = {(file, metric) for note in notes.values() for file in note.supersedes for metric in note.metrics}
    metrics = dict(record.metrics)
    for file, note in notes.items():
        for metric, value in note.metrics.items():
            if (file, metric) not in superseded:
                metrics[metric] = value
    return {metric: float(value) for metric, value in metrics.items()}


def _pins(record: Record, notes: Mapping[str, Note]) -> list[str]:
    """An unpin cancels its pin only in the notes that it names, so a later pin of that name stands."""
    pins = {RECORD: record.pin} | {file: note.pin for file, note in notes.items()}
    cancelled = {(file, note.unpin) for note in notes.values() for file in note.supersedes}
    return sorted({pin for file, pin in pins.items() if pin and (file, pin) not in cancelled})
