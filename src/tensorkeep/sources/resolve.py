"""From the name of a source to what it means."""

import os
from collections.abc import Callable
from typing import TypeVar

from tensorkeep.blocks.singlefile import is_single_file
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.names import NOTES
from tensorkeep.catalog.pending import wait_for_saves
from tensorkeep.catalog.select import select
from tensorkeep.catalog.stored import run_fetcher, source_name
from tensorkeep.errors import CheckpointError, DamagedError, NotFoundError
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.stored import InFile, InRun, first_bytes
from tensorkeep.storage.interface import Storage
from tensorkeep.storage.locations import Location, open_parent, open_storage

Result = TypeVar("Result")
Source = TypeVar("Source", bound=Opened)

_ATTEMPTS = 10


def read_catalog(storage: Storage) -> Catalog:
    wait_for_saves(storage)
    catalog = Catalog(storage).refresh()
    # A listing can miss a save and then see the removal that followed it.
    for _ in range(_ATTEMPTS):
        highest = catalog.highest
        if catalog.entries() or catalog.refresh().highest == highest:
            break
    return catalog


def split_source(source: Location) -> tuple[str, str | None]:
    """The location, and what follows the `@`. A path that exists wins."""
    text = os.fspath(source)
    location, mark, at = text.rpartition("@")
    if not (location and mark) or "/" in at or os.path.exists(os.path.expanduser(text)):
        return text, None
    return location, at


def resolve(source: Location) -> Opened:
    location, at = split_source(source)
    storage = open_storage(location)
    wait_for_saves(storage)
    try:
        if os.path.isfile(storage.identity):
            if at is not None:
                raise NotFoundError(f"{location} is a file, with one checkpoint in it. Leave out '@{at}'.")
            return _open_file(location)
        if not os.path.exists(storage.identity):
            raise NotFoundError(f"{os.fspath(source)} does not exist.")
        return InRun(storage, select(read_catalog(storage), "latest" if at is None else at))
    except OSError as error:
        if isinstance(error, CheckpointError):
            raise
        raise CheckpointError(f"Could not read {location}: {error}") from error


def open_run(location: Location) -> Catalog:
    """For commands that take a run, which must exist."""
    catalog = None if os.path.isfile(location) else read_catalog(open_storage(location))
    if catalog is None or not catalog.highest:
        text, (run, at) = os.fspath(location), split_source(location)
        if at is not None:
            raise NotFoundError(f"{text} names one checkpoint, and this takes a whole run: {run}")
        cause = (
            "is a file, not a run"
            if catalog is None
            else "holds no checkpoint"
            if os.path.exists(text)
            else "does not exist"
        )
        raise NotFoundError(f"{text} {cause}.")
    return catalog


def resolve_all(source: Location) -> tuple[list[Opened], list[tuple[str, str]]]:
    """Every checkpoint of a run, or the one that the source names; and the unreadable ones, with the cause."""
    location, at = split_source(source)
    if at is not None or os.path.isfile(location):
        return [resolve(source)], []
    catalog = open_run(location)
    storage, fetcher = catalog.storage, run_fetcher(catalog.storage)
    unreadable = [(source_name(storage, number), str(error)) for number, error in catalog.unreadable.items()]
    unreadable += [
        (source_name(storage, entry.number), f"{NOTES}/{name} does not match its checksum")
        for entry in catalog.entries()
        for name, note in entry.notes.items()
        if note is None
    ]
    return [InRun(storage, entry, fetcher) for entry in catalog.entries()], unreadable


def _open_file(location: str) -> Opened:
    storage, name = open_parent(location)
    while True:
        first = first_bytes(storage, name)
        if not is_single_file(first):
            raise CheckpointError(f"{location} is {'not a tensorkeep file' if first else 'empty'}.")
        try:
            return InFile(storage, name, location, first)
        except (DamagedError, EOFError):
            if first_bytes(storage, name) == first:  # otherwise it was replaced while we read
                raise


def explained(opened: Source, read: Callable[[Source], Result]) -> Result:
    """Removed is not damaged."""
    try:
        return read(opened)
    except DamagedError as error:
        if opened.is_gone():
            raise GoneError(f"{opened.source} has been removed or replaced since it was opened.") from error
        raise


def read_source(source: "Location | Opened", read: Callable[[Opened], Result]) -> Result:
    """If the checkpoint goes while it is read, the name may mean another by now."""
    if isinstance(source, Opened):
        return explained(source, read)
    for _ in range(_ATTEMPTS):
        try:
            return explained(resolve(source), read)
        except GoneError:
            continue
    return explained(resolve(source), read)


class GoneError(NotFoundError):
    """A checkpoint was removed after it was found."""
