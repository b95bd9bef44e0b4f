"""Keep an optimizer's rates in step with its scheduler, when only one of the two is restored."""

import copy
from collections.abc import Iterable
from typing import Any

import torch

from tensorkeep.state import graph
from tensorkeep.state.schedulers import is_scheduler

_SEARCH = graph.Search(
    lambda value: not isinstance(value, torch.nn.Module), max_depth=3, max_items=100, max_values=100, once=True
)
_MOMENTUM = ("momentum", "betas")


def schedulers_in(parts: Iterable[Any]) -> list[Any]:
    """The schedulers that these parts are or hold, if they drive one of torch's optimizers."""
    return [
        value
        for value, _, _ in graph.walk(parts, _SEARCH)
        if is_scheduler(value) and isinstance(getattr(value, "optimizer", None), torch.optim.Optimizer)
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
