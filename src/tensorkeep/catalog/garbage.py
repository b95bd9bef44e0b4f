"""The sweep: the only code that deletes committed data."""

import logging
from collections.abc import Iterable

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.format.names import DATA, DATA_NAME, NOTES, RECORDS, number_of, stem
from tensorkeep.format.notes import Entry
from tensorkeep.storage.failures import delete_if_possible
from tensorkeep.storage.interface import size_if_present

logger = logging.getLogger("tensorkeep")

_told_of_refusal: set[str] = set()
"""The runs for which a file that cannot be deleted has been logged. That is done once for each."""


def settle(catalog: Catalog) -> None:
    """List, then sync what was listed: a power cut must not take back a record or note that was acted on."""
    catalog.refresh()
    catalog.storage.sync(RECORDS)
    catalog.storage.sync(NOTES)


def protected_up_to(catalog: Catalog) -> int:
    """The number up to which no file may be deleted, since a missing or unreadable record may name any of them."""
    if catalog.head is None:
        return catalog.highest
    unknown = set(catalog.unreadable)
    if len(catalog.numbers) < catalog.highest:
        missing = catalog.highest
        while missing in catalog.numbers or missing in catalog.removed:
            missing -= 1
        unknown.add(missing)
    return max(unknown, default=0)


def collectable_numbers(catalog: Catalog) -> range:
    """Files above the highest record may belong to a save that is under way."""
    return range(protected_up_to(catalog) + 1, catalog.highest + 1)


def files_on_loan(catalog: Catalog) -> set[str]:
    """The next save may be borrowing from the highest record, whatever the notes say of that checkpoint."""
    return {*catalog.head.sizes(), catalog.head.spare_name} if catalog.head else set()


def garbage(catalog: Catalog, entries: Iterable[Entry], data_names: Iterable[str]) -> list[str]:
    """Those of the data files that nothing would need if these were the checkpoints."""
    needed = files_on_loan(catalog)
    for entry in entries:
        needed.update(entry.sizes(), [entry.record.spare_name])
    collectable = collectable_numbers(catalog)
    unneeded = sorted(set(data_names) - needed)
    return [name for name in unneeded if (number_of(name, DATA_NAME) or 0) in collectable]


def _contested_numbers(catalog: Catalog, names: Iterable[str]) -> set[int]:
    """Those of the checkpoints under whose number another save has written one of these files."""
    found = ((name, catalog.entry(number_of(name, DATA_NAME) or 0)) for name in names)
    return {entry.number for name, entry in found if entry and not name.startswith(stem(entry.number, entry.record.id))}


def total_size(catalog: Catalog, names: Iterable[str]) -> int:
    return sum(size_if_present(catalog.storage, f"{DATA}/{name}") or 0 for name in names)


def collect_garbage(catalog: Catalog) -> int:
    """Delete what no checkpoint needs. Returns the bytes freed."""
    settle(catalog)
    return delete_garbage(catalog, catalog.storage.names(DATA))


def delete_garbage(catalog: Catalog, data_names: Iterable[str]) -> int:
    """Returns the bytes freed. Every record and note that the catalog knows must be durable, as after `settle`."""
    freed = 0
    names = garbage(catalog, catalog.entries(), data_names)
    if not catalog.confirm(_contested_numbers(catalog, names)):
        return freed
    for name in names:
        size = total_size(catalog, [name])
        refusal = delete_if_possible(catalog.storage, f"{DATA}/{name}")
        if refusal is None:
            freed += size
        elif catalog.storage.identity not in _told_of_refusal:
            _told_of_refusal.add(catalog.storage.identity)
            logger.warning(
                "%s/%s/%s is no longer needed, but cannot be deleted: %s. Each later prune tries such files again.",
                catalog.storage.location,
                DATA,
                name,
                refusal,
            )
    return freed
