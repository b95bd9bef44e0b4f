"""An optimizer's state, which follows its parameters' names."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from tensorkeep.blocks.tree import Array, Entries, Items, Node, Path, State, children, fields, path_text
from tensorkeep.errors import ConfigChanged, bullet_lines
from tensorkeep.state.plan import OPTIMIZERS, Plan, is_tensor_node
from tensorkeep.state.wrappers import ParameterNames
from tensorkeep.values.memory import dtype_name

Described = tuple[str | None, str, tuple[int, ...]]
_FLAGS = ("True", "False")
_REMEDY = "Build the optimizer as it was saved, or leave it untracked to start it afresh."


def local_optimizer(optimizer: Any) -> Any:
    """A `ZeroRedundancyOptimizer` has no state of its own until it is gathered. Each rank keeps its share."""
    return optimizer.optim if type(optimizer).__name__ == "ZeroRedundancyOptimizer" else optimizer


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def describe_parameters(optimizer: torch.optim.Optimizer, names: ParameterNames) -> list[Described]:
    return [
        (next(iter(names.of(p)), None), dtype_name(p.dtype), () if torch.nn.parameter.is_lazy(p) else tuple(p.shape))
        for p in parameters_of(optimizer)
    ]


def settings_of(optimizer: torch.optim.Optimizer) -> dict[str, str]:
    """What the user chose, as against what a schedule has made of it since."""
    settings = {"class": type(optimizer).__name__}
    for name, value in optimizer.defaults.items():
        if isinstance(value, (int, float)) or (isinstance(value, tuple) and all(isinstance(v, float) for v in value)):
            settings[name] = str(value)
    for number, group in enumerate(optimizer.param_groups):
        if isinstance(group.get("initial_lr"), float):
            settings[f"initial_lr of group {number}"] = str(group["initial_lr"])
    return settings


def is_ordinary(node: Node) -> bool:
    stored = fields(node)
    groups = stored.get("param_groups")
    return (
        stored.keys() == {"state", "param_groups"}
        and isinstance(stored["state"], Entries)
        and isinstance(groups, Items)
        and all("params" in fields(group) for group in groups.items)
    )


def plan_optimizer(plan: Plan, tracked: Any, node: Node, path: Path, merge: Callable[[Any, Node, Path], Any]) -> None:
    optimizer = local_optimizer(tracked)
    stored = fields(node)
    group_nodes = [group for _, group in children(stored["param_groups"])]
    sizes = [len(plan.decoder.load(fields(group)["params"])) for group in group_nodes]
    if sizes != (live_sizes := [len(group["params"]) for group in optimizer.param_groups]):
        raise plan.mismatch(path, [f"saved groups of {sizes} parameters, live groups of {live_sizes}"], _REMEDY)
    groups = [
        merge({**live, "params": None}, group, (*path, "param_groups", str(number)))
        for number, (live, group) in enumerate(zip(optimizer.param_groups, group_nodes, strict=True))
    ]
    plan.read_new()
    _check_settings(plan, optimizer, node, groups, path)
    described = node.parameters if isinstance(node, State) else None
    order = _stored_positions(plan, optimizer, described, groups, path)
    keys = [key for group in groups for key in group["params"]]
    entries, state, keeping = fields(stored["state"]), {}, []
    for parameter, position in zip(parameters_of(optimizer), order, strict=True):
        entry, about = entries.pop(str(keys[position]), None), described[position] if described else None
        _check_shape(plan, optimizer, parameter, entry, about, (*path, "state", str(keys[position])))
        if entry is not None:
            current = optimizer.state.get(parameter, {})
            state[keys[position]] = values = _state_of(plan, parameter, current, entry, (*path, "state"), merge)
            if about and about[1] == dtype_name(parameter.dtype):
                keeping.append((parameter, values))
    # Some optimizers keep state under names of their own.
    state |= {name: merge(None, entry, (*path, "state", name)) for name, entry in entries.items()}
    remaining = iter(order)
    for group in groups:
        group["params"] = [keys[next(remaining)] for _ in group["params"]]
        if order != sorted(order):
            group.pop("param_names", None)
    plan.later(lambda: _load(tracked, {"state": state, "param_groups": groups}, keeping, plan.resuming), OPTIMIZERS)


def _load(
    tracked: Any, state: dict[str, Any], keeping: list[tuple[torch.Tensor, dict[Any, Any]]], resuming: bool
) -> None:
    optimizer = local_optimizer(tracked)
    # Newer torch warns that it will stop casting. Which moments to cast is decided below, in either case.
    with getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)(False):
        optimizer.load_state_dict(state)
    # `load_state_dict` casts every tensor to its parameter's dtype, and garbles strings.
    for parameter, values in keeping:
        loaded = optimizer.state[parameter]
        for name, value in values.items():
            if name in loaded and name != "step" and (not torch.is_tensor(value) or loaded[name].dtype != value.dtype):
                loaded[name] = value
    if tracked is not optimizer:
        for outer, inner in zip(tracked.param_groups, optimizer.param_groups, strict=True):
            outer.update((name, value) for name, value in inner.items() if name != "params")
    if resuming:
        tracked._opt_called = True  # or a scheduler that steps first, as at an epoch's end, warns of the order
        for parameter in parameters_of(tracked):
            parameter.grad = None


def _state_of(
    plan: Plan,
    parameter: torch.Tensor,
    current: dict[Any, Any],
    entry: Node,
    path: Path,
    merge: Callable[[Any, Node, Path], Any],
) -> Any:
    if not isinstance(entry, Entries):
        return merge(current, entry, path)
    values = {}
    for key, node in zip(entry.keys, entry.values, strict=True):
        name = plan.decoder.value(key)
        live = current.get(name)
        if not (isinstance(node, Array) and is_tensor_node(node)):
            values[name] = merge(live, node, (*path, str(name)))
        elif isinstance(live, torch.Tensor) and node.tie is None and plan.bind(node, live):
            values[name] = live
        elif node.shape == () and node.device == "cpu" and (name == "step" or not parameter.is_cpu):
            values[name] = plan.decoder.tensor(node, "cpu")  # counters stay where reading them needs no GPU sync
        else:
            values[name] = plan.new_like(node, parameter)
    return values


def _stored_positions(
    plan: Plan, optimizer: torch.optim.Optimizer, described: list[Described] | None, groups: list[Any], path: Path
) -> list[int]:
    """For each live parameter, its position among the stored ones."""
    parameters = parameters_of(optimizer)
    saved = [name for name, _, _ in described or ()]
    live = [plan.names.of(parameter) for parameter in parameters]
    if not (any(saved) and any(live)):
        saved = [name for group in groups for name in group.get("param_names", ())]
        live = [[name] for group in optimizer.param_groups for name in group.get("param_names", ())]
        if not saved or sorted(map(str, saved)) != sorted(names[0] for names in live):
            return list(range(len(parameters)))
    positions = {name: position for position, name in enumerate(saved) if name}
    unnamed = (position for position, name in enumerate(saved) if not name)
    order = [next((positions[name] for name in names if name in positions), None) for names in live]
    found = [next(unnamed, -1) if position is None else position for position in order]
    if sorted(found) != list(range(len(saved))):
        lines = [
            f"{names[0] if names else 'a parameter'} is live, not saved"
            for names, at in zip(live, found, strict=True)
            if at < 0
        ]
        raise plan.mismatch(
            path, lines + [f"{name} is saved, not live" for name, at in positions.items() if at not in found], _REMEDY
        )
    group_of = [number for number, group in enumerate(groups) for _ in group["params"]]
    moved = [
        f"{saved[at]} was in group {group_of[at]}, and is in {now}"
        for at, now in zip(found, group_of, strict=True)
        if group_of[at] != now
    ]
    if moved or (isinstance(optimizer, torch.optim.LBFGS) and found != sorted(found)):
        raise plan.mismatch(
            path, moved or ["LBFGS keeps one flat history, and the parameters are in another order"], _REMEDY
        )
    return found


def _check_shape(
    plan: Plan,
    optimizer: torch.optim.Optimizer,
    parameter: torch.Tensor,
    entry: Node,
    about: Described | None,
    path: Path,
) -> None:
    if torch.nn.parameter.is_lazy(parameter) or entry is None:
        return
    live = tuple(parameter.shape)
    shapes = (
        [about[2]]
        if about
        else [n.shape for n in fields(entry).values() if isinstance(n, Array) and n.shape not in ((), (1,))]
    )
    # Without a record of the parameter's shape, go by the moments. Factored ones keep a dimension or drop it.
    factored = [(*live[:-1], 1), (*live[:-2], 1, *live[-1:]), live[:-1], (*live[:-2], *live[-1:])]
    if (
        not shapes
        or live in shapes
        or (not about and len(set(shapes)) > 1 and all(shape in factored for shape in shapes))
    ):
        return
    if about or not isinstance(optimizer, torch.optim.LBFGS):
        name = (about and about[0]) or f"parameter {path[-1]}"
        raise plan.mismatch(path[:-2], [f"{name}   saved {shapes[0]}, live {live}"], _REMEDY)


def _check_settings(plan: Plan, optimizer: torch.optim.Optimizer, node: Node, groups: list[Any], path: Path) -> None:
    saved, live = (node.settings if isinstance(node, State) else None) or {}, settings_of(optimizer)
    if saved.get("class", live["class"]) != live["class"] and not groups[0].keys() >= optimizer.defaults.keys():
        raise plan.mismatch(path, [f"saved {saved['class']}, live {live['class']}"], _REMEDY)
    # Another tool's file names no class. Torch's optimizers have gained flags over the years, but no numbers.
    lacking = [name for name in optimizer.defaults if name not in groups[0] and live.get(name, "True") not in _FLAGS]
    if lacking and type(optimizer).__module__.startswith("torch.optim."):
        raise plan.mismatch(path, [f"saved without {', '.join(lacking)}, so not by {live['class']}"], _REMEDY)
    changed = [
        f"{name}: saved {saved[name]}, now {value}" for name, value in live.items() if saved.get(name, value) != value
    ]
    if changed and plan.resuming:
        plan.warnings.append(
            ConfigChanged(
                f"{path_text(path)} was made otherwise than in {plan.contents.place}:{bullet_lines(changed)}\n"
                "The saved values are in force. To change one, set it after resume(), in the scheduler too."
            )
        )
