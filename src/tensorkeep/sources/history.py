"""The curves of a run, as its checkpoints store them."""

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.liveness import read_pages
from tensorkeep.format.activity import Page
from tensorkeep.format.notes import Entry
from tensorkeep.format.record import HISTORY_PART, Record
from tensorkeep.sources.removal import GoneError, read_unless_gone
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.failures import attempting

Curves = dict[str, tuple[list[int], list[float]]]
"""The steps and the values of each metric."""

ROW = struct.Struct("<Iqd")
_ROW_FIELDS = [("name", "<u4"), ("step", "<i8"), ("value", "<f8")]
_FULL_CHUNK = 1 << 20
"""A chunk of this many bytes is never merged with another."""


class History:
    """Logged values as packed rows. Chunks never change, so a save borrows them like any other bytes."""

    def __init__(self, names: Iterable[str] = (), chunks: Iterable[bytes] = ()) -> None:
        self.numbers = {name: number for number, name in enumerate(names)}
        self.chunks = list(chunks)
        self.tail = bytearray()
        """The rows that have been added since the last save."""

    def add(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.tail += ROW.pack(self.numbers.setdefault(name, len(self.numbers)), step, value)

    def extend(self, curves: Curves) -> None:
        for name, (steps, values) in curves.items():
            number = self.numbers.setdefault(name, len(self.numbers))
            self.tail += b"".join([ROW.pack(number, step, value) for step, value in zip(steps, values, strict=True)])

    def to_part(self) -> dict[str, object]:
        if self.tail:
            self.chunks.append(bytes(self.tail))
            self.tail = bytearray()
        # Merging chunks of like size keeps them few, and writes a row only a few times in all.
        while len(self.chunks) > 1 and len(self.chunks[-2]) < min(_FULL_CHUNK, 2 * len(self.chunks[-1])):
            self.chunks[-2:] = [b"".join(self.chunks[-2:])]
        return {"names": tuple(self.numbers), "chunks": tuple(self.chunks)}

    def rows_from(self, step: int, *, tail_only: bool = False) -> list[tuple[int, str, float]]:
        """The step, name and value of each row at or past a step."""
        names = list(self.numbers)
        rows = _rows([self.tail] if tail_only else [*self.chunks, self.tail])
        return [(at, names[number], value) for number, at, value in rows[rows["step"] >= step].tolist()]

    def drop_after(self, step: int) -> None:
        tables = [_rows([chunk]) for chunk in self.chunks]
        kept = [rows[rows["step"] <= step].tobytes() for rows in tables]
        self.chunks = [chunk for chunk in kept if chunk]

    def curves(self) -> Curves:
        """Each curve, sorted by step. If a step was logged twice, the later value wins."""
        import numpy as np

        rows = _rows([*self.chunks, self.tail])
        rows = rows[np.lexsort((rows["step"], rows["name"]))]
        last = np.ones(len(rows), bool)
        last[:-1] = (np.diff(rows["step"]) != 0) | (np.diff(rows["name"]) != 0)
        rows = rows[last]
        by_name = np.split(rows, np.searchsorted(rows["name"], range(1, len(self.numbers))))
        return {
            name: (curve["step"].tolist(), curve["value"].tolist())
            for name, curve in zip(self.numbers, by_name, strict=False)
            if len(curve)
        }


def _rows(chunks: Iterable[bytes | bytearray]) -> Any:
    import numpy as np

    return np.frombuffer(b"".join(chunks), _ROW_FIELDS)


def rows_after(packed: bytes, step: int) -> bytes:
    rows = _rows([packed])
    return bytes(rows[rows["step"] > step].tobytes())


def last_step_in(packed: bytes) -> int:
    return int(_rows([packed])["step"].max())


def stored_history(opened: InRun) -> History:
    """What was logged up to the checkpoint's step, and the metrics that were added to it after its save."""
    part = opened.decoder().load(opened.reserved(HISTORY_PART)) or {"names": (), "chunks": ()}
    history, step = History(part["names"], part["chunks"]), opened.entry.record.step
    history.drop_after(step)
    logged = {name: value for _, name, value in history.rows_from(step)}
    history.add(step, {name: value for name, value in opened.metrics.items() if logged.get(name, math.nan) != value})
    return history


def run_curves(catalog: Catalog) -> Curves:
    """The latest checkpoint's history, with later scores of it and its ancestors, and what was logged since."""
    history, latest = History(), None
    with attempting(f"read the curves of {catalog.storage.location}"):
        pages = read_pages(catalog.storage)
    while latest is None and (entries := catalog.entries()):
        entry = _last_of_current_line(entries, pages)
        try:
            history, latest = read_unless_gone(InRun(catalog.storage, entry), stored_history), entry.record
        except GoneError:
            catalog.refresh()
    if latest:
        add_late_metrics(history, catalog, latest)
    # The saves of the latest step, of which a framework may make several, can have been in flight at a page's writing.
    last_saves = [entry.record for entry in entries if latest and entry.record.step == latest.step]
    origins = {save for record in last_saves for save in (record.save_id, record.continues)} or {None}
    for page in pages:
        if page.after in origins:
            history.extend(History(page.names, [rows_after(page.rows, latest.step if latest else -1)]).curves())
    return history.curves()


def _last_of_current_line(entries: Sequence[Entry], pages: Sequence[Page]) -> Entry:
    """The latest, unless a job has trained on from an earlier one and not saved yet."""
    starts = {page.after for page in pages if page.instead_of == entries[-1].record.save_id}
    return next((entry for entry in reversed(entries) if entry.record.save_id in starts), entries[-1])


def add_late_metrics(history: History, catalog: Catalog, latest: Record) -> None:
    for entry in catalog.annotated_entries():
        if entry.record.sequence <= latest.sequence and not latest.abandons(entry.record):
            history.add(entry.record.step, entry.metrics)
