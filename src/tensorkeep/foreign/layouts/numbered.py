"""Any folder whose checkpoints, be they files or subfolders, have a step in their names."""

import functools
import re
from collections import defaultdict
from typing import Any

from tensorkeep.errors import CheckpointError
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.layouts.components import read_components
from tensorkeep.foreign.layouts.deepspeed_tags import read_only_tag
from tensorkeep.foreign.layouts.layout import ForeignCheckpoint, Layout, Piece, as_step, is_state_dict
from tensorkeep.foreign.layouts.model_folders import read_model_folder
from tensorkeep.foreign.open_file import FileValue
from tensorkeep.format.names import POSSIBLE_SUFFIXES
from tensorkeep.format.seal import is_sealed

_INTEGER = re.compile(r"(?<![0-9])(?<![0-9]\.)[0-9]{1,15}(?![0-9]|\.[0-9])")
"""Neither half of a decimal fraction, such as a score in the name, counts as an integer."""
_NAMED_STEP = re.compile(r"(?i)(?:step|iter)[a-z]*[-_=]?([0-9]{1,15})")
_NAMED_EPOCH = re.compile(r"(?i)epoch[-_=]?([0-9]{1,15})")
_NUMBER_WITH_LABEL = re.compile(r"(?i)[-_=.]*(step|iter|epoch)?[-_=]?[0-9]+")
_TRAIN_STATE = "train_state_"
"""UNITER keeps the step and the optimizer in a file with this prefix, beside the model of the same step."""
_GENERATORS = re.compile(r"(rng_state|random_states)_[0-9]+\.\w+")
"""The Trainer and Accelerate number these files by rank. Alone, they are no checkpoints."""
_LOG_FILES = ("hps.json", "model.json", "git_info.json")
_OUR_GIT_KEYS = {"sha": "commit", "is_dirty": "dirty"}


def read_numbered(folder: Folder) -> Layout | None:
    names = [name for name in folder.names() if not name.startswith(".")]
    subfolders = _numbered_subfolders(folder, names)
    files = [name for name in names if _is_checkpoint_file(folder, name)]
    files += _gzipped_files(folder, names, files, has_subfolders=bool(subfolders))
    if all(_GENERATORS.fullmatch(name) for name in files if _INTEGER.search(name)):
        files = [name for name in files if not _GENERATORS.fullmatch(name)]
    numbered = [*subfolders, *(name for name in files if _INTEGER.search(name))]
    by_step = _group_by_step(numbered)
    if not by_step and not any(name.startswith(_TRAIN_STATE) for name in files):
        return None
    layout = Layout()
    for step, group in sorted(by_step.items()):
        _add_step(layout, folder, step, group, subfolders)
    unnumbered = [name for name in files if not _INTEGER.search(name)]
    named_by_word = _add_named_by_word(layout, folder, unnumbered, by_step)
    used = {*numbered, *named_by_word}
    layout.checkpoints.sort(key=lambda found: found.step or 0)
    layout.ignored = [name for name in names if name not in used]
    layout.ignored += [f"{name}/{file}" for name, inner in subfolders.items() for file in inner.ignored]
    return layout


def _numbered_subfolders(folder: Folder, names: list[str]) -> dict[str, Layout]:
    """Return the subfolders that have a number in their name and hold one checkpoint."""
    subfolders = {}
    for name in names:
        if _INTEGER.search(name) and folder.is_folder(name):
            inner = _read_subfolder(folder.inside(name))
            if inner is not None:
                subfolders[name] = inner
    return subfolders


def _read_subfolder(folder: Folder) -> Layout | None:
    model = read_model_folder(folder)
    if model:
        return Layout([model])
    return read_components(folder) or read_only_tag(folder)


def _gzipped_files(folder: Folder, names: list[str], files: list[str], *, has_subfolders: bool) -> list[str]:
    """Beside other checkpoints, a packed file counts only if it is named like them, and is no copy of one."""
    patterns = set(map(_pattern, files))
    is_alone = not has_subfolders and not any(map(_INTEGER.search, files))
    packed = []
    for name in names:
        belongs = is_alone or _pattern(name) in patterns
        if belongs and name.removesuffix(".gz") not in files and folder.is_gzipped_checkpoint(name):
            packed.append(name)
    return packed


def _pattern(name: str) -> str:
    """Names that differ only in their numbers, or in being packed, have the same pattern."""
    return re.sub(r"[0-9.]+", "#", name.removesuffix(".gz"))


def _is_checkpoint_file(folder: Folder, name: str) -> bool:
    # The suffix counts as well as the content, so that an emptied file is reported as damaged.
    if folder.is_checkpoint(name) or (name.endswith(POSSIBLE_SUFFIXES) and folder.is_file(name)):
        return not is_sealed(folder.data(name)[:64])  # A sealed file is one of our pointers into a run.
    return False


def _group_by_step(names: list[str]) -> dict[int, list[str]]:
    """A name's step is the number after `step`, `iter` or `epoch`.

    Without such a word, the name is compared with those that differ from it only in their numbers.
    """
    by_pattern: dict[str, list[str]] = defaultdict(list)
    for name in names:
        by_pattern[_pattern(name)].append(name)
    by_step: dict[int, list[str]] = defaultdict(list)
    for similar in by_pattern.values():
        position = _position_of_step(similar)
        for name in similar:
            labelled = _NAMED_STEP.search(name) or _NAMED_EPOCH.search(name)
            digits = labelled[1] if labelled else _INTEGER.findall(name)[position]
            by_step[int(digits)].append(name)
    return by_step


def _position_of_step(names: list[str]) -> int:
    """Of the integers in each name, the step is the first that varies among the names. If none does, it is the last."""
    integers = [_INTEGER.findall(name) for name in names]
    for position, column in enumerate(zip(*integers, strict=False)):
        if len(set(column)) > 1:
            return position
    return -1


def _add_step(layout: Layout, folder: Folder, step: int, names: list[str], subfolders: dict[str, Layout]) -> None:
    """Each subfolder is a checkpoint of its own, and the files are one checkpoint together."""
    files = []
    for name in names:
        if name in subfolders:
            (found,) = subfolders[name].checkpoints
            found.step = step
            layout.checkpoints.append(found)
        else:
            files.append(name)
    if files:
        _add_checkpoint(layout, folder, files, step)


def _add_named_by_word(layout: Layout, folder: Folder, names: list[str], by_step: dict[int, list[str]]) -> list[str]:
    """Add the checkpoints that have a word in place of the step, as `model_final.pt` has. Return their files."""
    used = []
    for word, files in _group_by_word(names, by_step).items():
        step = _stored_step(layout, folder, files)
        if step is None:
            if word not in ("final", "last"):
                continue  # Any other word says nothing about where the checkpoint belongs.
            step = max(by_step, default=0)
        _add_checkpoint(layout, folder, files, step, pin=f"imported-{word}")
        used += files
    return used


def _group_by_word(names: list[str], by_step: dict[int, list[str]]) -> dict[str, list[str]]:
    """The word is what follows a prefix that the numbered checkpoints have before their step and its leading zeros."""
    prefixes = {name.rpartition(str(step))[0].rstrip("0") for step, group in by_step.items() for name in group}
    prefixes |= {_TRAIN_STATE, "model_step_"}
    by_word: dict[str, list[str]] = defaultdict(list)
    for name in names:
        for prefix in sorted(prefixes, key=len, reverse=True):
            if prefix.endswith(("_", "-")) and name.startswith(prefix):
                word = name.removeprefix(prefix).partition(".")[0]
                by_word[word].append(name)
                break
    return by_word


def _stored_step(layout: Layout, folder: Folder, files: list[str]) -> int | None:
    """Return the step that the training state among these files records, if there is one."""
    for name in files:
        if not name.startswith(_TRAIN_STATE):
            continue
        read = layout.attempt(folder.read, name)
        if read is not None and isinstance(read.value, dict):
            return as_step("step", read.value.get("step"), name)
    return None


def _add_checkpoint(layout: Layout, folder: Folder, files: list[str], step: int, pin: str | None = None) -> None:
    train_states = [name for name in files if name.startswith(_TRAIN_STATE)]
    weights = [name for name in files if name not in train_states]
    if not weights:
        layout.problems.append(CheckpointError(f"{folder.place(files[0])} has no model beside it."))
        return
    weights.sort(key=lambda name: "opt" in name)  # An import needs the first piece, so that should be a model.
    if len(weights) == 1:
        pieces = [Piece(None, functools.partial(_read_as_parts, folder, weights[0]))]
    else:
        pieces = [Piece.of_file(part, folder, name) for part, name in zip(_part_names(weights), weights, strict=True)]
    pieces += [Piece(None, functools.partial(_read_train_state, folder, name)) for name in train_states]
    layout.checkpoints.append(
        ForeignCheckpoint(folder.place(weights[0]), pieces, folder.modified(weights[0]), step, pin=pin)
    )


def _part_names(files: list[str]) -> list[str]:
    """Name each part for its file without the number and suffix, unless that makes a name empty or ambiguous."""
    stems = [name.removesuffix(".gz").rpartition(".")[0] or name for name in files]
    parts = [_NUMBER_WITH_LABEL.sub("", stem).strip("-_.") for stem in stems]
    if all(parts) and len(set(parts)) == len(parts):
        return parts
    return files


def _read_as_parts(folder: Folder, name: str) -> FileValue:
    read = folder.read(name)
    if isinstance(read.value, dict) and not is_state_dict(read.value):
        return read
    return FileValue({"model": read.value}, read.files)


def _read_train_state(folder: Folder, name: str) -> FileValue:
    read = folder.read(name)
    if not isinstance(read.value, dict):
        raise CheckpointError(f"{folder.place(name)} is no dict of a step and an optimizer.")
    return FileValue({part: value for part, value in read.value.items() if part != "step"}, read.files)


def read_step_pairs(folder: Folder) -> Layout | None:
    if not folder.is_folder("ckpt"):
        return None
    layout = read_numbered(folder.inside("ckpt"))
    if layout is None:
        return None
    log = folder.inside("log")
    arguments, model, git = (_read_if_present(layout, log, name) for name in _LOG_FILES)
    config = dict(arguments or {})
    if model is not None:
        config["model"] = model
    provenance = git
    if git:
        provenance = {"git": {_OUR_GIT_KEYS.get(key, key): value for key, value in git.items()}}
    for found in layout.checkpoints:
        found.config = lambda: config or None
        found.provenance = provenance
    layout.ignored = [f"ckpt/{name}" for name in layout.ignored]
    layout.ignored += [name for name in folder.names() if name not in ("ckpt", "log")]
    layout.ignored += [f"log/{name}" for name in log.names() if name not in _LOG_FILES]
    return layout


def _read_if_present(layout: Layout, log: Folder, name: str) -> dict[str, Any] | None:
    return layout.attempt(log.json, name) if log.is_file(name) else None
