"""Keep the objects inside an optimizer that a script, a wrapper or a CUDA graph may hold.

An optimizer's `load_state_dict` makes new groups, a new `state` and a new tensor for a learning rate. Whoever holds the
old ones would go on changing them to no effect. So the loaded values are moved into the old objects afterwards.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tensorkeep.state import graph
from tensorkeep.state.kinds import is_helper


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
    """Put this around `live.load_state_dict`. It covers `live` if that is an optimizer, and any that it wraps."""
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
