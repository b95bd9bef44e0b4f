"""Ask about single checkpoints by the names of their files. A listing takes longer with every save; this does not."""

from tensorkeep.errors import DamagedError
from tensorkeep.format.names import DATA, record_path, removal_path
from tensorkeep.format.notes import Entry
from tensorkeep.format.record import Record, read_record
from tensorkeep.storage.interface import Storage, size_if_present


def has_record(storage: Storage, number: int) -> bool:
    return size_if_present(storage, record_path(number)) is not None


def has_data(storage: Storage, name: str) -> bool:
    return size_if_present(storage, f"{DATA}/{name}") is not None


def is_removed(storage: Storage, number: int) -> bool:
    return size_if_present(storage, removal_path(number)) is not None


def id_at(storage: Storage, number: int) -> str | None:
    """None if that record is missing or unreadable."""
    try:
        return read_record(storage, number).id
    except (FileNotFoundError, DamagedError):
        return None


def is_wiped(storage: Storage, record: Record) -> bool:
    """Whether the record's run has been deleted, and perhaps begun anew.

    If only the record or only its index is gone, the run is damaged instead.
    """
    assert record.index is not None
    return not has_data(storage, record.index.name) and id_at(storage, record.number) != record.id


def seems_thinned(storage: Storage, entry: Entry) -> bool:
    """Whether it lacks a file that thinning would delete. Only its notes can tell that from damage."""
    thin_to = entry.record.policy.thin_to
    if not thin_to:
        return False
    lasting = [part for part in entry.parts if part in thin_to or part not in entry.user_parts]
    droppable = entry.sizes().keys() - entry.record.sizes(lasting).keys()
    return not all(has_data(storage, name) for name in droppable)


def highest_from(storage: Storage, known: int) -> int:
    """The last of the records that follow `known`, found by doubling and halving. A lost record may end the search."""
    stride = 1
    while has_record(storage, known + stride):
        stride *= 2
    present, absent = known + stride // 2, known + stride
    while absent - present > 1:
        middle = (present + absent) // 2
        if has_record(storage, middle):
            present = middle
        else:
            absent = middle
    return present
