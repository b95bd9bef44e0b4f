"""Act on a retention policy."""

from collections.abc import Collection

import msgspec

from tensorkeep.catalog.annotate import write_note, write_removal
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.retention import Verdict, judge
from tensorkeep.catalog.sweep import delete_garbage, garbage, settle, total_size
from tensorkeep.format.names import FOLDERS, NOTES
from tensorkeep.format.notes import Note
from tensorkeep.format.record import Policy


def prune(
    catalog: Catalog, policy: Policy, spare: Collection[str] = (), at_most: int | None = None
) -> tuple[Verdict, int]:
    """Returns what was decided, and the bytes freed. Files in `spare` are left to a later sweep."""
    settle(catalog)
    verdict = judge(catalog.entries(), policy, at_most)
    try:
        _write_removals(catalog, verdict)
    except FileNotFoundError:  # A copy of the run may lack the empty folder.
        catalog.storage.prepare(FOLDERS)
        _write_removals(catalog, verdict)
    freed = delete_garbage(catalog, spare)
    # Thinning comes second, since its notes need room that a full disk may not have had until now.
    if verdict.thinned:
        for entry, parts in verdict.thinned.items():
            write_note(catalog.storage, entry.number, Note(drop=parts))
        settle(catalog)
        freed += delete_garbage(catalog, spare)
    return verdict, freed


def rehearse_prune(catalog: Catalog, policy: Policy) -> tuple[Verdict, int]:
    """What `prune` would return. Nothing is changed."""
    verdict = judge(catalog.entries(), policy)
    left = []
    for entry in verdict.kept:
        dropped = verdict.thinned.get(entry, ())
        left.append(msgspec.structs.replace(entry, parts=[part for part in entry.parts if part not in dropped]))
    return verdict, total_size(catalog, garbage(catalog, left))


def _write_removals(catalog: Catalog, verdict: Verdict) -> None:
    for entry in verdict.removed:
        write_removal(catalog.storage, entry.number)
        catalog.learn_removal(entry.number)
    if verdict.removed:
        catalog.storage.sync(NOTES)
