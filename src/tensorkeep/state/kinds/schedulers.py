"""Learning rate schedulers, and the rates that they put into their optimizers.

A scheduler's `load_state_dict` accepts any dict, and silently overwrites the settings that the scheduler was made with.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from tensorkeep.format.tree import KeyPath, Node, path_text, unwrap
from tensorkeep.state import graph
from tensorkeep.state.kinds.objects import ObjectKind, load_state_dict
from tensorkeep.state.restore.decoder import saved_settings
from tensorkeep.state.restore.plan import CHECK_THE_NAME, Plan

if TYPE_CHECKING:
    from tensorkeep.state.restore.walk import Context, Restore


_SETTINGS = (
    "T_max", "T_0", "T_mult", "eta_min", "total_steps", "total_iters", "total_size", "step_size", "gamma", "power",
    "milestones", "_milestones", "factor", "start_factor", "end_factor", "patience", "cooldown", "threshold", "mode",
)  # fmt: skip
"""The settings of torch's schedulers. Unlike the rest of their state, these do not change during training."""
PER_GROUP = frozenset({"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"})
"""The entries of a scheduler's state that have an item for each parameter group."""
_MOMENTUM = ("momentum", "betas")
_SEARCH = graph.Search(
    lambda value: not isinstance(value, torch.nn.Module), max_depth=3, max_items=100, max_values=100, once=True
)


class SchedulerKind(ObjectKind):
    def matches(self, cls: type) -> bool:
        return _is_scheduler_class(cls)

    def plan(self, restore: Restore, live: Any, node: Node, context: Context) -> None:
        plan, current = restore.plan, live.state_dict()
        state = restore.merge(current, unwrap(node), context.path)
        _check(plan, live, node, state, context.path)
        if isinstance(live, torch.optim.lr_scheduler.LRScheduler) and live.optimizer in plan.policy.regrouped:
            plan.later(functools.partial(_follow_groups, live.optimizer, state, current))
        plan.later(functools.partial(load_state_dict, live, current, state))


def _is_scheduler_class(cls: type) -> bool:
    """Other libraries' schedulers have no common base class, and are known by their names."""
    return issubclass(cls, torch.optim.lr_scheduler.LRScheduler) or "Scheduler" in cls.__name__


def _follow_groups(optimizer: Any, saved: dict[str, Any], live: Mapping[str, Any]) -> None:
    """Change a saved state to fit an optimizer whose groups are not the saved ones. The rates come from its groups."""
    saved.update((name, live[name]) for name in PER_GROUP if name in live)
    for name, setting in (("base_lrs", "initial_lr"), ("_last_lr", "lr")):
        if name in saved:
            saved[name] = [copy.deepcopy(group[setting]) for group in optimizer.param_groups]
    for saved_child, live_child in zip(saved.get("_schedulers") or (), live.get("_schedulers") or (), strict=False):
        _follow_groups(optimizer, saved_child, live_child)


def _check(plan: Plan, scheduler: Any, node: Node, saved: Any, path: KeyPath) -> None:
    """`saved` is the decoded `node`."""
    if not isinstance(saved, Mapping):
        if isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler):
            raise plan.mismatch(path, ["the saved value is no scheduler's state"], CHECK_THE_NAME)
        return
    live = scheduler.state_dict()
    saved_class = saved_settings(node).get("class", "").rpartition(".")[2]
    doubt = _sign_of_another_class(saved_class, type(scheduler).__name__, saved, live)
    if doubt:
        plan.warn(f"{path_text(path)} {doubt}")
    if not plan.policy.resuming:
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


# When only one of a scheduler and its optimizer is restored


def schedulers_in(parts: Iterable[Any]) -> list[Any]:
    """The schedulers that these parts are or hold, if they drive one of torch's optimizers."""
    return [
        value
        for value, _, _ in graph.walk(parts, _SEARCH)
        if _is_scheduler_class(type(value)) and isinstance(getattr(value, "optimizer", None), torch.optim.Optimizer)
    ]


class ScriptRates:
    """Remembers what these schedulers have put into their optimizers' groups, to put it back after a restore."""

    def __init__(self, schedulers: Iterable[Any]) -> None:
        self.groups = {id(group): group for scheduler in schedulers for group in scheduler.optimizer.param_groups}
        self._rates = {key: copy.deepcopy(_scheduled(group)) for key, group in self.groups.items()}

    def put_back(self) -> None:
        for key, group in self.groups.items():
            added_by_restore = _scheduled(group).keys() - self._rates[key].keys()
            for name in added_by_restore.difference(_MOMENTUM):  # The optimizer itself needs a momentum.
                del group[name]
            for name, value in self._rates[key].items():
                _set(group, name, value)


def take_last_rates(scheduler: Any) -> None:
    """Give the last rates of a restored scheduler to its optimizer, which was not restored.

    Most schedulers compute each rate from the one in the group.
    """
    for group, rate in zip(scheduler.optimizer.param_groups, getattr(scheduler, "_last_lr", ()), strict=False):
        _set(group, "lr", rate)


def _scheduled(group: dict[str, Any]) -> dict[str, Any]:
    """The settings in a group that a scheduler controls."""
    names = {"lr"}
    if "max_momentum" in group:  # Cyclic schedulers add this, and also set the momentum.
        names.update(_MOMENTUM)
    return {name: value for name, value in group.items() if name in names or name.endswith(("_lr", "_momentum"))}


def _set(group: dict[str, Any], name: str, value: Any) -> None:
    if isinstance(group.get(name), torch.Tensor):  # A captured graph may hold it.
        group[name].fill_(value)
    else:
        group[name] = value
