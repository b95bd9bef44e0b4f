"""Find out what another tool's file or folder holds."""

import functools
from typing import Any

from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.layouts.agent import read_agent, read_agent_folder
from tensorkeep.foreign.layouts.components import is_old_config, read_components, settings_in
from tensorkeep.foreign.layouts.epoch_triples import read_epoch_triples
from tensorkeep.foreign.layouts.found import Found, Layout, Piece
from tensorkeep.foreign.layouts.latest_and_best import read_latest_and_best
from tensorkeep.foreign.layouts.numbered import read_numbered, read_step_pairs
from tensorkeep.foreign.model_folders import read_distributed, weights_file
from tensorkeep.values.config import as_mapping

_TRAINER_FILES = {
    "optimizer": "optimizer.pt",
    "scheduler": "scheduler.pt",
    "scaler": "scaler.pt",
    "rng_state": "rng_state.pth",
}


def survey_file(folder: Folder, name: str) -> Layout | None:
    if (layout := read_agent(folder, name)) or not folder.is_file(name):
        return layout
    value, place = folder.read(name), folder.place(name)
    found = Found(place, [Piece(None, lambda: value)], folder.modified(name))
    if isinstance(value, dict):
        if "pytorch-lightning_version" in value and type(value.get("global_step")) is int:
            found.step = max(0, value["global_step"])
        if is_old_config(value.get("config")) or "hyper_parameters" in value:
            found.config = lambda: as_mapping(settings_in(value.get("hyper_parameters", value.get("config")), place))
    return Layout([found])


def survey_folder(folder: Folder) -> Layout | None:
    own = _one_checkpoint(folder)
    # A Trainer's output folder has its final model beside its numbered checkpoints.
    if own and not any(name.startswith("checkpoint-") for name in folder.names()):
        return Layout([own])
    readers = (
        read_epoch_triples,
        functools.partial(read_step_pairs, open_folder=_one_checkpoint),
        read_latest_and_best,
        read_agent_folder,
        lambda folder: read_components(folder) if not all(name.isdigit() for name in folder.names()) else None,
        functools.partial(read_numbered, open_folder=_one_checkpoint),
    )
    layout = next(filter(None, (read(folder) for read in readers)), None)
    return layout or (Layout([own]) if own else None)


def _one_checkpoint(folder: Folder) -> Found | None:
    if folder.is_file(".metadata"):
        return Found(
            folder.label, [Piece(None, functools.partial(read_distributed, folder))], folder.modified(".metadata")
        )
    if (weights := weights_file(folder)) is None:
        return None
    found = Found(folder.label, [Piece(None, functools.partial(folder.read, weights))], folder.modified(weights))
    if settings := next(filter(folder.is_file, ("config.json", "adapter_config.json")), None):
        found.config = functools.partial(folder.json, settings)
    if folder.is_file("trainer_state.json"):
        _add_trainer_state(found, folder)
    return found


def _add_trainer_state(found: Found, folder: Folder) -> None:
    state: dict[str, Any] = folder.json("trainer_state.json")
    found.pieces = [Piece("model", found.pieces[0].read), Piece("trainer_state", lambda: state)]
    found.pieces += [
        Piece(part, functools.partial(folder.read, name))
        for part, name in _TRAINER_FILES.items()
        if folder.is_file(name)
    ]
    found.step = state["global_step"] if type(state.get("global_step")) is int else None
    for row in state.get("log_history") or ():
        if isinstance(row, dict) and type(row.get("step")) is int:
            found.log.setdefault(row["step"], {}).update(
                (n, v) for n, v in row.items() if type(v) in (int, float) and n != "step"
            )
    found.metrics = dict(found.log.get(found.step or 0, {}))
