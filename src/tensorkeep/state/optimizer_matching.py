"""Match an optimizer's saved state to the live optimizer, and refuse it if it does not fit.

Torch matches the state to the parameters by position. Where the parameters' names are known, they are matched by name
here, so that a script may list its parameters in another order than it did at the save.
"""

from typing import Any

import torch

from tensorkeep.format.optimizer_state import Description
from tensorkeep.format.tree import Array, KeyPath, Node, fields
from tensorkeep.state.nodes import saved_settings
from tensorkeep.state.optimizer_capture import local_optimizer, parameters_of, settings_of
from tensorkeep.state.plan import Plan

REMEDY = "Build the optimizer as it was saved, or leave it untracked to start it afresh."
HOW_TO_CHANGE_A_SETTING = "To change one, set it after resume(), in the scheduler too."


def stored_positions(
    plan: Plan,
    optimizer: torch.optim.Optimizer,
    descriptions: list[Description] | None,
    groups: list[Any],
    path: KeyPath,
) -> list[int]:
    """For each live parameter, its position among the stored ones."""
    parameters = parameters_of(optimizer)
    saved_names = [name for name, _, _ in descriptions or ()]
    live_names = [plan.names.of(parameter) for parameter in parameters]
    if not (any(saved_names) and any(live_names)):
        # We know no names, but torch does if the optimizer was given `named_parameters()`.
        saved_names = [name for group in groups for name in group.get("param_names", ())]
        live_names = [[name] for group in optimizer.param_groups for name in group.get("param_names", ())]
        if not saved_names or sorted(map(str, saved_names)) != sorted(names[0] for names in live_names):
            return list(range(len(parameters)))
    positions = _match_names(plan, saved_names, live_names, path)
    _check_groups_are_kept(plan, saved_names, positions, groups, path)
    if isinstance(optimizer, torch.optim.LBFGS) and positions != sorted(positions):
        raise plan.mismatch(path, ["LBFGS keeps one flat history, and the parameters are in another order"], REMEDY)
    return positions


def _match_names(plan: Plan, saved_names: list[str | None], live_names: list[list[str]], path: KeyPath) -> list[int]:
    """Live parameters whose names were not saved take, in order, the positions that were saved without a name."""
    named = {name: position for position, name in enumerate(saved_names) if name}
    unnamed = (position for position, name in enumerate(saved_names) if not name)
    positions = []
    problems = []
    for names in live_names:
        matches = [named[name] for name in names if name in named]
        position = matches[0] if matches else next(unnamed, None)
        if position is None:
            shown = names[0] if names else "a parameter"
            problems.append(f"{shown} is live, not saved")
        else:
            positions.append(position)
    if problems or sorted(positions) != list(range(len(saved_names))):
        problems += [f"{name} is saved, not live" for name, position in named.items() if position not in positions]
        raise plan.mismatch(path, problems, REMEDY)
    return positions


def _check_groups_are_kept(
    plan: Plan, saved_names: list[str | None], positions: list[int], groups: list[Any], path: KeyPath
) -> None:
    # The live groups have the sizes of the saved ones, so this list serves for both.
    group_at = [number for number, group in enumerate(groups) for _ in group["params"]]
    moved = [
        f"{saved_names[position]} was in group {group_at[position]}, and is in {live_group}"
        for position, live_group in zip(positions, group_at, strict=True)
        if group_at[position] != live_group
    ]
    if moved:
        raise plan.mismatch(path, moved, REMEDY)


def check_shape(
    plan: Plan,
    optimizer: torch.optim.Optimizer,
    parameter: torch.Tensor,
    key: Any,
    entry: Node,
    description: Description | None,
    path: KeyPath,
) -> None:
    """Refuse a parameter whose shape is not the one for which its state, `entry`, was saved."""
    if torch.nn.parameter.is_lazy(parameter):
        return
    live = tuple(parameter.shape)
    if description:
        name, _, saved = description
        if saved == live:
            return
    else:
        # Another tool's file does not record the parameter's shape, so go by the shapes of its moments.
        shapes = [node.shape for node in fields(entry).values() if isinstance(node, Array)]
        shapes = [shape for shape in shapes if shape not in ((), (1,))]
        if isinstance(optimizer, torch.optim.LBFGS) or _moments_fit(shapes, live):  # LBFGS keeps only flat state.
            return
        name, saved = None, shapes[0]
    shown = name or f"parameter {key}"
    raise plan.mismatch(path, [f"{shown}   saved {saved}, live {live}"], REMEDY)


def _moments_fit(shapes: list[tuple[int, ...]], live: tuple[int, ...]) -> bool:
    if not shapes or live in shapes:
        return True
    # Factored moments, such as Adafactor's, reduce one of the last two dimensions to 1 or drop it.
    factored = [(*live[:-1], 1), (*live[:-2], 1, *live[-1:]), live[:-1], (*live[:-2], *live[-1:])]
    return len(set(shapes)) > 1 and all(shape in factored for shape in shapes)


def check_settings(
    plan: Plan, optimizer: torch.optim.Optimizer, node: Node, first_group: dict[str, Any], path: KeyPath
) -> None:
    """Refuse the state of another sort of optimizer, and warn if only the settings have changed."""
    saved = saved_settings(node)
    live = settings_of(optimizer)
    unsaved = [name for name in local_optimizer(optimizer).defaults if name not in first_group]
    if unsaved and "class" in saved and saved["class"] != live["class"]:
        raise plan.mismatch(path, [f"saved {saved['class']}, live {live['class']}"], REMEDY)
    # Another tool's file names no class. Torch's optimizers have gained flags over the years, but no numeric settings,
    # so a state that lacks one of those is another optimizer's.
    numeric = [name for name in unsaved if name in live and live[name] not in ("True", "False")]
    if numeric and type(optimizer).__module__.startswith("torch.optim."):
        raise plan.mismatch(path, [f"saved without {', '.join(numeric)}, so not by {live['class']}"], REMEDY)
    if id(optimizer.param_groups[0]) in plan.keeping_rates:  # Its rates are meant to differ.
        live = {name: value for name, value in live.items() if name != "lr" and not name.startswith("initial_lr")}
    changed = [
        f"{name}: saved {saved[name]}, now {value}"
        for name, value in live.items()
        if name in saved and saved[name] != value
    ]
    if changed and plan.resuming:
        plan.warn_of_changed_settings(path, changed, HOW_TO_CHANGE_A_SETTING)
