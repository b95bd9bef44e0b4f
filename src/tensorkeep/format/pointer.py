"""A small file that stands for a checkpoint of a run beside it, where a framework insists on a path of its own."""

import os
from typing import NamedTuple

import msgspec

from tensorkeep.format.seal import FORMAT, is_sealed, seal_json, unseal_json
from tensorkeep.storage.locations import Location, open_parent, write_small_file

RUN_NAME = "tensorkeep"
"""The name of the run that a framework's folder has beside its pointers."""
POINTER_IN_FOLDER = "checkpoint.tensorkeep"
_MOST_BYTES = 4096


class _Stored(msgspec.Struct, omit_defaults=True):
    format: int
    requires: list[str]
    run: str
    """Relative to the pointer's folder."""
    at: str
    id: str | None = None
    training: str | None = None


class Pointer(NamedTuple):
    """A pointer may have been copied to where `run` is another run, which `id` or `training` then shows.

    It has one of those only if it was written after its save was committed.
    """

    run: str
    at: str
    id: str | None = None
    """The id of the save. It is used where `at` is a step, which other saves may have too."""
    training: str | None = None
    """The id of the training. It is used where `at` is a pin that no other save has."""


def write_pointer(path: Location, run: str, at: str, *, id: str | None = None, training: str | None = None) -> None:
    write_small_file(path, seal_json(_Stored(FORMAT, [], run, at, id, training)), follow=False)


def read_pointer(path: Location) -> Pointer | None:
    """Read a pointer file, or the one inside a folder. Returns None for anything else."""
    storage, name = open_parent(path)
    stat = storage.stat(name) if storage.local_path(name) else None
    if stat and stat.is_folder and name != POINTER_IN_FOLDER:
        return read_pointer(os.path.join(path, POINTER_IN_FOLDER))
    if not stat or stat.is_folder or stat.size > _MOST_BYTES:
        return None
    data = storage.read(name)
    if not is_sealed(data):
        return None
    stored = unseal_json(data, _Stored, os.fspath(path))
    run = os.path.normpath(os.path.join(storage.identity, stored.run))
    return Pointer(run, stored.at, stored.id, stored.training)
