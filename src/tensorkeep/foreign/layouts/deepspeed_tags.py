"""DeepSpeed's folders: a tag is one checkpoint, and the folder above it has a series of them and `latest`."""

import functools
import re

from tensorkeep.errors import CheckpointError, NotFoundError
from tensorkeep.foreign.deepspeed.rank_files import first_model_file, is_tag
from tensorkeep.foreign.deepspeed.tag import read_tag
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.layouts.configs import describe_lightning
from tensorkeep.foreign.layouts.layout import ForeignCheckpoint, Layout, Piece, entries_of
from tensorkeep.foreign.lazy import loaded
from tensorkeep.messages import choices

_LATEST_FILES = ("latest", "latest_universal")
_DEFAULT_TAG = re.compile(r"global_step([0-9]{1,15})")


def read_tag_folder(folder: Folder) -> ForeignCheckpoint | None:
    names = folder.names()
    if not is_tag(names):
        return None
    model_file = first_model_file(names)
    found = ForeignCheckpoint(
        folder.label, [Piece(None, functools.partial(read_tag, folder))], folder.modified(model_file)
    )
    try:
        saved = entries_of(folder.read(model_file).value)
    except CheckpointError:
        return found  # Reading the checkpoint meets the same error, and reports it.
    if type(saved.get("global_steps")) is int:
        found.step = max(0, saved["global_steps"])
    config = saved.get("ds_config")
    if isinstance(config, dict):
        found.config = lambda: loaded(config, folder.label)
    describe_lightning(found, saved)
    return found


def read_tags(folder: Folder) -> Layout | None:
    tags = _find_tags(folder)
    return _as_layout(folder, tags) if tags else None


def read_only_tag(folder: Folder) -> Layout | None:
    """Read a folder that DeepSpeed saved into once, as it does into each of Lightning's `.ckpt` folders."""
    tags = _find_tags(folder) if folder.is_file("latest") else {}
    return Layout(list(tags.values())) if len(tags) == 1 else None


def _find_tags(folder: Folder) -> dict[str, ForeignCheckpoint]:
    tags = {}
    for name in folder.subfolders():
        found = read_tag_folder(folder.inside(name))
        if found:
            tags[name] = found
    return tags


def _as_layout(folder: Folder, tags: dict[str, ForeignCheckpoint]) -> Layout:
    for name, found in tags.items():
        numbered = _DEFAULT_TAG.fullmatch(name)
        if numbered and found.step is None:
            found.step = int(numbered[1])
        if not numbered and len(tags) > 1:
            found.pin = f"imported-{name}"
    checkpoints = sorted(tags.values(), key=lambda found: (found.step or 0, found.time))
    latest = latest_tag(folder, list(tags))
    ignored = [name for name in folder.names() if name not in tags and name not in _LATEST_FILES]
    return Layout(checkpoints, ignored=ignored, latest=tags[latest] if latest else None)


def latest_tag(folder: Folder, tags: list[str]) -> str | None:
    """Return the tag that DeepSpeed would load, if the folder says."""
    for name in _LATEST_FILES:
        if folder.is_file(name):
            tag = folder.text(name).strip()
            if tag not in tags:
                raise NotFoundError(
                    f"{folder.place(name)} names {tag[:60]!r}, which is no checkpoint in {folder.label}. "
                    f"Name one of the folders in it: {choices(tags)}."
                )
            return tag
    return None
