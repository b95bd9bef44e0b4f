"""The temporary folder that Accelerate's hooks write and read. Rank 0 stores its files.

Hooks expect one folder for all ranks: usually the main process writes, and all read. So ranks that see the same
temporary directory share one folder. The rank that made it is its owner, and sends or receives its files for them all.
Every function here is collective over `team`, the ranks of the run.
"""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tensorkeep.errors import CheckpointError, StateWarning, warn
from tensorkeep.integrations.kit import Team, from_leader
from tensorkeep.messages import choices

Files = dict[str, bytes | None]
"""By path within the folder. A subfolder is None."""


class HookFolder(NamedTuple):
    path: Path
    is_mine: bool
    """Whether this rank made it, and so acts for all ranks that share it."""


def _wait_for_all(team: Team) -> None:
    from_leader(team, lambda: None)


@contextlib.contextmanager
def hook_folder(team: Team) -> Iterator[HookFolder]:
    name = from_leader(team, lambda: f"tensorkeep-hooks-{uuid.uuid4().hex}")
    path = Path(tempfile.gettempdir(), name)
    try:
        path.mkdir(mode=0o700)
        is_mine = True
    except FileExistsError:
        is_mine = False
    try:
        yield HookFolder(path, is_mine)
        _wait_for_all(team)
    finally:
        if is_mine:
            shutil.rmtree(path, ignore_errors=True)


def gather_files(team: Team, folder: HookFolder) -> Files:
    """Rank 0 gets what all ranks have written. The others get nothing."""
    _wait_for_all(team)
    own = _read(folder.path) if folder.is_mine else {}
    return team.exchange(own, _joined_for_rank_0)


def spread_files(team: Team, folder: HookFolder, files: Files) -> None:
    """Put rank 0's `files` into every rank's folder. They travel one by one, so that no other rank holds them all."""
    for name in from_leader(team, lambda: list(files)):
        data = _sent_to_owners(team, folder, files.get(name))
        if folder.is_mine:
            _write(folder.path, name, data)
    _wait_for_all(team)


def _sent_to_owners(team: Team, folder: HookFolder, data: bytes | None) -> bytes | None:
    return team.exchange(folder.is_mine, lambda owns: [data if mine else None for mine in owns])


def _read(folder: Path) -> Files:
    files: Files = {}
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        for name in sorted(subfolders + names):
            path = Path(parent, name)
            files[path.relative_to(folder).as_posix()] = None if path.is_dir() else path.read_bytes()
    return files


def _joined_for_rank_0(folders: list[Files]) -> list[Files]:
    joined: Files = {}
    differing = set()
    for files in folders:
        for name, data in files.items():
            if joined.setdefault(name, data) != data:
                differing.add(name)
    if differing:
        warn(
            StateWarning(
                f"The save hooks wrote {choices(sorted(differing))} differently on several machines, and only one "
                "version is saved. Put the process index into the name of a file that belongs to one rank."
            )
        )
    return [joined] + [{} for _ in folders[1:]]


def _write(folder: Path, name: str, data: bytes | None) -> None:
    path = folder / name
    if not path.resolve().is_relative_to(folder.resolve()):
        raise CheckpointError(f"The checkpoint names a hook's file {name!r}, which lies outside of the hooks' folder.")
    if data is None:
        path.mkdir(parents=True, exist_ok=True)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
