"""A run's checkpoints as a table: for pandas, and for printing."""

import datetime
from typing import Any

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.lost import Losses, find_losses
from tensorkeep.catalog.select import marks_of, parse_best
from tensorkeep.catalog.stored import source_name
from tensorkeep.format.notes import Entry
from tensorkeep.messages import format_size
from tensorkeep.saving.saver import Saver
from tensorkeep.sources.display import MAX_METRICS, Section, TextTable, format_time, read_in_time
from tensorkeep.storage.patience import impatient

_MAX_DAMAGE = 3


def table_rows(catalog: Catalog, best: str | None) -> list[dict[str, Any]]:
    """`best` is the run's argument, if it has one."""
    rows = []
    for entry, marks in _marks(catalog, best, find_losses(catalog)).items():
        facts = {
            "time": _time_of(entry),
            "nbytes": entry.nbytes,
            "marks": marks,
            "pins": list(entry.pins),
            "source": source_name(catalog.storage, entry.number),
        }
        row: dict[str, Any] = {"step": entry.record.step, **facts}
        for name, value in entry.metrics.items():
            row[f"metric {name}" if name in row else name] = value
        rows.append(row)
    return rows


def overview(saver: Saver) -> list[Section]:
    """It does not wait for a save in flight, which may take minutes."""
    notes = ["A save is under way."] if saver.is_busy else []
    storage, best = impatient(saver.job.storage), saver.policy.best
    return [*read_in_time(lambda: _sections(Catalog(storage).refresh(), best)), *notes]


def _sections(catalog: Catalog, best: str | None) -> list[Section]:
    losses = find_losses(catalog)
    damage = [f"#{number} is damaged: {cause}" for number, cause in losses.causes().items()]
    if len(damage) > _MAX_DAMAGE:
        damage = [*damage[:_MAX_DAMAGE], "`tensorkeep verify` lists more damage."]
    marked = _marks(catalog, best, losses)
    if not marked:
        return [*damage] if damage else ["It has no checkpoints."]

    metrics = list(dict.fromkeys(name for entry in marked for name in entry.metrics))
    best = best or catalog.policy().best
    if best:
        best_metric, _ = parse_best(best)
        metrics.sort(key=lambda name: name != best_metric)
    metrics = metrics[:MAX_METRICS]
    rows = []
    for entry, marks in marked.items():
        scores = [f"{entry.metrics[name]:.5g}" if name in entry.metrics else "" for name in metrics]
        notes = ", ".join([*marks, *(f"pinned {pin}" for pin in entry.pins)])
        saved, size = format_time(_time_of(entry)), format_size(entry.nbytes)
        rows.append([f"#{entry.number}", str(entry.record.step), saved, *scores, size, notes])
    sections: list[Section] = [TextTable(["#", "step", "saved", *metrics, "size", ""], rows), *damage]
    winners = [entry for entry, marks in marked.items() if "best" in marks]
    if winners:  # A long table may leave its row out.
        sections.append(f"The best by {best} is step {winners[0].record.step}.")
    return sections


def _marks(catalog: Catalog, best: str | None, losses: Losses) -> dict[Entry, list[str]]:
    """Without the mark "pinned", since pins are shown by their names."""
    marked = marks_of(catalog.entries(), best or catalog.policy().best, losses.files)
    return {entry: [mark for mark in marks if mark != "pinned"] for entry, marks in marked.items()}


def _time_of(entry: Entry) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(entry.record.time, datetime.timezone.utc)
