"""Folders that are one checkpoint: torch's distributed checkpoint, and Hugging Face's."""

import functools
from typing import Any

from tensorkeep.foreign.distributed import METADATA_FILE, read_distributed
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.layouts.found import Found, Piece, arrays_in
from tensorkeep.foreign.open_file import FileValue

_WEIGHT_FILES = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "adapter_model.safetensors",
    "pytorch_model.bin",
    "adapter_model.bin",
)
"""These are in the order in which Hugging Face's libraries look for them."""
_CONFIG_FILES = ("config.json", "adapter_config.json")
_TRAINER_STATE = "trainer_state.json"
_TRAINER_PARTS = {
    "optimizer": "optimizer.pt",
    "scheduler": "scheduler.pt",
    "scaler": "scaler.pt",
    "rng_state": "rng_state.pth",
}


def read_model_folder(folder: Folder) -> Found | None:
    if folder.is_file(METADATA_FILE):
        piece = Piece(None, functools.partial(read_distributed, folder))
        return Found(folder.label, [piece], folder.modified(METADATA_FILE))
    weights = _weights_file(folder)
    if weights is None:
        return None
    found = Found(folder.label, [Piece.of_file(None, folder, weights)], folder.modified(weights))
    for name in _CONFIG_FILES:
        if folder.is_file(name):
            found.config = functools.partial(folder.json, name)
            break
    if folder.is_file(_TRAINER_STATE):
        _add_trainer_state(found, folder, weights)
    return found


def _weights_file(folder: Folder) -> str | None:
    """Return the name of the file with the weights, or of the index of their shards."""
    names = folder.names()
    for weights in _WEIGHT_FILES:
        for name in (weights, f"{weights}.index.json"):
            if name in names:
                return name
    return None


def _add_trainer_state(found: Found, folder: Folder, weights: str) -> None:
    state = folder.json(_TRAINER_STATE)
    found.pieces = [Piece.of_file("model", folder, weights), Piece.of_value("trainer_state", FileValue(state))]
    for part, name in _TRAINER_PARTS.items():
        if folder.is_file(name):
            found.pieces.append(Piece.of_file(part, folder, name))
    if type(state.get("global_step")) is int:
        found.step = state["global_step"]
    found.log = _logged_numbers(state)
    found.array_scores = {name for row in state.get("log_history") or () for name in arrays_in(row)}
    found.metrics = dict(found.log.get(found.step or 0, {}))


def _logged_numbers(state: dict[str, Any]) -> dict[int, dict[str, float]]:
    by_step: dict[int, dict[str, float]] = {}
    for row in state.get("log_history") or ():
        if isinstance(row, dict) and type(row.get("step")) is int:
            numbers = {name: value for name, value in row.items() if type(value) in (int, float) and name != "step"}
            by_step.setdefault(row["step"], {}).update(numbers)
    return by_step
