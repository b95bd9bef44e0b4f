"""Rebuild lost or unreadable records and notes, from their spare copies or from a mirror."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import msgspec

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.lost import damaged_spares, find_lost
from tensorkeep.catalog.settle_lost import skip_removed
from tensorkeep.catalog.stored import run_fetcher
from tensorkeep.copies.comparison import Comparison, has_held
from tensorkeep.copies.reconciling import newer_in, repeat_notes
from tensorkeep.copies.repair.donors import read_if_possible, used_blocks
from tensorkeep.errors import DamagedError
from tensorkeep.format.index import DataFile, moved_blocks
from tensorkeep.format.names import (
    DATA,
    DATA_NAME,
    FOLDERS,
    NOTES,
    RECORDS,
    SPARE,
    number_of,
    random_id,
    record_path,
    spare_note_path,
    stem,
    temporary_path,
)
from tensorkeep.format.notes import Entry
from tensorkeep.format.record import Origin, Record, read_record
from tensorkeep.format.seal import hexdigest, seal_json
from tensorkeep.storage.interface import Storage, size_if_present

_REBUILT_FILES = 9_000_000
"""Files that a rebuilt record needs anew are numbered from here, above those of any rank."""


def restore_from_spares(run: Catalog) -> list[str]:
    """Returns the paths of the records, notes and spare copies that were put back."""
    storage, restored = run.storage, []
    data_names = storage.names(DATA)
    lost = find_lost(run.refresh(), data_names)
    for name in sorted(data_names, reverse=True):
        number = number_of(name, DATA_NAME) or 0
        if name.endswith(SPARE) and (number in lost or number in run.unreadable):
            with contextlib.suppress(DamagedError, FileNotFoundError):
                if _publish(run, read_record(storage, number, f"{DATA}/{name}")):
                    restored.append(record_path(number))
    sound_copies = {
        f"{NOTES}/{name}": spare_note_path(name) for entry in run.refresh().entries() for name in entry.spared
    }
    sound_copies |= {spare: original for _, spare, original in damaged_spares(run)}
    for path, sound in sound_copies.items():
        storage.prepare(FOLDERS)
        storage.put(path, partial(_whole_file, storage, sound), overwrite=True)
    return [*restored, *sound_copies]


def _whole_file(storage: Storage, path: str) -> list[bytes]:
    return [storage.read(path)]


def rebuild_records(run: Catalog, copies: Sequence[Catalog]) -> list[Record]:
    """Returns the rebuilt records, whose files may still need mending."""
    data_names = run.storage.names(DATA)
    lost = find_lost(run.refresh(), data_names)
    files: dict[int, list[str]] = defaultdict(list)
    for name in data_names:
        files[number_of(name, DATA_NAME) or 0].append(name)
    # Files at the next number are those of an unfinished save, unless the mirror has that very save.
    missing = {number for number in files if number in lost or number == run.highest + 1} | run.unreadable.keys()
    if not (lost or missing):
        return []
    rebuilt = []
    for mirror in copies:
        if Comparison(run, mirror).are_related():
            # Newest first: if only the newest record were left missing, it would look like an unfinished save.
            for copy in filter(_keeps_its_place, reversed(mirror.entries())):
                first_number = _first_number(copy.record)
                candidates = missing | {first_number} if first_number in lost else missing
                record = _rebuild(run, mirror.storage, copy, candidates - run.removed, files)
                if record:
                    rebuilt.append(record)
    skip_removed(run)
    return rebuilt


def _first_number(copy: Record) -> int:
    """The number that the save had in the run that made it."""
    return copy.origin.number if copy.origin else copy.number


def _keeps_its_place(copy: Entry) -> bool:
    """Whether the copy still says which save it continued. One that `cp` made the latest of its target does not."""
    record = copy.record
    return record.origin is None or (
        record.continues == record.origin.continues and record.sequence >= record.origin.number
    )


def _rebuild(
    run: Catalog, mirror: Storage, copy: Entry, numbers: set[int], files: dict[int, list[str]]
) -> Record | None:
    """Rebuild whichever of these numbers belonged to the copy's save, if any."""
    for number in sorted(numbers):
        if number in run.numbers and number not in run.unreadable:
            continue
        record = _as_it_was(run, copy.record, number, files.get(number, []))
        if record is None:
            continue
        record = _with_sound_parts(run, _with_own_files(run, record, files), mirror, copy)
        if _publish(run, record):
            entry = run.refresh().entry(number)
            if entry:
                repeat_notes(run, entry, copy, newer_in(copy, entry))
            return record
    return None


def _as_it_was(run: Catalog, copy: Record, number: int, own_files: list[str]) -> Record | None:
    """The copy's record as the run had it under this number, or None if the number belonged to another save."""
    if number == _first_number(copy):
        # With nothing left under the number, nothing of another save can be taken for this one's.
        is_vacant = not own_files and not run.has_notes(number) and not has_held(run, copy)
        if is_vacant or _are_files_of(copy, own_files):
            return msgspec.structs.replace(copy, number=number, id=copy.save_id, origin=None, backup=False)
    for name in own_files:
        if _is_index_of(run.storage, name, copy) and not has_held(run, copy):  # The run's record was a copy too.
            known_digits = name.removesuffix(".index").partition("-")[2]
            origin = copy.origin or Origin(copy.number, copy.id, copy.continues)
            return msgspec.structs.replace(
                copy, number=number, id=known_digits + random_id()[8:], origin=origin, backup=False
            )
    return None


def _are_files_of(copy: Record, names: list[str]) -> bool:
    return any(name.startswith(stem(_first_number(copy), copy.save_id)) for name in names)


def _is_index_of(storage: Storage, name: str, record: Record) -> bool:
    index = record.index
    if index is None or not name.endswith(".index"):
        return False
    root = read_if_possible(storage, name, index.root, index.size - index.root)
    return root is not None and hexdigest(root) == index.hash


def _with_own_files(run: Catalog, record: Record, files: dict[int, list[str]]) -> Record:
    """Give the files the names that they have in the run. One that the run lacks gets a new name."""
    assert record.index
    own_stem = stem(record.number, record.id)
    newest_first = [name for n in sorted(files, reverse=True) if 0 < n <= record.number for name in sorted(files[n])]
    sizes = {name: size_if_present(run.storage, f"{DATA}/{name}") for name in newest_first}
    named = []
    for position, file in enumerate(record.files):
        same_size = [name for name in newest_first if sizes[name] == file.size]
        found = next((name for name in same_size if _has_header_of(run.storage, name, file)), None)
        named.append(file.renamed(found or f"{own_stem}-{_REBUILT_FILES + position}.safetensors"))
    index = msgspec.structs.replace(record.index, name=f"{own_stem}.index")
    return msgspec.structs.replace(record, index=index, files=named)


def _with_sound_parts(run: Catalog, record: Record, mirror: Storage, copy: Entry) -> Record:
    """A part that the mirror has thinned away is left out, unless the run still has all its blocks."""
    homes, parts = dict(zip(copy.record.files, record.files, strict=True)), dict(record.parts)
    for name in record.parts.keys() - set(copy.parts):
        blocks = used_blocks(mirror, copy.record, [name])
        if blocks is None or run_fetcher(run.storage).check(moved_blocks(blocks, homes).values()):
            del parts[name]
    return msgspec.structs.replace(record, parts=parts, thinned=record.thinned or len(parts) < len(record.parts))


def _has_header_of(storage: Storage, name: str, file: DataFile) -> bool:
    header = read_if_possible(storage, name, 0, file.header)
    return header is not None and hexdigest(header) == file.hash


def _publish(run: Catalog, record: Record) -> bool:
    """Returns False if a writer has taken the number meanwhile."""
    storage, name, data = run.storage, record_path(record.number), seal_json(record)
    storage.prepare(FOLDERS)
    if record.number in run.unreadable:
        storage.put(name, lambda: [data], overwrite=True)
        return True
    is_new = storage.publish(name, data, temporary_path(record.number, random_id()))
    storage.sync(RECORDS)
    return is_new
