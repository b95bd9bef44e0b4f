"""What a place must offer to hold a run."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

Chunk = bytes | memoryview
Chunks = Callable[[], Iterable[Chunk]]
"""Gives a file's bytes, anew each time that an upload has to start over."""


class Stat(NamedTuple):
    size: int
    modified: float
    is_folder: bool


class Storage(Protocol):
    """Files under names such as `data/x`. Failures are `OSError`s; a missing file is `FileNotFoundError`."""

    location: str
    """As the user wrote it, for messages."""
    identity: str
    """The same for every spelling of one place."""
    remote: bool
    """Requests are slow but scale, so they are made larger and more at a time."""

    def prepare(self, folders: Sequence[str]) -> None:
        """Make the place ready for writing, with these folders, durably."""

    def names(self, folder: str) -> list[str]:
        """The names in a folder, or none if it does not exist."""

    def stat(self, name: str) -> Stat | None: ...

    def size(self, name: str) -> int: ...

    def read(self, name: str) -> bytes: ...

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill the buffers from consecutive bytes. Raises `EOFError` if the file ends first."""

    def write(self, name: str, chunks: Chunks, head: Callable[[], bytes] | None = None) -> None:
        """Create a file whose bytes are durable on return; its name is once its folder is synced.

        `head` gives the file's first bytes anew after the last chunk, for a header that depends on the rest.
        """

    def publish(self, name: str, data: bytes, temporary: str) -> bool:
        """Create a small file whole, and only if absent. Returns whether this call made it."""

    def put(self, name: str, chunks: Chunks, *, overwrite: bool) -> None:
        """Create or replace a file outside any run, whole and durably. May raise `FileExistsError`."""

    def link(self, name: str, source: "Storage", source_name: str) -> bool:
        """Give another place's file a name here without copying it. Returns False if that is impossible."""

    def sync(self, folder: str) -> None:
        """Make the folder's names durable."""

    def delete(self, name: str) -> None:
        """Delete a file if it exists."""

    def free_bytes(self) -> int | None: ...


def read_range(storage: Storage, name: str, offset: int, length: int) -> bytearray:
    buffer = bytearray(length)
    storage.read_into(name, offset, [memoryview(buffer)])
    return buffer


def size_if_present(storage: Storage, name: str) -> int | None:
    try:
        return storage.size(name)
    except FileNotFoundError:
        return None
