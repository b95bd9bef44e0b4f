"""Find the device on which a live object keeps its tensors. The tensors that a restore makes for it go there too."""

import itertools
from typing import Any

import torch

from tensorkeep.state.attributes import Attributes


def device_of(live: Any) -> torch.device | None:
    """The device of a module's first weight. For any other object, that of the modules among its attributes."""
    if isinstance(live, Attributes):
        live = live.obj
    candidates = [live] if isinstance(live, torch.nn.Module) else getattr(live, "__dict__", {}).values()
    found = None
    for module in candidates:
        if not isinstance(module, torch.nn.Module):
            continue
        weight = next(itertools.chain(module.parameters(), module.buffers()), None)
        if weight is not None and weight.device.type != "meta":
            found = weight.device
            if found.type != "cpu":  # A module on the host, such as an offloaded average, says little of the rest.
                break
    return found


def device_of_submodule(module: torch.nn.Module, key: str) -> torch.device | None:
    """The device of the submodule that a key of the state dict belongs to. A model may be spread over devices."""
    path = key.rpartition(".")[0]
    if not path:
        return None
    try:
        return device_of(module.get_submodule(path))
    except AttributeError:  # A hook may give keys of its own making.
        return None
