"""Find the run that a name means, and read its catalog."""

import os

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.in_flight import wait_for_saves
from tensorkeep.catalog.lost import find_lost
from tensorkeep.errors import NotFoundError
from tensorkeep.format.pointer import RUN_NAME
from tensorkeep.storage.interface import Storage
from tensorkeep.storage.locations import Location, open_storage, stat_of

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
    """The location, and what follows the `@`. A path that exists is not split, even if it has an `@`."""
    text = os.fspath(source)
    location, mark, at = text.rpartition("@")
    if not (location and mark) or "/" in at:
        return text, None
    is_bucket = "://" in location and "/" not in location.partition("://")[2]
    return (location, at) if is_bucket or not stat_of(text) else (text, None)


def run_locations(location: str) -> list[str]:
    """Where the run may be. A framework's output folder stands for the run in it."""
    return [location] if "://" in location else [location, os.path.join(location, RUN_NAME)]


def find_run(location: str) -> Catalog | None:
    for place in run_locations(location):
        catalog = run_at(place)
        if catalog:
            return catalog
    return None


def run_at(location: str) -> Catalog | None:
    storage = open_storage(location)
    wait_for_saves(storage)
    stat = stat_of(location)
    if stat is None or not stat.is_folder:
        return None
    catalog = read_catalog(storage)
    return catalog if catalog.highest or find_lost(catalog) else None


def open_run(location: str) -> Catalog:
    """For commands that take a run, which must exist."""
    if catalog := find_run(location):
        return catalog
    run, at = split_source(location)
    if at is not None:
        raise NotFoundError(f"{location} names one checkpoint, and this takes a whole run: {run}")
    if not stat_of(location):
        raise NotFoundError(f"{location} does not exist.")
    raise NotFoundError(f"{location} is not a run. `tensorkeep import` makes one from another tool's checkpoints.")
