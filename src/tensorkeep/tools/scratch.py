"""Temporary files for an output that cannot be written in one pass."""

import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tensorkeep.blocks.payload import WINDOW
from tensorkeep.storage.failures import attempting, put_file
from tensorkeep.storage.interface import Chunk, Storage


def _scratch_folder(out: str) -> Path | None:
    """The system's temporary folder may be small, so a local output is put together on its own disk."""
    if "://" in out:
        return None
    path = Path(os.path.realpath(os.path.expanduser(out)))
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def scratch_file(out: str) -> io.BufferedRandom:
    with attempting(f"write {out}"):
        return tempfile.TemporaryFile(dir=_scratch_folder(out))


def put_scratch(file: io.BufferedIOBase, storage: Storage, name: str) -> None:
    """Copy the file to its destination, atomically."""

    def chunks() -> Iterator[Chunk]:
        file.seek(0)
        while chunk := file.read(WINDOW):
            yield chunk

    put_file(storage, name, chunks, file.seek(0, os.SEEK_END))
