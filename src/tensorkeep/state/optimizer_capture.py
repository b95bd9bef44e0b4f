"""What a save stores of an optimizer: its state, its parameters' names and shapes, and its settings."""

from typing import Any

import torch

from tensorkeep.format.optimizer_state import PARTITIONED, Description
from tensorkeep.state.parameter_names import ParameterNames
from tensorkeep.tensors.memory import dtype_name


def local_optimizer(optimizer: Any) -> Any:
    """The optimizer that holds this rank's state. A `ZeroRedundancyOptimizer` keeps that in an inner one."""
    return optimizer.optim if type(optimizer).__name__ == "ZeroRedundancyOptimizer" else optimizer


def state_dict_of(optimizer: Any) -> Any:
    """For a `ZeroRedundancyOptimizer` this lists all parameters, with only this rank's state. Nothing is gathered."""
    local = local_optimizer(optimizer)
    if local is optimizer:
        return optimizer.state_dict()
    state = {
        position: local.state[parameter]
        for position, parameter in enumerate(parameters_of(optimizer))
        if parameter in local.state
    }
    return torch.optim.Optimizer.state_dict(optimizer) | {"state": state}


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def describe_parameters(optimizer: torch.optim.Optimizer, names: ParameterNames) -> list[Description]:
    descriptions = []
    for parameter in parameters_of(optimizer):
        known_names = names.of(parameter)
        name = known_names[0] if known_names else None
        shape = () if torch.nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
        descriptions.append((name, dtype_name(parameter.dtype), shape))
    return descriptions


def settings_of(optimizer: torch.optim.Optimizer) -> dict[str, str]:
    """The settings that the user chose. The current ones in `param_groups` may have been changed by a scheduler."""
    local = local_optimizer(optimizer)
    settings = {"class": type(local).__name__}
    if local is not optimizer:
        settings[PARTITIONED] = "True"
    for name, value in local.defaults.items():
        is_tuple_of_floats = isinstance(value, tuple) and all(isinstance(item, float) for item in value)
        if isinstance(value, (int, float)) or is_tuple_of_floats:
            settings[name] = str(value)
    for number, group in enumerate(optimizer.param_groups):
        if isinstance(group.get("initial_lr"), float):
            settings[f"initial_lr of group {number}"] = str(group["initial_lr"])
    return settings
