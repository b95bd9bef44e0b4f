"""Plan the restore of an optimizer whose state has the usual form, with `state` and `param_groups`."""

import contextlib
import functools
from typing import Any

import torch

from tensorkeep.format.optimizer_state import Description, group_sizes
from tensorkeep.format.tree import Array, Entries, KeyPath, Node, State, children, fields, is_subclass_node
from tensorkeep.state.in_place import keeping_identities
from tensorkeep.state.live_tensors import suits_saved_layout, zero_gradient
from tensorkeep.state.nodes import is_host_scalar, is_tensor_node
from tensorkeep.state.optimizer_capture import local_optimizer, parameters_of
from tensorkeep.state.optimizer_matching import REMEDY, check_settings, check_shape, stored_positions
from tensorkeep.state.plan import OPTIMIZERS, Merge, Plan
from tensorkeep.state.subclasses import bind_subclass, new_subclass
from tensorkeep.tensors import private_torch
from tensorkeep.tensors.memory import dtype_name


def plan_optimizer(plan: Plan, tracked: Any, node: Node, path: KeyPath, merge: Merge) -> None:
    local = local_optimizer(tracked)
    # Of a `ZeroRedundancyOptimizer`, older checkpoints list only this rank's parameters, as the inner optimizer does.
    optimizer = tracked if sum(group_sizes(node)) == len(parameters_of(tracked)) else local
    local_ids = set(map(id, parameters_of(local)))
    stored = fields(node)
    groups = _read_groups(plan, optimizer, stored["param_groups"], path, merge)
    check_settings(plan, optimizer, node, groups[0] if groups else {}, path)
    descriptions = node.parameters if isinstance(node, State) else None
    positions = stored_positions(plan, optimizer, descriptions, groups, path)

    # A state dict knows each parameter by a key, which is usually its position.
    keys = [key for group in groups for key in group["params"]]
    entries = fields(stored["state"])
    state = {}
    uncast = []
    for parameter, position in zip(parameters_of(optimizer), positions, strict=True):
        key = keys[position]
        entry = entries.pop(str(key), None)
        if entry is None or id(parameter) not in local_ids:
            continue
        description = descriptions[position] if descriptions else None
        check = functools.partial(check_shape, plan, optimizer, parameter, key, entry, description, path)
        if id(parameter) in plan.reshaped:  # Its final shape is known only once its module has been loaded.
            plan.later(check, OPTIMIZERS)
        else:
            check()
        current = local.state.get(parameter, {})
        with plan.decoder.placing_on(parameter.device, from_host_too=True):
            state[key] = _parameter_state(plan, parameter, current, entry, (*path, "state"), merge)
        if _has_saved_dtype(parameter, description):
            uncast.append((parameter, state[key]))
    for name, entry in entries.items():  # Some optimizers also keep state that belongs to no parameter.
        state[name] = merge(None, entry, (*path, "state", name))

    _put_keys_in_live_order(groups, keys, positions)
    if optimizer is not local:
        _keep_local_keys(groups, tracked)
    state_dict = {"state": state, "param_groups": groups}
    plan.later(functools.partial(_load, tracked, state_dict, uncast, plan.resuming), OPTIMIZERS)


def _has_saved_dtype(parameter: torch.Tensor, description: Description | None) -> bool:
    if description is None:
        return False
    _, saved_dtype, _ = description
    return saved_dtype == dtype_name(parameter.dtype)


def _read_groups(plan: Plan, optimizer: torch.optim.Optimizer, node: Node, path: KeyPath, merge: Merge) -> list[Any]:
    group_nodes = [group for _, group in children(node)]
    sizes = [len(plan.decoder.load(fields(group)["params"])) for group in group_nodes]
    live_sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes != live_sizes:
        raise plan.mismatch(path, [f"saved groups of {sizes} parameters, live groups of {live_sizes}"], REMEDY)
    groups = [
        merge({**live, "params": None}, group, (*path, "param_groups", str(number)))
        for number, (live, group) in enumerate(zip(optimizer.param_groups, group_nodes, strict=True))
    ]
    plan.read_new()
    return groups


def _put_keys_in_live_order(groups: list[Any], keys: list[Any], positions: list[int]) -> None:
    """Torch pairs the keys in `groups` with the live parameters by position."""
    order_has_changed = positions != sorted(positions)
    remaining = iter(positions)
    for group in groups:
        group["params"] = [keys[next(remaining)] for _ in group["params"]]
        if order_has_changed:
            group.pop("param_names", None)


def _keep_local_keys(groups: list[Any], partitioned: Any) -> None:
    """Cut the groups of a `ZeroRedundancyOptimizer` down to the parameters of this rank's inner optimizer."""
    for group, outer, inner in zip(groups, partitioned.param_groups, partitioned.optim.param_groups, strict=True):
        keys = dict(zip(map(id, outer["params"]), group["params"], strict=True))
        group["params"] = [keys[id(parameter)] for parameter in inner["params"]]
        group.pop("param_names", None)


def _parameter_state(
    plan: Plan, parameter: torch.Tensor, current: dict[Any, Any], entry: Node, path: KeyPath, merge: Merge
) -> Any:
    """The state of one parameter, such as its moments. They are read into the current tensors where those fit."""
    if not isinstance(entry, Entries):
        return merge(current, entry, path)
    values = {}
    for key, node in zip(entry.keys, entry.values, strict=True):
        name = plan.decoder.value(key)
        live = current.get(name)
        if is_subclass_node(node):
            values[name] = live if bind_subclass(plan, node, live) else new_subclass(plan, node, parameter)
        elif not (isinstance(node, Array) and is_tensor_node(node)):
            values[name] = merge(live, node, (*path, str(name)))
        elif isinstance(live, torch.Tensor) and _may_fill(node, live) and plan.bind(node, live):
            values[name] = live
        elif is_host_scalar(node) and (name == "step" or not parameter.is_cpu):
            values[name] = plan.decoder.tensor(node, "cpu")
        else:
            values[name] = plan.new_like(node, parameter)
    return values


def _may_fill(array: Array, live: torch.Tensor) -> bool:
    return array.tie is None and (not array.transposed or suits_saved_layout(array, live))


def _load(
    tracked: Any, state_dict: dict[str, Any], uncast: list[tuple[torch.Tensor, dict[Any, Any]]], resuming: bool
) -> None:
    """`uncast` has each parameter whose dtype is the saved one, with its state, which must not be cast either."""
    optimizer = local_optimizer(tracked)
    # Newer versions of torch warn that they will stop casting, unless told what to do. `uncast` decides that here.
    preserving_dtypes = getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)
    with keeping_identities(optimizer), preserving_dtypes(False):
        optimizer.load_state_dict(state_dict)
    for parameter, saved in uncast:
        _undo_casts(optimizer.state[parameter], saved)
    if tracked is not optimizer:
        for outer, inner in zip(tracked.param_groups, optimizer.param_groups, strict=True):
            outer.update((name, value) for name, value in inner.items() if name not in ("params", "param_names"))
    if resuming:
        finish_resume(tracked)


def finish_resume(optimizer: torch.optim.Optimizer) -> None:
    # After a resume at the end of an epoch, the scheduler rightly steps before the optimizer does.
    private_torch.mark_as_stepped(optimizer)
    for parameter in parameters_of(optimizer):
        zero_gradient(parameter)


def _undo_casts(loaded: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """`load_state_dict` casts every tensor to its parameter's dtype, and garbles strings."""
    for name, value in saved.items():
        if name == "step" or name not in loaded:
            continue
        if not torch.is_tensor(value) or (loaded[name].dtype, type(loaded[name])) != (value.dtype, type(value)):
            loaded[name] = value
