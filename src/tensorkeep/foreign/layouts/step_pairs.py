"""UNITER's layout: numbered pairs of model and training state in `ckpt/`, and the config and provenance in `log/`."""

from typing import Any

from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.layouts.found import Layout
from tensorkeep.foreign.layouts.numbered import read_numbered

_LOG_FILES = ("hps.json", "model.json", "git_info.json")
_OUR_GIT_KEYS = {"sha": "commit", "is_dirty": "dirty"}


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
