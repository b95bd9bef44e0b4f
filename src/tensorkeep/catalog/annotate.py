"""Write notes: pins, late metrics and removals. Any process may do so, even while another is saving."""

import contextlib
from collections.abc import Mapping

import msgspec

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.select import check_pin_name, select
from tensorkeep.catalog.stored import source_name
from tensorkeep.catalog.sweep import sweep
from tensorkeep.errors import ConflictError, NotFoundError
from tensorkeep.format.names import FOLDERS, NOTES, RECORDS, random_id, record_path, removal_path, temporary_path
from tensorkeep.format.notes import RECORD, Entry, Note, pins_by_holder, unpin_marker
from tensorkeep.format.record import store_metrics
from tensorkeep.format.seal import seal_json
from tensorkeep.messages import choices
from tensorkeep.storage.failures import is_full
from tensorkeep.storage.interface import Storage

_ATTEMPTS = 10


def write_note(storage: Storage, number: int, note: Note) -> None:
    for attempts_left in reversed(range(_ATTEMPTS)):
        note_id = random_id()
        try:
            storage.publish(
                f"{NOTES}/{number:08d}-{note_id[:16]}.note", seal_json(note), temporary_path(number, note_id)
            )
            break
        except FileNotFoundError:  # A sweep took the temporary file, or a copy of the run lacks the empty folder.
            if not attempts_left:
                raise
            storage.prepare(FOLDERS)
    storage.sync(NOTES)


def write_removal(storage: Storage, number: int) -> None:
    """The caller syncs the folder, as the sweep does before it acts on this."""
    _write_marker(storage, number, removal_path(number))


def _write_marker(storage: Storage, number: int, name: str) -> None:
    """Make a file whose name says everything. It takes no space, so that a full disk can be freed."""
    try:
        storage.publish(name, b"", "")
    except OSError as error:
        # Even an empty file needs an inode, and a second name for the record does not.
        if not (is_full(error) and storage.link(name, storage, record_path(number))):
            raise


def remove(catalog: Catalog, number: int) -> None:
    catalog.storage.prepare(FOLDERS)
    # If a power cut took the record and its number were used again, the note would remove another checkpoint.
    catalog.storage.sync(RECORDS)
    write_removal(catalog.storage, number)
    catalog.storage.sync(NOTES)


def remove_by_hand(catalog: Catalog, number: int) -> None:
    """Remove a checkpoint at the user's request.

    In a run with a mirror, a note first says so, which makes the other folders of its training remove it too. On a
    full disk that note is left out.
    """
    entry = catalog.entry(number)
    if entry and (entry.record.mirrored or entry.record.origin):
        with contextlib.suppress(OSError):
            write_note(catalog.storage, number, Note(deleted=True))
    remove(catalog, number)


def require_unpinned(catalog: Catalog, entry: Entry) -> Entry:
    if entry.pins:
        source = source_name(catalog.storage, entry.number)
        raise ConflictError(f"{source} is pinned as {choices(entry.pins)}. Unpin it first, if it is to go.")
    return entry


def delete(catalog: Catalog, number: int) -> None:
    require_unpinned(catalog, select(catalog.refresh(), f"#{number}"))
    remove_by_hand(catalog, number)
    sweep(catalog)


def _current(catalog: Catalog, number: int) -> Entry:
    entry = select(catalog.refresh(), f"#{number}")
    catalog.storage.sync(RECORDS)  # The record must be durable before a note on it is, as in `remove`.
    return entry


def pin(catalog: Catalog, number: int, name: str) -> None:
    check_pin_name(name)
    # The note is written even if the checkpoint has this pin, since that pin's note may not be durable yet.
    write_note(catalog.storage, number, superseding(_current(catalog, number), Note(pin=name)))
    # A prune that began before the note is not bound by it, and may have removed the checkpoint.
    select(catalog.refresh(), f"#{number}")


def unpin(catalog: Catalog, number: int, name: str) -> None:
    storage, entry = catalog.storage, _current(catalog, number)
    if name not in entry.pins:
        raise NotFoundError(f"{source_name(storage, number)} has no pin {name!r}. Its pins: {choices(entry.pins)}.")
    try:
        write_note(storage, number, superseding(entry, Note(unpin=name)))
    except OSError as error:
        if not is_full(error):
            raise
        for holder, held in pins_by_holder(entry.record, entry.notes).items():
            if held == name:
                _write_marker(storage, number, f"{NOTES}/{unpin_marker(number, holder)}")
        storage.sync(NOTES)


def add_metrics(catalog: Catalog, number: int, metrics: Mapping[str, float]) -> None:
    write_note(catalog.storage, number, superseding(_current(catalog, number), Note(metrics=store_metrics(metrics))))


def superseding(entry: Entry, note: Note) -> Note:
    """Make the note the last word on its subjects. Unless it has a revision, it gets the next one."""
    earlier = sorted({file for subject in note.subjects for file in entry.notes_on(subject)})
    revision = note.revision
    if revision is None:
        revision = max(map(entry.revision, note.subjects), default=0) + 1
    return msgspec.structs.replace(note, supersedes=[RECORD, *earlier], revision=revision)
