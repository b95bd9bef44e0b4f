"""The master weights and moments of a universal checkpoint, which has a folder of whole tensors for each parameter."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorkeep.foreign.deepspeed.files import read_rank_file
from tensorkeep.foreign.deepspeed.flat import Shapes
from tensorkeep.foreign.deepspeed.zero_state import ZeroState, is_scalar, untied
from tensorkeep.foreign.failures import Unsupported, reading
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.lazy import Lazy

PARAMETERS_FOLDER = "zero"
"""The subfolder of the tag that holds the parameters' folders. Only a universal checkpoint has it."""
_MOMENTS = ("exp_avg", "exp_avg_sq")


def read_universal(tag: Folder, flat_groups: Sequence[Shapes]) -> ZeroState:
    folder = tag.inside(PARAMETERS_FOLDER)
    common = read_rank_file(folder, "optimizer_state.pt").value
    zero = ZeroState(groups=common["param_groups"], loss_scaler=common.get("loss_scaler"))
    # ZeRO-3's conversion writes no step for a parameter, but keeps rank 0's state of each flat group.
    flat_states = common.get("optimizer_state_dict", {}).get("state", {})
    for number, shapes in enumerate(flat_groups):
        counters = {key: value for key, value in flat_states.get(number, {}).items() if is_scalar(value)}
        for name, shape in shapes.items():
            zero.weights[name] = _read_tensor(folder, f"{name}/fp32.pt", shape)
            state: dict[str, Any] = {key: untied(value) for key, value in counters.items()}
            if folder.is_file(f"{name}/step.pt"):
                state["step"] = folder.read(f"{name}/step.pt").value
            zero.state[name] = state | {key: _read_tensor(folder, f"{name}/{key}.pt", shape) for key in _MOMENTS}
    return zero


def _read_tensor(folder: Folder, name: str, shape: tuple[int, ...]) -> Lazy:
    """The file holds a dict with the tensor, or after ZeRO-3 only the flat tensor."""
    with reading(folder.place(name)):
        saved = read_rank_file(folder, name).value
        tensor: Lazy = saved["param"] if isinstance(saved, dict) else saved
        if math.prod(tensor.shape) != math.prod(shape):
            raise Unsupported(f"has the shape {tensor.shape}, where the model file has {shape}")
        return replace(tensor, shape=shape, kind="tensor", grad=False)
