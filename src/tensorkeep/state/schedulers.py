"""Check a learning rate scheduler's saved state against the live scheduler.

A scheduler's `load_state_dict` accepts any dict, and silently overwrites the settings that the scheduler was made with.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from tensorkeep.errors import StateWarning
from tensorkeep.format.tree import KeyPath, Node, path_text
from tensorkeep.state.nodes import saved_settings
from tensorkeep.state.plan import CHECK_THE_NAME, Plan

_SETTINGS = (
    "T_max", "T_0", "T_mult", "eta_min", "total_steps", "total_iters", "total_size", "step_size", "gamma", "power",
    "milestones", "_milestones", "factor", "start_factor", "end_factor", "patience", "cooldown", "threshold", "mode",
)  # fmt: skip
"""The settings of torch's schedulers. Unlike the rest of their state, these do not change during training."""
PER_GROUP = frozenset({"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"})
"""The entries of a scheduler's state that have an item for each parameter group."""


def is_scheduler(value: Any) -> bool:
    """Other libraries' schedulers have no common base class, and are known by their names."""
    return isinstance(value, torch.optim.lr_scheduler.LRScheduler) or "Scheduler" in type(value).__name__


def follow_groups(optimizer: Any, saved: dict[str, Any], live: Mapping[str, Any]) -> None:
    """Change a saved state to fit an optimizer whose groups are not the saved ones. The rates come from its groups."""
    saved.update((name, live[name]) for name in PER_GROUP if name in live)
    for name, setting in (("base_lrs", "initial_lr"), ("_last_lr", "lr")):
        if name in saved:
            saved[name] = [copy.deepcopy(group[setting]) for group in optimizer.param_groups]
    for saved_child, live_child in zip(saved.get("_schedulers") or (), live.get("_schedulers") or (), strict=False):
        follow_groups(optimizer, saved_child, live_child)


def check_scheduler(plan: Plan, scheduler: Any, node: Node, saved: Any, path: KeyPath) -> None:
    """`saved` is the decoded `node`."""
    if not isinstance(saved, Mapping):
        if isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler):
            raise plan.mismatch(path, ["the saved value is no scheduler's state"], CHECK_THE_NAME)
        return
    live = scheduler.state_dict()
    saved_class = saved_settings(node).get("class", "").rpartition(".")[2]
    doubt = _sign_of_another_class(saved_class, type(scheduler).__name__, saved, live)
    if doubt:
        plan.warnings.append(StateWarning(f"{path_text(path)} {doubt}"))
    if not plan.resuming:
        return
    changed = list(_changed_settings(saved, live))
    if changed:
        plan.warn_of_changed_settings(path, changed, "For another schedule, track a new scheduler under another name.")


def _sign_of_another_class(
    saved_class: str, live_class: str, saved: Mapping[str, Any], live: Mapping[str, Any]
) -> str | None:
    """The text of a warning, if the state seems to be another scheduler's. Other tools' files name no class."""
    # A wrapper may come or go between starts. Its state is that of the scheduler in it.
    is_wrapper = "AcceleratedScheduler" in (saved_class, live_class)
    if saved_class and saved_class != live_class and not is_wrapper:
        return (
            f"is a {live_class}, and takes the state of a {saved_class}. "
            "For another schedule, track it under another name."
        )
    unsaved = _public(live.keys() - saved.keys())
    if unsaved:
        return f"was saved without {unsaved}, which keep their live values. Was it a {live_class}?"
    unknown = _public(saved.keys() - live.keys())
    if not saved_class and set(unknown).intersection(_SETTINGS):
        return f"was saved with {unknown}, which it does not have. Was it a {live_class}?"
    return None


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
