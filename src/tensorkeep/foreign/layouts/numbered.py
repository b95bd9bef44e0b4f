"""Any folder of numbered checkpoints, and UNITER's step pairs, which are one such."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from tensorkeep.blocks.seal import is_sealed
from tensorkeep.blocks.suffixes import POSSIBLE_SUFFIXES
from tensorkeep.errors import CheckpointError
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.layouts.found import Found, Layout, Piece, is_state_dict, numbers_in

_NUMBER = re.compile(r"(?<![0-9])(?<![0-9]\.)[0-9]{1,15}(?![0-9]|\.[0-9])")
_NAMED_STEP = re.compile(r"(?i)(?:step|iter)[a-z]*[-_=]?([0-9]{1,15})")
_NAMED_EPOCH = re.compile(r"(?i)epoch[-_=]?([0-9]{1,15})")
_TRAIN_STATE = "train_state_"

OpenFolder = Callable[[Folder], Found | None]


def read_numbered(folder: Folder, open_folder: OpenFolder) -> Layout | None:
    """`open_folder` reads a subfolder that is one checkpoint."""
    names = [name for name in folder.names() if not name.startswith(".")]
    subfolders = {
        name: found
        for name in names
        if _NUMBER.search(name) and folder.is_folder(name) and (found := open_folder(folder.inside(name)))
    }
    # By suffix too, so that an emptied file is reported as damaged.
    files = [
        name
        for name in names
        if folder.is_checkpoint(name) or (name.endswith(POSSIBLE_SUFFIXES) and folder.is_file(name))
    ]
    files = [name for name in files if not is_sealed(folder.data(name)[:64])]  # pointers into a run
    groups = _by_step([*subfolders, *(name for name in files if _NUMBER.search(name))])
    if not groups and not any(name.startswith(_TRAIN_STATE) for name in files):
        return None
    layout = Layout()
    for step, group in sorted(groups.items()):
        for name in [name for name in group if name in subfolders]:
            subfolders[name].step = step
            layout.checkpoints.append(subfolders[name])
        if members := [name for name in group if name not in subfolders]:
            _add(layout, folder, members, step)
    used = {name for group in groups.values() for name in group}
    stems = {name.rpartition(str(step))[0] for step, group in groups.items() for name in group}
    stems |= {_TRAIN_STATE, "model_step_"}
    by_word: dict[str, list[str]] = defaultdict(list)
    for name in files:
        if name not in used and (
            stem := next((s for s in stems if s.endswith(("_", "-")) and name.startswith(s)), None)
        ):
            by_word[name.removeprefix(stem).partition(".")[0]].append(name)
    for word, members in by_word.items():
        stored = _stored_step(layout, folder, members)
        if stored is not None or word in ("final", "last"):  # any other word says nothing of where it belongs
            _add(layout, folder, members, max(groups, default=0) if stored is None else stored, pin=f"imported-{word}")
            used.update(members)
    layout.checkpoints.sort(key=lambda found: found.step or 0)
    layout.ignored = [name for name in names if name not in used]
    return layout


def read_step_pairs(folder: Folder, open_folder: OpenFolder) -> Layout | None:
    layout = read_numbered(folder.inside("ckpt"), open_folder) if folder.is_folder("ckpt") else None
    if layout is None:
        return None
    log = folder.inside("log")
    arguments, model, git = (
        layout.attempt(functools.partial(log.json, name)) if log.is_file(name) else None
        for name in ("hps.json", "model.json", "git_info.json")
    )
    config = (arguments or {}) | ({"model": model} if model is not None else {})
    renamed = {"branch": "branch", "sha": "commit", "is_dirty": "dirty", "status": "status"}
    for found in layout.checkpoints:
        found.config = lambda: config or None
        found.provenance = git and {"git": {renamed.get(name, name): value for name, value in git.items()}}
    layout.ignored = [f"ckpt/{name}" for name in layout.ignored]
    layout.ignored += [name for name in folder.names() if name not in ("ckpt", "log")]
    layout.ignored += [f"log/{name}" for name in log.names() if name not in ("hps.json", "model.json", "git_info.json")]
    return layout


def _by_step(names: list[str]) -> dict[int, list[str]]:
    """The number after `step`, `iter` or `epoch`; else the first that varies among names of one pattern."""
    patterns: dict[str, list[str]] = defaultdict(list)
    for name in names:
        patterns[re.sub(r"[0-9.]+", "#", name)].append(name)
    groups: dict[int, list[str]] = defaultdict(list)
    for alike in patterns.values():
        columns = list(zip(*(_NUMBER.findall(name) for name in alike), strict=False))
        varying = next((at for at, column in enumerate(columns) if len(set(column)) > 1), -1)
        for name in alike:
            named = _NAMED_STEP.search(name) or _NAMED_EPOCH.search(name)
            groups[int(named[1] if named else _NUMBER.findall(name)[varying])].append(name)
    return groups


def _add(layout: Layout, folder: Folder, members: list[str], step: int, pin: str | None = None) -> None:
    weights = [name for name in members if not name.startswith(_TRAIN_STATE)]
    if not weights:
        layout.problems.append(f"{folder.place(members[0])} has no model beside it.")
        return
    weights.sort(key=lambda name: "opt" in name)
    pieces = [Piece(None, functools.partial(_as_parts, folder, weights[0]))]
    if len(weights) > 1:
        parts = [
            re.sub(r"(?i)[-_=.]*(step|iter|epoch)?[-_=]?[0-9]+", "", name.rpartition(".")[0] or name).strip("-_.")
            for name in weights
        ]
        parts = parts if all(parts) and len(set(parts)) == len(parts) else weights
        pieces = [Piece(part, functools.partial(folder.read, name)) for part, name in zip(parts, weights, strict=True)]
    pieces += [Piece(None, functools.partial(_optimizer, folder, name)) for name in members if name not in weights]
    layout.checkpoints.append(Found(folder.place(weights[0]), pieces, folder.modified(weights[0]), step, pin=pin))


def _as_parts(folder: Folder, name: str) -> Any:
    value = folder.read(name)
    return {"model": value} if is_state_dict(value) or not isinstance(value, dict) else value


def _optimizer(folder: Folder, name: str) -> Any:
    state = folder.read(name)
    if not isinstance(state, dict):
        raise CheckpointError(f"{folder.place(name)} is no dict of a step and an optimizer.")
    return {part: value for part, value in state.items() if part != "step"}


def _stored_step(layout: Layout, folder: Folder, members: list[str]) -> int | None:
    for name in members:
        state = layout.attempt(functools.partial(folder.read, name)) if name.startswith(_TRAIN_STATE) else None
        if isinstance(state, dict):
            step = numbers_in({"step": state.get("step")}, name).get("step", -1)
            return int(step) if 0 <= step < 1e15 else None
    return None
