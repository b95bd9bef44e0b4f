"""Objects of which only `state_dict` and `load_state_dict` are known, and the care that calling those takes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from tensorkeep.format.tree import KeyPath, Node, State, path_text, unwrap
from tensorkeep.state import graph
from tensorkeep.state.kinds.kind import Kind, is_helper
from tensorkeep.state.restore.live_tensors import is_dense, live_identity
from tensorkeep.state.restore.plan import Plan
from tensorkeep.tensors import private_torch
from tensorkeep.tensors.memory import is_expanded
from tensorkeep.values.classes import class_name

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.restore.walk import Context, Restore

_STATE_DICT = graph.Search(lambda value: isinstance(value, (dict, list, tuple)), max_depth=6, max_items=1000)


class ObjectKind(Kind):
    is_safe_to_ask = False

    def matches(self, cls: type) -> bool:
        return True

    def capture(self, capture: Capture, live: Any) -> Node:
        return State("object", capture.encode(live.state_dict()), settings={"class": class_name(type(live))})

    def plan(self, restore: Restore, live: Any, node: Node, context: Context) -> None:
        current = live.state_dict()
        state = restore.merge(current, unwrap(node), context.path)
        restore.plan.later(functools.partial(load_state_dict, live, current, state))


class GradScalerKind(ObjectKind):
    def matches(self, cls: type) -> bool:
        return issubclass(cls, torch.amp.GradScaler)

    def plan(self, restore: Restore, live: Any, node: Node, context: Context) -> None:
        super().plan(restore, live, node, context)
        restore.plan.later(functools.partial(_reset_scaler, restore.plan, live, context.path))


def load_state_dict(live: Any, before: Any, state: Any) -> None:
    """`before` is the state dict that the object gave when the restore was planned."""
    old, new = _tensors_in(before), _tensors_in(state)
    pairs = {path: (old[path], new[path]) for path in old if path in new and old[path].shape == new[path].shape}
    versions_before = [private_torch.version_of(tensor) for tensor, _ in pairs.values()]
    with keeping_identities(live):
        live.load_state_dict(state)
    versions_after = [private_torch.version_of(tensor) for tensor, _ in pairs.values()]
    if pairs and versions_after == versions_before:  # The load has written to none of the object's tensors.
        _fill_if_ignored(live, pairs)


def _fill_if_ignored(live: Any, pairs: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copy the new values into the old tensors, unless the load has replaced some of those.

    `torch.distributed.checkpoint` fills a state dict in place. So the `load_state_dict` of an object that was written
    for it may ignore the tensors that it is given.
    """
    now = _tensors_in(live.state_dict())
    if all(path in now and live_identity(now[path]) == live_identity(old) for path, (old, _) in pairs.items()):
        for old, new in pairs.values():
            old.copy_(new)


def _tensors_in(state: Any) -> dict[tuple[Any, ...], torch.Tensor]:
    found = graph.walk([state], _STATE_DICT)
    return {path: value for value, path, _ in found if isinstance(value, torch.Tensor) and _is_writable(value)}


def _is_writable(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not (tensor.is_inference() or is_expanded(tensor))


def _reset_scaler(plan: Plan, scaler: torch.amp.GradScaler, path: KeyPath) -> None:
    """The live scaler may be between `unscale_` and `update`, which `load_state_dict` does not undo."""
    if not scaler.is_enabled():
        return
    try:
        private_torch.forget_unfinished_step(scaler)
    except private_torch.MissingFromTorch as error:
        message = f"{error} If {path_text(path)} was in the middle of a step, it may refuse the next one."
        plan.warn(message)


def _may_wrap_optimizer(value: Any) -> bool:
    if isinstance(value, torch.nn.Module):
        return False
    return isinstance(value, (list, tuple, dict, torch.optim.Optimizer)) or is_helper(value)


_SEARCH = graph.Search(_may_wrap_optimizer, max_depth=3, max_items=20, max_values=20, once=True)


def _optimizers_in(live: Any) -> list[torch.optim.Optimizer]:
    """The object itself if it is an optimizer, and those that it wraps."""
    return [value for value, _, _ in graph.walk([live], _SEARCH) if isinstance(value, torch.optim.Optimizer)]


@contextlib.contextmanager
def keeping_identities(live: Any) -> Iterator[None]:
    """Put this around `live.load_state_dict`. It covers `live` if that is an optimizer, and any that it wraps.

    An optimizer's load makes new groups, a new `state` and a new tensor for a learning rate. A script, a wrapper or a
    CUDA graph that holds the old ones would go on changing them to no effect. So the values are moved into those.
    """
    # A wrapper may forward these names to the optimizer inside it, and then has no attributes of its own.
    owners = [vars(optimizer) for optimizer in _optimizers_in(live)]
    before = [(owner, name, owner[name]) for name in ("param_groups", "state") for owner in owners if name in owner]
    yield
    replaced = [(owner, name, old, owner[name]) for owner, name, old in before if owner[name] is not old]
    refilled: dict[int, Any] = {}  # By the new object's id, since the load may have made two optimizers share one.
    for owner, name, old, new in replaced:
        if id(new) not in refilled:
            refill = _refill_groups if name == "param_groups" else _refill_state
            refilled[id(new)] = refill(old, new)
        owner[name] = refilled[id(new)]


def _refill_state(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    old.clear()
    old.update(new)
    return old


def _refill_groups(old: Any, new: Any) -> Any:
    if len(old) != len(new):
        return new
    filled: set[int] = set()
    for group, loaded in zip(old, new, strict=True):
        settings = {name: _refill_setting(group.get(name), value, filled) for name, value in loaded.items()}
        group.clear()
        group.update(settings)
    return old


def _refill_setting(old: Any, new: Any, filled: set[int]) -> Any:
    """Returns the value to put in the group: the old tensor with the new value in it where that works, or else `new`.

    `filled` has the ids of the tensors that have already taken a value.
    """
    if type(old) is tuple and type(new) is tuple and len(old) == len(new):
        return tuple(_refill_setting(first, second, filled) for first, second in zip(old, new, strict=True))
    if not (isinstance(old, torch.Tensor) and isinstance(new, (torch.Tensor, float, int))) or old is new:
        return new
    value = torch.as_tensor(new, dtype=old.dtype, device=old.device)
    if value.shape not in (old.shape, ()):
        return new
    if id(old) in filled and not torch.equal(old, value.expand_as(old)):
        return new  # Two groups share this tensor, but were saved with different values.
    filled.add(id(old))
    return old.copy_(value)
