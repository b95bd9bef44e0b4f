"""Which files a tag has, and which of DeepSpeed's layouts are refused."""

import re
from typing import Any

from tensorkeep.errors import DamagedError, UnsupportedFileError
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.open_file import FileValue

MODEL_FILE = "mp_rank_00_model_states.pt"
"""Up to ZeRO-2 there is one such file. Under ZeRO-3 each rank has its own."""

_ANY_FILE = re.compile(r"((bf16_)?zero_pp_rank_\d+_)?mp_rank_\d+_(model|optim)_states\.pt")
_RANK_MODEL_FILE = re.compile(r"zero_pp_rank_\d+_mp_rank_00_model_states\.pt")
_OPTIMIZER_FILE = re.compile(r"(?P<prefix>(bf16_)?)zero_pp_rank_\d+_mp_rank_00_optim_states\.pt")
_REFUSED_FILES = {
    r"(layer_\d+_)?expert_\d+_.*|expp_rank_.*": "experts",
    r"layer_\d+-.*model_states\.pt": "pipeline layers",
    r".*mp_rank_(?!00_)\d+_\w+_states\.pt": "tensor or pipeline parallelism",
    r"offloaded_tensors": "NVMe offload",
}


def is_tag(names: list[str]) -> bool:
    return any(map(_ANY_FILE.fullmatch, names))


def is_zero3(names: list[str]) -> bool:
    return any(map(_RANK_MODEL_FILE.fullmatch, names))


def rank_model_file(rank: int) -> str:
    return f"zero_pp_rank_{rank}_{MODEL_FILE}"


def first_model_file(names: list[str]) -> str:
    return rank_model_file(0) if is_zero3(names) else MODEL_FILE


def optimizer_prefixes(names: list[str]) -> set[str]:
    """Return how the ranks' optimizer files begin. The set is empty if there are none."""
    return {match["prefix"] for match in map(_OPTIMIZER_FILE.fullmatch, names) if match}


def read_rank_file(folder: Folder, name: str) -> FileValue:
    if not folder.is_file(name):
        raise DamagedError(
            f"{folder.place(name)} is missing, and the checkpoint cannot be put together without it. "
            "If the ranks saved to their own disks, copy the files of all of them into one folder."
        )
    return folder.read(name, in_ranges=True)


def check_file_names(folder: Folder, names: list[str]) -> None:
    for pattern, feature in _REFUSED_FILES.items():
        for name in names:
            if re.fullmatch(pattern, name):
                raise unsupported_feature(folder, f"{feature} ({name})")
    if len(optimizer_prefixes(names)) > 1 or (is_zero3(names) and MODEL_FILE in names):
        raise DamagedError(
            f"{folder.label} mixes the files of two saves, which differ in ZeRO stage or precision. "
            "Move the older files away."
        )


def check_model_state(folder: Folder, state: dict[str, Any]) -> None:
    """Refuse by the model file what `check_file_names` misses when a copy has left some of the files behind."""
    degrees = state.get("checkpoint_parallel_dimensions") or {"model": state.get("mp_world_size", 1)}
    if state["module"] is None:
        raise unsupported_feature(folder, "pipeline layers")
    if max(degrees.values()) > 1:
        raise unsupported_feature(folder, "tensor or pipeline parallelism")
    if any(state.get(key) for key in ("num_experts", "ds_autoep_layers", "autoep_layers")):
        raise unsupported_feature(folder, "experts")


def unsupported_feature(folder: Folder, feature: str) -> UnsupportedFileError:
    return UnsupportedFileError(
        f"{folder.label} was saved with DeepSpeed's {feature}, which tensorkeep does not read. "
        "Load it with DeepSpeed, and save the whole model's state dict from there."
    )


def different_saves(folder: Folder, first: str, other: str, difference: str) -> DamagedError:
    return DamagedError(
        f"{folder.place(other)} is not of the same save as {first}: {difference}. "
        "A save into an existing tag may have been interrupted. Use another tag."
    )
