"""From a path or URL to its storage."""

import os

from tensorkeep.errors import CheckpointError
from tensorkeep.storage.interface import Stat, Storage
from tensorkeep.storage.local import LocalFolder

Location = str | os.PathLike[str]


def open_storage(location: Location) -> Storage:
    """Touches nothing: the place need not exist yet."""
    text = os.fspath(location)
    if not text:
        raise ValueError("The location is empty. Name a folder, such as 'runs/first'.")
    if "://" in text:
        raise CheckpointError(f"{text} is a URL. Name a local folder.")
    return LocalFolder(text)


def open_parent(location: Location, *, follow: bool = True) -> tuple[Storage, str]:
    """The storage that holds a file, and the file's name in it. `follow` goes to the target of a symbolic link."""
    path = os.path.expanduser(location)
    folder, name = os.path.split(os.path.realpath(path) if follow else os.path.abspath(path))
    return open_storage(folder), name


def stat_of(location: Location) -> Stat | None:
    storage, name = open_parent(location)
    return storage.stat(name)
