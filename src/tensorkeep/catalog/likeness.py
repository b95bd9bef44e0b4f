"""What a copy's record says, however its bytes get there."""

from collections.abc import Collection

import msgspec

from tensorkeep.catalog import annotate
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.notes import Entry
from tensorkeep.catalog.record import Origin, Record, is_reserved, store_metrics
from tensorkeep.storage.interface import Storage


def copied_parts(entry: Entry, wanted: Collection[str] | None) -> list[str]:
    return [part for part in entry.parts if wanted is None or part in wanted or is_reserved(part)]


def summary_of_copy(source: Storage, entry: Entry, target: Catalog, *, in_order: bool) -> tuple[Record, Record | None]:
    """The record but for its files, and the one that it continues.

    `in_order`: it keeps its place among the source's saves, as in a mirror. Otherwise it becomes the latest and, like
    any save of a lower step, abandons the later ones.
    """
    original = entry.record
    summary = msgspec.structs.replace(
        original,
        origin=original.origin or Origin(original.number, original.id, original.continues),
        metrics=store_metrics(entry.metrics),
        pin=next(iter(entry.pins), None),
        thinned=entry.thinned,
    )
    if in_order:
        return summary, None
    there = target.refresh().entries()
    summary = msgspec.structs.replace(summary, sequence=0, policy=target.policy() if there else original.policy)
    if source.identity == target.storage.identity:  # a rollback, which is a save of its own
        return msgspec.structs.replace(summary, origin=None, pin=None), original
    return summary, next((other.record for other in reversed(there) if other.record.step <= original.step), None)


def copy_further_pins(entry: Entry, copy: Record, target: Catalog) -> None:
    """A record has room for one."""
    for pin in entry.pins[1:] if copy.pin else ():
        annotate.pin(target, copy.number, pin)
