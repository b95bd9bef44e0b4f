"""Check a learning rate scheduler's saved state against the live scheduler.

A scheduler's `load_state_dict` accepts any dict, and silently overwrites the settings that the scheduler was made with.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from tensorkeep.errors import ConfigChanged, StateWarning, bullet_lines
from tensorkeep.format.tree import Node, Path, State, path_text
from tensorkeep.state.plan import Plan

_SETTINGS = (
    "T_max", "T_0", "T_mult", "eta_min", "total_steps", "total_iters", "total_size", "step_size", "gamma", "power",
    "milestones", "_milestones", "factor", "start_factor", "end_factor", "patience", "cooldown", "threshold", "mode",
)  # fmt: skip
"""The settings of torch's schedulers. Unlike the rest of their state, these do not change during training."""
PER_GROUP = frozenset({"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"})


def follow_groups(optimizer: Any, saved: dict[str, Any], live: Mapping[str, Any]) -> None:
    """Fit a saved state to an optimizer that has been restored with other groups. Those have their own rates."""
    saved.update((name, live[name]) for name in PER_GROUP if name in live)
    for name, setting in (("base_lrs", "initial_lr"), ("_last_lr", "lr")):
        if name in saved:
            saved[name] = [copy.deepcopy(group[setting]) for group in optimizer.param_groups]
    for saved_child, live_child in zip(saved.get("_schedulers") or (), live.get("_schedulers") or (), strict=False):
        follow_groups(optimizer, saved_child, live_child)


def check_scheduler(plan: Plan, scheduler: Any, node: Node, saved: Any, path: Path) -> None:
    """Other libraries' schedulers have no common base class, and are known by their names."""
    live_class = type(scheduler).__name__
    saved_class = (node.settings or {}).get("class", "").rpartition(".")[2] if isinstance(node, State) else ""
    if not isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler):
        if "Scheduler" not in live_class or not isinstance(saved, Mapping):
            return
    elif not isinstance(saved, Mapping):
        raise plan.mismatch(path, ["the saved value is no scheduler's state"], "Check the part's name.")
    live = scheduler.state_dict()
    unsaved, foreign = _public(live.keys() - saved.keys()), _public(saved.keys() - live.keys())
    # A wrapper may come or go between starts. Its state is that of the scheduler in it.
    is_wrapper = "AcceleratedScheduler" in (saved_class, live_class)
    if saved_class and saved_class != live_class and not is_wrapper:
        message = f"{path_text(path)} is a {live_class}, and takes the state of a {saved_class}."
        plan.warnings.append(StateWarning(f"{message} For another schedule, track it under another name."))
    elif unsaved:
        message = f"{path_text(path)} was saved without {unsaved}, which keep their live values."
        plan.warnings.append(StateWarning(f"{message} Was it a {live_class}?"))
    elif not saved_class and set(foreign).intersection(_SETTINGS):
        message = f"{path_text(path)} was saved with {foreign}, which it does not have."
        plan.warnings.append(StateWarning(f"{message} Was it a {live_class}?"))
    if not plan.resuming:
        return
    changed = list(_changed_settings(saved, live))
    if changed:
        plan.warnings.append(
            ConfigChanged(
                f"{path_text(path)} was made otherwise than in {plan.contents.place}:{bullet_lines(changed)}\n"
                "The saved values are in force. For another schedule, track a new scheduler under another name."
            )
        )


def _public(names: Iterable[Any]) -> list[str]:
    return sorted(name for name in map(str, names) if not name.startswith("_"))


def _changed_settings(saved: Mapping[str, Any], live: Mapping[str, Any]) -> Iterator[str]:
    for name in _SETTINGS:
        if name not in saved or name not in live or hasattr(live[name], "shape"):  # Arrays do not compare with `!=`.
            continue
        if saved[name] != live[name]:
            yield f"{name}: saved {saved[name]}, now {live[name]}"
    # `SequentialLR` and `ChainedScheduler` hold the states of other schedulers.
    saved_children = saved.get("_schedulers") or ()
    live_children = live.get("_schedulers") or ()
    for saved_child, live_child in zip(saved_children, live_children, strict=False):
        if isinstance(saved_child, Mapping) and isinstance(live_child, Mapping):
            yield from _changed_settings(saved_child, live_child)
