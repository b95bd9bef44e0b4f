"""Show the optimizers inside a `CPUOffloadOptimizer`, one for each large weight and one for the rest, as one."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tensorkeep.state.kinds.objects import keeping_identities
from tensorkeep.state.libraries.private import require_names

MODULE = "torchao.optim.cpu_offload"

_joined: Any = WeakIdKeyDictionary()


class Joined(torch.optim.Optimizer):
    """Its groups and each parameter's state are the very dicts of the inner optimizers."""

    def __init__(self, inner: list[torch.optim.Optimizer], on_host: Mapping[torch.Tensor, torch.Tensor]) -> None:
        super().__init__([{"params": []}], inner[0].defaults)
        self.inner = inner
        self.weights = {copy: weight for weight, copy in on_host.items()}

    def gather(self) -> None:
        self.param_groups = [group for optimizer in self.inner for group in optimizer.param_groups]
        self.state = defaultdict(dict, (item for optimizer in self.inner for item in optimizer.state.items()))

    def register_step_post_hook(self, hook: Any) -> Any:
        joined = weakref.proxy(self)
        return self.inner[0].register_step_post_hook(lambda _, *arguments: hook(joined, *arguments))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        remaining, state = iter(state_dict["param_groups"]), state_dict["state"]
        for optimizer in self.inner:
            groups = [next(remaining) for _ in optimizer.param_groups]
            own = {key: state[key] for group in groups for key in group["params"] if key in state}
            with keeping_identities(optimizer):
                optimizer.load_state_dict({"state": own, "param_groups": groups})
        self.gather()


def is_offloading(cls: type) -> bool:
    module = sys.modules.get(MODULE)
    return module is not None and issubclass(cls, module.CPUOffloadOptimizer)


def in_usual_form(optimizer: Any) -> Any:
    """Any other optimizer is returned as it is. For one of torchao's the result is always the same object."""
    if not is_offloading(type(optimizer)):
        return optimizer
    if optimizer not in _joined:
        require_names("torchao", optimizer, "d_opt", "optim_dict", "param_d2h_map", "queue")
        inner = [one for one in (optimizer.d_opt, *optimizer.optim_dict.values()) if one is not None]
        # A resume tells another sort of optimizer by the name of its class.
        cls = type(f"CPUOffloadOptimizer({type(inner[0]).__name__})", (Joined,), {})
        _joined[optimizer] = cls(inner, optimizer.param_d2h_map)
    _joined[optimizer].gather()
    return _joined[optimizer]
