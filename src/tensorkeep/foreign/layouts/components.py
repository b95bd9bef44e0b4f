"""A folder with one archive for each module, named for it, and a `config`."""

import functools
from typing import Any

from tensorkeep.foreign.array_files import as_tensors
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.layouts.configs import settings_in
from tensorkeep.foreign.layouts.layout import ForeignCheckpoint, Layout, Piece
from tensorkeep.foreign.open_file import FileValue


def read_components(folder: Folder) -> Layout | None:
    names = folder.names()
    if all(name.isdigit() for name in names):  # These are steps, and not the names of modules.
        return None
    candidates = [name for name in names if "." not in name and name != "config" and folder.is_file(name)]
    if not any(map(folder.is_checkpoint, candidates)):
        return None
    # A file too short to show its format counts as a member, so that it is reported as damaged. A README does not.
    members = [name for name in candidates if folder.is_checkpoint(name) or len(folder.data(name)) < 4]
    pieces = [Piece(name, functools.partial(_read_component, folder, name)) for name in members]
    found = ForeignCheckpoint(folder.label, pieces, max(map(folder.modified, members)))
    if "config" in names:
        found.config = functools.partial(_read_config, folder)
    return Layout([found], ignored=[name for name in names if name not in (*members, "config")])


def _read_component(folder: Folder, name: str) -> FileValue:
    read = folder.read(name)
    return FileValue(as_tensors(read.value), read.files)


def _read_config(folder: Folder) -> Any:
    if folder.is_checkpoint("config"):
        return settings_in(folder.read("config").value, folder.place("config"))
    return folder.json("config")
