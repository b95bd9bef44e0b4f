"""Find the networks, optimizers and tensors in a `Bundle`, and move them to a device."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from tensorkeep.state import graph
from tensorkeep.state.attributes import Attributes, BundleBase
from tensorkeep.state.containers import set_attribute
from tensorkeep.state.kinds import has_settable_fields, is_helper, kind_of

_CONTAINERS = (dict, list, tuple, collections.deque, BundleBase, Attributes)
_ALWAYS_STATE = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)
_DATA_SOURCES = (DataLoader, Dataset, Sampler)


def _may_hold_state(value: Any) -> bool:
    """Whether to look inside an object. A live object looks after what it holds, and a data set's tensors are data."""
    if isinstance(value, _CONTAINERS):
        return True
    if isinstance(value, (torch.Tensor, *_DATA_SOURCES)) or kind_of(value):
        return False
    is_dataclass_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass_instance or has_settable_fields(value) or is_helper(value)


# Containers add no depth, so a value's depth is the number of helper objects around it.
_STATE_SEARCH = graph.Search(_may_hold_state, max_depth=3, transparent=_CONTAINERS, once=True)


def state_holders(root: Any, bundle: BundleBase) -> Iterator[Any]:
    """The live objects and tensors in `root`, without following any reference back to the bundle that holds it.

    Inside a helper object only networks, optimizers and tensors count. Otherwise a simulated environment would become
    a member merely because it has a random generator.
    """
    for value, _, depth in graph.walk([root], _STATE_SEARCH, avoid=[bundle]):
        if isinstance(value, _ALWAYS_STATE) or (depth == 0 and kind_of(value)):
            yield value


def holds_state(value: Any, bundle: BundleBase) -> bool:
    return next(state_holders(value, bundle), None) is not None


def move_to_device(bundle: BundleBase, device: Any) -> None:
    holders = list(state_holders(bundle.members(), bundle))
    replacements = _move_modules([held for held in holders if isinstance(held, torch.nn.Module)], device)
    _TensorMover(device, replacements).move(bundle)
    for held in holders:
        if isinstance(held, torch.optim.Optimizer):
            _move_optimizer(held, replacements)


def _move_modules(modules: list[torch.nn.Module], device: Any) -> dict[int, Any]:
    """Returns the parameter that now stands for each old one, by the old one's id. Often they are the same object."""
    before = [parameter for module in modules for parameter in module.parameters()]
    after = [parameter for module in modules for parameter in module.to(device).parameters()]
    return {id(old): new for old, new in zip(before, after, strict=True)}


class _TensorMover:
    """Moves the tensors that containers and helper objects hold.

    This does not use `graph.walk`, because an object can be updated only after everything in it has been moved.
    """

    def __init__(self, device: Any, replacements: dict[int, Any]) -> None:
        self._device = device
        self._replacements = replacements
        """The object that replaces each moved tensor or rebuilt tuple, by the id of the original."""
        self._seen: dict[int, Any] = {}
        """The objects met so far, by id. Holding them keeps a new object from taking one of their ids."""

    def move(self, value: Any) -> Any:
        """Returns what should replace the value, which is the value itself unless it is a tensor or a tuple."""
        if type(value) in graph.LEAVES:
            return value
        if id(value) in self._replacements or id(value) in self._seen:
            return self._replacements.get(id(value), value)
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            self._replacements[id(value)] = _tensor_on(self._device, value)
        elif isinstance(value, BundleBase):
            self._move_contents(value, value.members())
        elif _may_hold_state(value):
            self._move_contents(value, dict(graph.contents(value)))
        return self._replacements.get(id(value), value)

    def _move_contents(self, owner: Any, before: dict[Any, Any]) -> None:
        after = {key: self.move(item) for key, item in before.items()}
        changed = {key: item for key, item in after.items() if item is not before[key]}
        if not changed:
            return
        if isinstance(owner, tuple):
            rebuild = getattr(owner, "_make", type(owner))  # Named tuples have `_make`.
            self._replacements[id(owner)] = rebuild(after.values())
            return
        for key, item in changed.items():
            if isinstance(owner, (dict, list, collections.deque)):
                owner[key] = item
            elif isinstance(owner, Attributes):
                set_attribute(owner.obj, key, item)
            else:
                set_attribute(owner, key, item)


def _tensor_on(device: Any, tensor: torch.Tensor) -> torch.Tensor:
    # Inside a module, torch moves a parameter in place where it can, so that references to it stay valid.
    carrier = torch.nn.Module()
    carrier.held = tensor if isinstance(tensor, torch.nn.Parameter) else torch.nn.Buffer(tensor.detach())
    moved = carrier.to(device).held
    assert isinstance(moved, torch.Tensor)
    if moved.device == tensor.device:
        return tensor
    return moved.requires_grad_(tensor.requires_grad)


def _move_optimizer(optimizer: torch.optim.Optimizer, replacements: dict[int, Any]) -> None:
    for group in optimizer.param_groups:
        step_is_on_device = group.get("capturable") or group.get("fused")
        for position, old in enumerate(group["params"]):
            new = replacements.get(id(old), old)
            group["params"][position] = new
            if old not in optimizer.state:
                continue
            state = optimizer.state.pop(old)
            optimizer.state[new] = state
            for name, value in state.items():
                if name != "step" or step_is_on_device:
                    state[name] = _TensorMover(new.device, {}).move(value)
