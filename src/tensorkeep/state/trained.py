"""What an optimizer trains, beyond its own state and that of the tracked modules.

That is: parameters which lie in nothing that is saved, parameters which were thawed or frozen, groups which were added,
and the gradients of an accumulation that is under way. Most trainings have none of these, and then nothing is stored.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tensorkeep.state.libraries.torchao.joined import weights_of
from tensorkeep.state.names import ParameterNames
from tensorkeep.tensors import private_torch, shards

_WITNESSES = 3
"""How many of an optimizer's parameters are watched for its steps and for backward passes."""


class _Made(NamedTuple):
    groups: int
    trains: dict[int, bool]
    """By its id, whether each parameter required gradients."""


class _Seen(NamedTuple):
    witnesses: list[torch.Tensor]
    updates: object
    gradients: object
    is_accumulating: bool
    steps_idle: int | None = None
    """How often it has been looked at since it last stepped or got gradients. None if it never has."""


_made: Any = WeakIdKeyDictionary()
_seen: Any = WeakIdKeyDictionary()


def note_start(optimizer: Any) -> None:
    """Note the optimizer as the script has made it, before any training."""
    _made[optimizer] = _Made(len(optimizer.param_groups), {id(p): p.requires_grad for p in weights_of(optimizer)})
    _seen.pop(optimizer, None)
    look_at([optimizer])


def look_at(optimizers: Iterable[Any]) -> None:
    """Call this at the end of each step. Gradients that came without an update are those of an accumulation.

    It compares counters, since a hook would change what `torch.compile` makes of the optimizer's step.
    """
    for optimizer in optimizers:
        last: _Seen | None = _seen.get(optimizer)
        witnesses = last.witnesses if last else _witnesses(optimizer)
        updates, gradients = _updates(optimizer, witnesses), _gradients(witnesses)
        if last is None:
            _seen[optimizer] = _Seen(witnesses, updates, gradients, False)
        elif last.updates != updates:
            _seen[optimizer] = _Seen(witnesses, updates, gradients, False, 0)
        elif last.gradients != gradients:
            _seen[optimizer] = _Seen(witnesses, updates, gradients, any(gradients), 0)
        elif last.steps_idle is not None:
            _seen[optimizer] = last._replace(steps_idle=last.steps_idle + 1)


def has_stopped_training(optimizer: Any, steps: int) -> bool:
    """Whether it has trained, but not in so many of the last steps."""
    return optimizer in _seen and (_seen[optimizer].steps_idle or 0) >= steps


def trained_by(optimizer: Any, names: ParameterNames, is_saved: Callable[[torch.Tensor], bool]) -> dict[str, Any]:
    """What to store for it. Of a sharded tensor, that is this rank's share."""
    made, seen = _made.get(optimizer), _seen.get(optimizer)
    keyed, state = dict(_keyed(optimizer, names)), getattr(optimizer, "state", {})
    found: dict[str, Any] = {
        "weights": {
            key: shards.held_here(parameter).detach()
            for key, parameter in keyed.items()
            if key.startswith("#") and (parameter.requires_grad or parameter in state) and not is_saved(parameter)
        }
    }
    if made:
        key_of = {id(parameter): key for key, parameter in keyed.items()}
        added = optimizer.param_groups[made.groups :]
        found["added"] = {made.groups + n: [key_of[id(p)] for p in group["params"]] for n, group in enumerate(added)}
        found["trains"] = {
            key: p.requires_grad for key, p in keyed.items() if made.trains.get(id(p)) != p.requires_grad
        }
    if seen and seen.is_accumulating:
        found["gradients"] = {key: shards.held_here(p.grad).detach() for key, p in keyed.items() if p.grad is not None}
    if seen and not any(witness.requires_grad for witness in seen.witnesses):
        _look_anew(optimizer, seen.is_accumulating)
    return {name: value for name, value in found.items() if value}


def added_groups(optimizer: Any, names: ParameterNames, stored: Mapping[str, Any]) -> list[list[torch.Tensor]]:
    """The parameters of each group that training has added, unless the script has added it too.

    Raises `LookupError` for a parameter that is in no live module.
    """
    by_name = {name: parameter for parameter in names.parameters() for name in names.of(parameter)}
    added = stored.get("added", {})
    return [[by_name[key] for key in added[number]] for number in added if number >= len(optimizer.param_groups)]


def add_groups(optimizer: Any, groups: list[list[torch.Tensor]]) -> None:
    """Their settings come with the optimizer's state."""
    for parameters in groups:
        first = optimizer.param_groups[0]
        named = (
            [(str(n), parameter) for n, parameter in enumerate(parameters)] if "param_names" in first else parameters
        )
        optimizer.add_param_group({"params": named})


def restore_trained(optimizer: Any, names: ParameterNames, stored: Mapping[str, Any], *, is_own: bool) -> list[str]:
    """Call it once the optimizer has its groups. Returns what could not be restored.

    `is_own` says that this very rank saved it, and not rank 0 of another number of ranks.
    """
    keyed, left = dict(_keyed(optimizer, names)), []
    for key, trains in stored.get("trains", {}).items():
        if key in keyed:
            keyed[key].requires_grad_(trains)
    for what in ("weights", "gradients"):
        for key, saved in stored.get(what, {}).items():
            live = keyed.get(key)
            fits = live is not None and shards.held_here(live).shape == saved.shape
            if live is None or not fits or not (is_own or (what == "weights" and not shards.is_sharded(live))):
                left.append(f"the {what} of {key.replace('#', 'parameter ')}")
            elif what == "weights":
                shards.held_here(live).detach().copy_(saved)
            elif saved.is_sparse:
                live.grad = saved.to(live.device)
            else:
                live.grad = torch.zeros_like(live) if live.grad is None else live.grad
                shards.held_here(live.grad).detach().copy_(saved)
    _look_anew(optimizer, is_accumulating="gradients" in stored and is_own)
    return left


def _look_anew(optimizer: Any, is_accumulating: bool) -> None:
    _seen.pop(optimizer, None)
    look_at([optimizer])
    _seen[optimizer] = _seen[optimizer]._replace(is_accumulating=is_accumulating)


def _keyed(optimizer: Any, names: ParameterNames) -> Iterator[tuple[str, torch.Tensor]]:
    """Each parameter by its name, or else by its position among those without one."""
    unnamed = 0
    for parameter in weights_of(optimizer):
        known = names.of(parameter)
        yield (known[0] if known else f"#{unnamed}"), parameter
        unnamed += not known


def _witnesses(optimizer: Any) -> list[torch.Tensor]:
    trained = [parameter for parameter in weights_of(optimizer) if parameter.requires_grad]
    return trained[:: max(1, len(trained) // (_WITNESSES - 1))][: _WITNESSES - 1] + trained[-1:]


def _updates(optimizer: Any, witnesses: list[torch.Tensor]) -> list[object]:
    """Its count of steps is surer than a weight's version, which misses `.data` and also counts a swap."""
    state, marks = getattr(optimizer, "state", {}), []
    for witness in witnesses:
        own = state.get(witness)
        count = own.get("step", witness) if isinstance(own, dict) else witness
        marks.append((count is witness, private_torch.version_of(count) if isinstance(count, torch.Tensor) else count))
    first = optimizer.param_groups[0] if witnesses else {}
    return [*marks, *(count for count in (first.get("step"), first.get("k")) if isinstance(count, int))]


def _gradients(witnesses: list[torch.Tensor]) -> list[object]:
    gradients = (witness.grad if witness.is_leaf else None for witness in witnesses)
    return [None if grad is None else (id(grad), private_torch.version_of(grad)) for grad in gradients]
