"""Keep a new run from starting over in a folder that holds another tool's checkpoints, which it would then hide."""

import os
import posixpath
import re
from pathlib import Path
from typing import NamedTuple

from tensorkeep.errors import CheckpointError, ConflictError, UsageWarning
from tensorkeep.format.names import CHECKPOINT_SUFFIXES, FOLDERS, GENERIC_TORCH_SUFFIXES, RECORD_NAME, RECORDS
from tensorkeep.format.pointer import RUN_NAME
from tensorkeep.format.tree import is_optimizer, walk
from tensorkeep.messages import choices, command_line
from tensorkeep.sources.runs import run_at
from tensorkeep.storage.interface import Storage

_STEP_IN_NAME = re.compile(r"(step|epoch|iter|ckpt|checkpoint|model)[a-z]*[-_=.]?[0-9]", re.IGNORECASE)


class _Occupant(NamedTuple):
    source: str
    """The name by which `start_from=` takes the newest checkpoint."""
    step: int | None
    description: str
    command: str = "import"
    """The one that makes a run of it elsewhere."""


def require_vacant(storage: Storage) -> list[Warning]:
    """For a resume that has found nothing. Files of mere weights may be an input, and only get a warning."""
    occupant = _occupant(storage)
    if occupant:
        raise _refusal(storage, occupant, "start at step 0")
    weights = [name for name in sorted(storage.names("")) if name.endswith(CHECKPOINT_SUFFIXES)]
    if not weights:
        return []
    return [
        UsageWarning(
            f"{storage.location} starts at step 0, although it holds {choices(weights, 4)}. To go on from such a file, "
            "name it in resume(start_from=...)."
        )
    ]


def require_nothing_hidden(storage: Storage, source: str) -> None:
    """For a run that starts from a branch's source. That may be one of the checkpoints in its folder."""
    folder = storage.local_path("")
    is_inside = Path(os.path.realpath(source)).is_relative_to(folder) if folder else source.startswith(storage.location)
    occupant = None if is_inside else _occupant(storage)
    if occupant:
        raise _refusal(storage, occupant, f"start from {source}")


def require_not_behind(storage: Storage, step: int) -> None:
    """For a run's first save without a resume. The script may have loaded the other tool's checkpoint itself."""
    occupant = _occupant(storage)
    if occupant and step < (occupant.step or 0):
        raise _refusal(storage, occupant, f"save step {step}")


def _refusal(storage: Storage, occupant: _Occupant, action: str) -> ConflictError:
    source, place = occupant.source, storage.location
    return ConflictError(
        f"Cannot {action}: {place} holds {occupant.description}. Nothing was changed.\n"
        f"  To go on from there, call run.resume(start_from={source!r}) before the loop. For pretrained weights, add "
        "fresh=['step'], with any tracked parts that they lack.\n"
        f"  Or run `{command_line(occupant.command, source, 'NEW_FOLDER')}`, and train there.\n"
        f"  To start anew, give the run a folder of its own, such as {posixpath.join(place, 'run')!r}."
    )


def _occupant(storage: Storage) -> _Occupant | None:
    names = storage.names("")
    # Lightning and Accelerate save into a folder with the name that ours for records has.
    others = {
        "": [name for name in names if name not in FOLDERS and not name.startswith(".")],
        RECORDS: [name for name in storage.names(RECORDS) if not RECORD_NAME.fullmatch(name)],
    }
    if not any(others.values()) or run_at(storage.location):
        return None
    inner = run_at(posixpath.join(storage.location, RUN_NAME)) if RUN_NAME in names else None
    latest = inner.latest() if inner else None
    if inner and latest:
        step = latest.record.step
        return _Occupant(inner.storage.location, step, f"a framework's run, which is at step {step}", "cp")
    found = (_foreign(storage, folder, names) for folder, names in others.items() if names)
    return next(filter(None, found), None)


def _foreign(storage: Storage, prefix: str, names: list[str]) -> _Occupant | None:
    """What `tensorkeep ls` would list, or else a single file with a whole training's state."""
    # Most trainings never read another tool's file, and so do not load the readers.
    from tensorkeep.foreign.folder import Folder
    from tensorkeep.foreign.layouts.survey import survey_folder
    from tensorkeep.foreign.lazy import foreign_draft

    folder = Folder(storage).inside(prefix) if prefix else Folder(storage)
    try:
        layout = survey_folder(folder)
        if layout and not layout.checkpoints:
            raise layout.failure("None can be read")
    except PermissionError:  # A folder that is closed to this user is not this training's.
        layout = None
    except CheckpointError as error:
        return _Occupant(folder.label, None, f"another tool's checkpoints ({str(error).removesuffix('.')})")
    for found in reversed(layout.checkpoints if layout else []):
        name = posixpath.basename(found.place)
        is_data = name.endswith(GENERIC_TORCH_SUFFIXES) and folder.is_file(name) and not folder.is_checkpoint(name)
        is_alone = layout is not None and len(layout.checkpoints) == 1 and folder.is_file(name)
        # The shards of a data set are numbered too, and so is `resnet50.pt`.
        if not is_data and not (is_alone and not _STEP_IN_NAME.search(name)):
            return _Occupant(folder.label, found.step, f"checkpoints that are not a run's, up to {found.place}")
    for name in sorted((name for name in names if name.endswith(CHECKPOINT_SUFFIXES)), key=folder.modified)[::-1]:
        try:
            tree = foreign_draft(folder.read(name).value).tree
        except CheckpointError:
            continue
        if any(is_optimizer(node) for _, node in walk(tree, depth=3)):
            return _Occupant(folder.place(name), None, f"the state of a training, in {folder.place(name)}")
    return None
