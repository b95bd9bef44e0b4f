"""The weights of an engine's model, in the form of an ordinary module."""

import collections
from collections.abc import Iterator
from typing import Any

import torch

from tensorkeep.errors import UnsupportedValueError
from tensorkeep.messages import choices
from tensorkeep.state.kinds.module_loading import load_leniently, overrides_loading
from tensorkeep.state.libraries.deepspeed import internals
from tensorkeep.state.names import all_named_parameters, strip_wrappers, takes_keyword
from tensorkeep.tensors import private_torch
from tensorkeep.tensors.shards import FlatShard


class EngineWeights(torch.nn.Module):
    """Stands in for an engine's model, or a submodule of it, in one save or one restore.

    Its state dict has the model's keys. A parameter that trains has this rank's part of its master as its value,
    because the model's own tensor is only a rounded copy, which the next step overwrites.
    """

    engine: Any
    module: torch.nn.Module

    def __init__(self, engine: Any, module: torch.nn.Module) -> None:
        super().__init__()
        # These must not become children, or torch's methods would go on into them.
        vars(self).update(engine=engine, module=module)
        self.masters = internals.masters(engine)
        self._own_state = _state_with_parameters(module)
        self._true_values = self._find_true_values()
        # As a method it would count as a model's own loading code, which a restore tries out on a deep copy.
        vars(self)["_load_from_state_dict"] = self._finish_load

    def parameter_names(self) -> dict[int, str]:
        """By each parameter's id, the first key under which it is stored."""
        return {id(value): strip_wrappers(key) for key, value in reversed(self._own_state.items())}

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Parameter]]:
        return torch.nn.Module.named_parameters(self.module, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        state = collections.OrderedDict(self._own_state)
        for key, value in self._own_state.items():
            if id(value) in self._true_values:
                state[key] = self._true_values[id(value)]
            elif isinstance(value, torch.Tensor):
                state[key] = value.detach()
        metadata = private_torch.metadata_of(self._own_state)
        if metadata is not None:
            private_torch.set_metadata(state, metadata)
        return state

    def _find_true_values(self) -> dict[int, torch.Tensor | FlatShard]:
        """By id, the true values of the parameters that do not hold them."""
        true_values: dict[int, torch.Tensor | FlatShard] = {}
        for master in self.masters:
            for slot in master.slots:
                if master.tensor is not slot.parameter:
                    true_values[id(slot.parameter)] = master.view_of(slot, master.tensor, is_parameter=True)
        listed = self.parameter_names()
        unlisted = [
            name for name, value in self.named_parameters() if id(value) in true_values and id(value) not in listed
        ]
        if unlisted:
            raise UnsupportedValueError(
                f"{type(self.module).__name__}.state_dict() does not return {choices(unlisted, 6)}, which DeepSpeed "
                "trains. Have it return these parameters themselves when it is given keep_vars=True."
            )
        for parameter in self.parameters():
            if id(parameter) not in true_values and internals.is_partitioned(parameter):
                partition, slot = internals.partition_of(parameter)
                true_values[id(parameter)] = slot.shard_of(partition, is_parameter=True)
        return true_values

    def _finish_load(self, state: Any, *arguments: Any) -> None:
        """Torch calls this as `_load_from_state_dict`, when the restore has already filled the masters.

        The model loads the rest of the state, and then takes its weights from the masters.
        """
        *_, unexpected_keys, _ = arguments
        for key, value in state.items():
            own = self._own_state.get(key)
            if id(own) in self._true_values:
                _fill_true_value(self._true_values[id(own)], value)
                state[key] = own
            # An override may reset the model's tensors before it reads those that it is given.
            if overrides_loading(self.module) and isinstance(state[key], torch.Tensor):
                state[key] = state[key].clone()
        unexpected_keys.extend(load_leniently(self.module, state).unexpected)
        internals.update_model(self.engine)


def _state_with_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The module's state dict, with the parameters themselves in it, so that they can be recognised."""
    state = module.state_dict(keep_vars=True) if takes_keyword(module.state_dict, "keep_vars") else module.state_dict()
    for name, parameter in all_named_parameters(module):
        if name in state:
            state[name] = parameter
    return state


def _fill_true_value(target: torch.Tensor | FlatShard, value: torch.Tensor | FlatShard) -> None:
    """A value that could not be read in place, such as a tensor subclass, arrives as a whole tensor."""
    if value is target:
        return
    assert isinstance(value, torch.Tensor)
    if isinstance(target, FlatShard):
        target.local.copy_(value.flatten().narrow(0, target.start, len(target.local)))
    else:
        target.copy_(value)
