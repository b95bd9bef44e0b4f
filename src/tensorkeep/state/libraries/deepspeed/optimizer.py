"""An engine's optimizer state by parameter name, with each moment in the shape of its parameter.

The form is that of torch's state dicts, with names where those have positions. A moment here is any state that has a
value for each element of a parameter, and a counter is any other state.
"""

import functools
import math
from typing import Any

import torch

from tensorkeep.errors import UnsupportedValueError
from tensorkeep.format.tree import Array, KeyPath, Node, arrays, children, fields, path_text, stored_shape
from tensorkeep.state.kinds.optimizers import finish_resume
from tensorkeep.state.libraries.deepspeed import internals
from tensorkeep.state.libraries.deepspeed.internals import Master, Slot
from tensorkeep.state.libraries.deepspeed.weights import EngineWeights
from tensorkeep.state.restore.decoder import is_host_scalar
from tensorkeep.state.restore.filling import fill_live
from tensorkeep.state.restore.plan import OPTIMIZERS, Merge, Plan
from tensorkeep.tensors.memory import dtype_name
from tensorkeep.values.atoms import torch_dtype

REMEDY = "Build the optimizer as it was saved, or start a new run from the weights with load_into(engine, ...)."
_NOT_SETTINGS = ("params", "param_names")

_StoredState = dict[Slot, dict[str, Node]]
"""The saved state of each parameter that has one, by keys such as `exp_avg`."""


def named_state(optimizer: torch.optim.Optimizer, weights: EngineWeights) -> dict[str, Any]:
    names = _names(weights)
    # Some optimizers also keep state that belongs to no parameter.
    state: dict[Any, Any] = {key: value for key, value in optimizer.state.items() if isinstance(key, str)}
    groups: list[dict[str, Any]] = [_settings(group) | {"params": []} for group in optimizer.param_groups]
    for master in weights.masters:
        values = optimizer.state.get(master.tensor, {})
        for slot in master.slots:
            if values:
                state[names[slot]] = {key: _value_for_slot(master, slot, key, value) for key, value in values.items()}
            if values or _is_trained(master):
                groups[master.group]["params"].append(names[slot])
    return {"state": state, "param_groups": groups}


def _names(weights: EngineWeights) -> dict[Slot, str]:
    keys = weights.parameter_names()
    names = {}
    for position, master in enumerate(weights.masters):
        for slot in master.slots:
            if id(slot.parameter) not in keys and master.tensor is not slot.parameter:
                raise UnsupportedValueError(
                    f"The DeepSpeed engine trains a parameter of shape {slot.shape} that is not in its model, "
                    "and so has no name to be stored under. Make it an attribute of the model."
                )
            names[slot] = keys.get(id(slot.parameter), f"parameter {position}")
    return names


def _is_trained(master: Master) -> bool:
    """DeepSpeed drops frozen and empty parameters from the groups, except at stage 0 in fp32."""
    return master.is_flat or (master.tensor.requires_grad and master.tensor.numel() > 0)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


def _value_for_slot(master: Master, slot: Slot, key: str, value: Any) -> Any:
    """One parameter's part of a value in its master's state. Each parameter gets a copy of a counter."""
    if not master.is_flat or value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, torch.Tensor) and value.shape == master.tensor.shape and key != "step":
        return master.view_of(slot, value)
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.clone()
    raise UnsupportedValueError(
        f"The optimizer's {key!r} is neither one number nor one for each weight, so it cannot be divided among the "
        "parameters that DeepSpeed has flattened. Use another optimizer, or engine.save_checkpoint."
    )


class OptimizerRestore:
    """A fresh optimizer has no moments yet. They are read into new tensors, which it gets when the plan is applied."""

    def __init__(self, plan: Plan, merge: Merge, weights: EngineWeights, saved_weights: Node, path: KeyPath) -> None:
        optimizer = internals.inner_optimizer(weights.engine)
        assert optimizer is not None
        self.optimizer = optimizer
        self.plan, self.merge, self.weights, self.path = plan, merge, weights, path
        self.saved_weights = fields(saved_weights)
        self.names = _names(weights)

    def prepare(self, node: Node) -> None:
        groups = self._read_groups(fields(node)["param_groups"])
        entries = fields(fields(node)["state"])
        stored = {slot: fields(entries.pop(name)) for slot, name in self.names.items() if name in entries}
        counter_keys = {
            key for slot, entry in stored.items() for key in entry if not _may_be_moment(key, entry[key], slot)
        }
        counters = self._plan_counters(stored, counter_keys)
        # The entries that are left belong to no parameter.
        state: dict[Any, Any] = {key: self.merge(None, inner, (*self.path, key)) for key, inner in entries.items()}
        self.plan.read_new()
        for master in self.weights.masters:
            if any(slot in stored for slot in master.slots):
                shared = self._shared_counters(master, counters)
                state[master.tensor] = shared | self._plan_moments(master, stored, counter_keys)
        self.plan.later(functools.partial(self._load, state, groups), OPTIMIZERS)

    def _plan_counters(self, stored: _StoredState, counter_keys: set[str]) -> dict[Slot, dict[str, Any]]:
        counters = {}
        for master in self.weights.masters:
            for slot in master.slots:
                if slot in stored:
                    nodes = {key: node for key, node in stored[slot].items() if key in counter_keys}
                    counters[slot] = {key: self._counter(master, slot, key, node) for key, node in nodes.items()}
        return counters

    def _plan_moments(self, master: Master, stored: _StoredState, counter_keys: set[str]) -> dict[str, torch.Tensor]:
        nodes_by_key: dict[str, dict[Slot, Node]] = {}
        for slot in master.slots:
            for key, node in stored.get(slot, {}).items():
                if key not in counter_keys:
                    nodes_by_key.setdefault(key, {})[slot] = node
        return {key: self._moment(master, key, nodes) for key, nodes in nodes_by_key.items()}

    def _read_groups(self, node: Node) -> list[dict[str, Any]]:
        nodes, live_groups = dict(children(node)), self.optimizer.param_groups
        if len(nodes) != len(live_groups):
            raise self.plan.mismatch(self.path, [f"saved {len(nodes)} groups, live {len(live_groups)}"], REMEDY)
        groups = [
            self.merge(_settings(live), group, (*self.path, "param_groups", number))
            for live, (number, group) in zip(live_groups, nodes.items(), strict=True)
        ]
        self.plan.read_new()
        saved = {name: number for number, group in enumerate(groups) for name in group["params"]}
        problems = []
        for master in self.weights.masters:
            for slot in master.slots:
                name = self.names[slot]
                number = saved.pop(name, None)
                if number is None and _is_trained(master):
                    problems.append(f"{name} is live, not saved")
                elif number not in (None, master.group):
                    problems.append(f"{name} was in group {number}, and is in {master.group}")
        problems += [f"{name} is saved, not live" for name in saved]
        if problems:
            raise self.plan.mismatch(self.path, problems, REMEDY)
        return groups

    def _counter(self, master: Master, slot: Slot, key: str, node: Node) -> Any:
        """A flat master can only take counters that are single numbers."""
        if master.is_flat and any(math.prod(array.shape) > 1 for array in arrays(node)):
            lines = [f"{key} of {self.names[slot]} has another shape than the parameter, which DeepSpeed has flattened"]
            raise self.plan.mismatch(self.path, lines, "Resume at the stage and in the precision of the save.")
        if not isinstance(node, Array):
            return self.merge(None, node, (*self.path, "state", self.names[slot], key))
        return self.plan.decoder.tensor(node, "cpu" if is_host_scalar(node) else master.tensor.device)

    def _shared_counters(self, master: Master, counters: dict[Slot, dict[str, Any]]) -> dict[str, Any]:
        """At stage 0 a parameter without a gradient misses a step. Those of a flat master share one count."""
        steps = {slot: float(counters.get(slot, {}).get("step", 0)) for slot in master.slots}
        saved_slots = [slot for slot in master.slots if slot in counters]
        furthest = max(saved_slots, key=lambda slot: steps[slot])
        behind = [self.names[slot] for slot in master.slots if steps[slot] < steps[furthest]]
        if behind:
            self.plan.warn(
                f"In {path_text(self.path)}, {behind[0]} had taken fewer steps than {self.names[furthest]}. "
                f"DeepSpeed counts them together here, so all go on from step {steps[furthest]:.0f}."
            )
        return counters[furthest]

    def _moment(self, master: Master, key: str, nodes: dict[Slot, Node]) -> torch.Tensor:
        """Padding, and any parameter that was saved without this moment, get zeros."""
        first_slot, first_node = next(iter(nodes.items()))
        saved_master = self.saved_weights.get(self.names[first_slot])
        dtype = master.tensor.dtype
        if isinstance(first_node, Array) and getattr(saved_master, "dtype", None) == dtype_name(dtype):
            dtype = torch_dtype(first_node.dtype)
        moment = self.optimizer.state.get(master.tensor, {}).get(key)
        fits = isinstance(moment, torch.Tensor) and (moment.dtype, moment.shape) == (dtype, master.tensor.shape)
        if not fits or len(nodes) < len(master.slots):
            moment = torch.zeros_like(master.tensor, dtype=dtype, requires_grad=False)
        assert isinstance(moment, torch.Tensor)
        for slot, node in nodes.items():
            fill_live(self.plan, node, master.view_of(slot, moment), (*self.path, "state", self.names[slot], key))
        return moment

    def _load(self, state: dict[Any, Any], groups: list[dict[str, Any]]) -> None:
        self.optimizer.state.clear()
        self.optimizer.state.update(state)
        for live, saved in zip(self.optimizer.param_groups, groups, strict=True):
            live.update(_settings(saved))
        internals.relink_moments(self.weights.engine)
        finish_resume(self.optimizer)


def _may_be_moment(key: str, node: Node, slot: Slot) -> bool:
    """A key names a moment if this holds for every parameter. For a scalar parameter, counters pass too."""
    return key != "step" and stored_shape(node) == slot.shape
