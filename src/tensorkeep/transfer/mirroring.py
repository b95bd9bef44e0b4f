"""Keep a run and its mirror in step. A copy is known by its save's id and sequence, whatever its number."""

import contextlib
from collections.abc import Iterable

from tensorkeep.catalog import annotate
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.prune import prune
from tensorkeep.catalog.retention import milestones
from tensorkeep.catalog.select import ranked
from tensorkeep.errors import ConflictError, DamagedError
from tensorkeep.format.notes import Entry
from tensorkeep.format.record import Policy, Record, read_record, store_metrics

Identity = tuple[str, int]


def identity(record: Record) -> Identity:
    return record.save_id, record.sequence


def by_identity(entries: Iterable[Entry]) -> dict[Identity, Entry]:
    return {identity(entry.record): entry for entry in entries}


def is_removed_from(catalog: Catalog, record: Record) -> bool:
    """Whether the checkpoint that `record` copies has been removed where it was first saved."""
    if record.origin is None or record.origin.number not in catalog.removed:
        return False
    with contextlib.suppress(FileNotFoundError, DamagedError):
        return identity(read_record(catalog.storage, record.origin.number)) == identity(record)
    return False


def has_held(catalog: Catalog, record: Record) -> bool:
    if identity(record) in by_identity(catalog.entries()) or is_removed_from(catalog, record):
        return True
    unknown = record.origin is not None and record.origin.number in catalog.unreadable
    return unknown or identity(record) in by_identity(catalog.removed_entries())


def require_one_history(run: Catalog, mirror: Catalog) -> None:
    """The one that is behind must be at a save that the other has held."""
    if not (run.entries() and mirror.entries()):
        return
    ours, theirs = run.entries()[-1].record, mirror.entries()[-1].record
    if not (has_held(run, theirs) or (theirs.sequence > ours.sequence and has_held(mirror, ours))):
        raise ConflictError(
            f"{run.storage.location} (at step {ours.step}) and its mirror "
            f"{mirror.storage.location} (at step {theirs.step}) "
            "have diverged: each holds saves that the other never did. Move the local folder away to go on from the "
            "mirror, or name a new mirror to go on from the local one."
        )


def worth_mirroring(entries: list[Entry], policy: Policy) -> list[Entry]:
    """Most urgent first."""
    whole = [entry for entry in entries if not entry.thinned]
    finite = [entry for entry in whole if entry.record.finite]
    marked = set(milestones(entries, policy.keep_every)) if policy.keep_every else set()
    lasting = [entry for entry in reversed(entries) if entry.pins or entry in marked]
    best = ranked(entries, policy.best)[: policy.keep_best]
    return list(dict.fromkeys([*whole[-1:], *entries[-1:], *best, *finite[-1:], *lasting]))


def follow_notes(run: Catalog, mirror: Catalog, *, removals: bool) -> None:
    """Repeat pins and late metrics in the mirror, and prune it. Removals wait until their successors are there."""
    ours = by_identity(run.entries())
    for copy in mirror.refresh().entries():
        if (entry := ours.get(identity(copy.record))) is None:
            if removals and not copy.pins and is_removed_from(run, copy.record):
                annotate.remove(mirror, copy.number)
            continue
        if not store_metrics(entry.metrics).items() <= store_metrics(copy.metrics).items():
            annotate.add_metrics(mirror, copy.number, entry.metrics)
        for pin in set(entry.pins) - set(copy.pins):
            annotate.pin(mirror, copy.number, pin)
        # Only those that the run has taken away: one may have been put on the mirror itself.
        unpinned = {note.unpin for note in entry.notes.values() if note}
        for pin in set(copy.pins).difference(entry.pins) & unpinned:
            annotate.unpin(mirror, copy.number, pin)
    prune(mirror, run.policy())
