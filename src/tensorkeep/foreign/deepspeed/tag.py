"""Read a tag of any ZeRO stage to the form that it has without ZeRO: a whole `module`, and an `optimizer`."""

import copy
from collections.abc import Sequence
from typing import Any

from tensorkeep.foreign.deepspeed import rank_files
from tensorkeep.foreign.deepspeed.flat import Shapes, as_float32, split_striped
from tensorkeep.foreign.deepspeed.zero_state import PARAMETERS_FOLDER, ZeroState, read_partitioned, read_universal
from tensorkeep.foreign.failures import Unsupported, reading
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.lazy import Lazy, checked_shape
from tensorkeep.foreign.open_file import FileValue
from tensorkeep.messages import choices

_BOOKKEEPING = ("param_shapes", "frozen_param_shapes", "frozen_param_fragments", "shared_params", "buffer_names")
"""These entries of the model file only say how to put the module together."""


def read_tag(folder: Folder) -> FileValue:
    names = folder.names()
    rank_files.check_file_names(folder, names)
    with reading(folder.label):
        read = rank_files.read_rank_file(folder, rank_files.first_model_file(names))
        saved = read.value
        is_zero3 = rank_files.is_zero3(names)
        rank_files.check_model_state(folder, saved)
        flat_groups = [_checked_shapes(shapes) for shapes in saved.get("param_shapes") or ()]
        if not flat_groups and rank_files.optimizer_prefixes(names):
            raise Unsupported("does not name the parameters in its partitions. Use the zero_to_fp32.py beside it")
        if not flat_groups and not is_zero3:
            return read  # It was saved without ZeRO.

        stored_order = [list(group) for group in flat_groups]
        optimizer_order = [_in_optimizer_order(group, saved) for group in stored_order]
        if PARAMETERS_FOLDER in names and optimizer_order != stored_order:
            raise Unsupported(
                "was converted from a checkpoint with round_robin_gradients, and DeepSpeed's conversion mixes up the "
                "parameters of those. Read the original checkpoint"
            )
        zero = _read_zero_state(folder, names, flat_groups)
        frozen = _read_frozen(folder, saved) if is_zero3 else {}
        module = _whole_module(saved, frozen | zero.weights)
        state = {key: value for key, value in saved.items() if key not in _BOOKKEEPING} | {"module": module}
        left_out = _drop_placeholders(folder, module, saved) if is_zero3 else []
        if zero.why_unsplittable:
            left_out.append(f"the optimizer's state in {folder.label}, since {zero.why_unsplittable}")
        elif flat_groups:
            state["optimizer"] = zero.optimizer_state(optimizer_order)
        if zero.loss_scaler is not None:
            state.setdefault("loss_scaler", zero.loss_scaler)
        return FileValue(state, left_out=left_out)


def _checked_shapes(shapes: dict[str, Any]) -> Shapes:
    return {name: checked_shape(shape) for name, shape in shapes.items()}


def _read_zero_state(folder: Folder, names: list[str], flat_groups: Sequence[Shapes]) -> ZeroState:
    if not flat_groups:
        return ZeroState()
    if PARAMETERS_FOLDER in names:
        return read_universal(folder, flat_groups)
    return read_partitioned(folder, names, flat_groups)


def _read_frozen(folder: Folder, saved: dict[str, Any]) -> dict[str, Lazy]:
    """Under ZeRO-3, each rank's model file has its part of the parameters that are not trained."""
    shapes = _checked_shapes(saved.get("frozen_param_shapes") or {})
    if not shapes:
        return {}
    fragments = [saved["frozen_param_fragments"]]
    for rank in range(1, saved["dp_world_size"]):
        name = rank_files.rank_model_file(rank)
        other = rank_files.read_rank_file(folder, name).value
        if other["global_steps"] != saved["global_steps"]:
            difference = f"it is of step {other['global_steps']}, not {saved['global_steps']}"
            raise rank_files.different_saves(folder, rank_files.rank_model_file(0), name, difference)
        fragments.append(other["frozen_param_fragments"])
    frozen: dict[str, Lazy] = {}
    for name, shape in shapes.items():
        frozen |= split_striped([of_rank[name] for of_rank in fragments], {name: shape})
    return frozen


def _whole_module(saved: dict[str, Any], parameters: dict[str, Lazy]) -> dict[str, Any]:
    """Put the whole parameters in the places of the saved ones, which are rounded or empty."""
    module: dict[str, Any] = copy.copy(saved["module"])  # This keeps the order and the `_metadata`.
    module.update(parameters)
    for name, value in module.items():
        module[name] = as_float32(value)
    for alias, name in _aliases(saved, parameters).items():
        if alias not in parameters and name in parameters:
            module[alias] = module[name]
    return module


def _aliases(saved: dict[str, Any], parameters: dict[str, Lazy]) -> dict[str, str]:
    """Map the further names of tied parameters to their first. Old versions list none, but save the tensors tied."""
    identities = {name: getattr(value, "identity", None) for name, value in saved["module"].items()}
    owners = {identities[name]: name for name in parameters if identities.get(name)}
    tied = {name: owners[identity] for name, identity in identities.items() if identity in owners}
    return tied | dict(saved.get("shared_params") or {})


def _drop_placeholders(folder: Folder, module: dict[str, Any], saved: dict[str, Any]) -> list[str]:
    """ZeRO-3 saves an empty tensor for each parameter. Remove those for which no file has the values, and say so."""
    empty = [
        name
        for name, value in module.items()
        if isinstance(value, Lazy) and value.shape == (0,) and name not in saved["buffer_names"]
    ]
    for name in empty:
        del module[name]
    if not empty:
        return []
    return [f"the parameters {choices(empty, 8)}, of which {folder.label} holds no values"]


def _in_optimizer_order(names: list[str], saved: dict[str, Any]) -> list[str]:
    """Return a flat group's parameters in the order in which the optimizer was given them.

    With `round_robin_gradients`, DeepSpeed deals them out to the ranks like cards before it flattens them. On two
    ranks, the parameters 0, 1, 2, 3 are then stored as 0, 2, 1, 3.
    """
    ranks = saved["dp_world_size"]
    original_positions = sorted(range(len(names)), key=lambda position: position % ranks)
    reordered = [name for _, name in sorted(zip(original_positions, names, strict=True))]
    config = saved.get("ds_config")
    if isinstance(config, dict):
        options = config["zero_optimization"] if isinstance(config.get("zero_optimization"), dict) else {}
        is_round_robin = options.get("round_robin_gradients") and options.get("stage") != 3
    else:  # Only the path of the config was saved. Groups nearly always have the module's order.
        members = set(names)
        is_round_robin = reordered == [name for name in saved["module"] if name in members]
    return reordered if is_round_robin else names
