"""A folder with one archive for each module, named for it, and a `config`."""

import functools
from typing import Any

from tensorkeep.foreign.array_files import as_tensors
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.layouts.found import Found, Layout, Piece
from tensorkeep.foreign.lazy import loaded
from tensorkeep.values.classes import Opaque


def read_components(folder: Folder) -> Layout | None:
    names = folder.names()
    members = [name for name in names if "." not in name and name != "config" and folder.is_file(name)]
    if not any(map(folder.is_checkpoint, members)):
        return None
    # A cut member must be an error, but a README beside them is none.
    members = [name for name in members if folder.is_checkpoint(name) or len(folder.data(name)) < 4]
    pieces = [Piece(name, functools.partial(_component, folder, name)) for name in members]
    found = Found(folder.label, pieces, max(map(folder.modified, members)))
    if "config" in names:
        place = folder.place("config")
        found.config = lambda: (
            settings_in(folder.read("config"), place) if folder.is_checkpoint("config") else folder.json("config")
        )
    return Layout([found], ignored=[name for name in names if name not in (*members, "config")])


def _component(folder: Folder, name: str) -> Any:
    return as_tensors(folder.read(name))


def is_old_config(value: Any) -> bool:
    return isinstance(value, Opaque) and isinstance(value.fields.get("memo"), list)


def settings_in(value: Any, place: str) -> Any:
    """A pickled config object's settings. `memo` lists them, where it exists."""
    if is_old_config(value):
        value = {name: value.fields[name] for name in value.memo if isinstance(name, str) and name in value.fields}
    elif isinstance(value, Opaque):
        value = value.fields.get("__entries__", value.fields)
    return loaded(value, place)
