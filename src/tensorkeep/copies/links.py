"""The hard links between a run's data files and the model folders beside it."""

import contextlib
import os
from pathlib import Path

from tensorkeep.format.pointer import POINTER_IN_FOLDER, RUN_NAME
from tensorkeep.storage.interface import Storage
from tensorkeep.storage.local import replace
from tensorkeep.storage.locations import open_storage


def link_read_only(source: Path, target: Path) -> bool:
    """Make `target` a hard link to `source`, and return whether that was possible.

    The file becomes read-only, since a change under one of its names would be a change under all.
    """
    temporary = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
    try:
        os.link(source, temporary)
    except OSError:
        return False
    try:
        replace(temporary, target)
    finally:
        with contextlib.suppress(OSError):  # It stays if the target was this very file.
            temporary.unlink()
    if os.name == "posix":  # Windows could not delete it afterwards.
        with contextlib.suppress(OSError):
            target.chmod(target.stat().st_mode & ~0o222)
    return True


def relink_folders(run: Storage, name: str, replaced: tuple[int, int] | None) -> list[str]:
    """Point the folders' links to the `replaced` inode at the run's new file `name`. Returns those links."""
    place = Path(run.local_path("") or "")
    if place.name != RUN_NAME:
        return []
    relinked = []
    for pointer in sorted(place.parent.glob(f"*/{POINTER_IN_FOLDER}")):
        for file in sorted(pointer.parent.rglob("*.safetensors")):
            with contextlib.suppress(FileNotFoundError):  # The trainer may be removing the folder.
                found = file.lstat()
                if (found.st_dev, found.st_ino) == replaced and link_read_only(place / name, file):
                    open_storage(file.parent).sync("")
                    relinked.append(str(file))
    return relinked
