"""What an optimizer trains, beyond its own state and that of the tracked modules.

That is: parameters which lie in nothing that is saved, parameters which were thawed, frozen, added or resized, and the
gradients of an accumulation that is under way. Most trainings have none of these, and then nothing is stored.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tensorkeep.errors import MismatchError
from tensorkeep.state.graph import ByIdentity
from tensorkeep.state.kinds.kind import weights_of
from tensorkeep.state.names import ParameterNames
from tensorkeep.tensors import private_torch, shards

_SPENT_AT = "_tensorkeep_spent_at"
"""An attribute of a gradient: its version when an update used it. A weak reference would break `swap_tensors`."""

Added = dict[int, list[torch.Tensor]]
"""Parameters, by the number of their group."""


@dataclass(frozen=True)
class _Made:
    sizes: list[int]
    """Of its groups."""
    trains: dict[int, bool]
    """By its id, whether each parameter required gradients."""
    versions: dict[int, int]
    shapes: dict[tuple[int, int], tuple[int, ...]]
    """By group and position, since training resizes a parameter by putting another in its place."""


@dataclass
class _Watch:
    """Follows one optimizer's updates, to tell left-over gradients from those that are still to be used."""

    hook_calls: int = 0
    last_calls: int = 0
    last_count: object = None
    last_traces: object = None
    last_weights: list[torch.Tensor] = field(default_factory=list)
    last_trains: list[bool] = field(default_factory=list)
    last_groups: int = 0
    """What differs from these three at a resume was set by hand, as between a notebook's cells."""
    steps_idle: int | None = None
    """How many steps have ended since it last stepped or got gradients. None if it never has."""

    def after_update(self, optimizer: Any, *_: object) -> None:
        if not torch.compiler.is_compiling():  # This keeps it out of a compiled step.
            self.hook_calls += 1
            _mark_as_spent(_first_gradient(weights_of(optimizer)))

    def look(self, optimizer: Any, steps_ended: int = 0) -> None:
        weights = weights_of(optimizer)
        gradient, count = _first_gradient(weights), None if self.hook_calls else _count_of_updates(optimizer)
        if self.hook_calls != self.last_calls:
            # A new accumulation takes two writes: one to zero, one to add. A GAN's other loss only adds.
            if _writes_since_update(gradient) == 1:
                _mark_as_spent(gradient)
        elif count != self.last_count and not self.hook_calls:  # Its step is compiled, or another takes it.
            _mark_as_spent(gradient)
        trains = [weight.requires_grad for weight in weights]
        weight = weights[trains.index(True)] if True in trains else None
        traces = self.hook_calls, count, _version(weight), id(gradient), _version(gradient)
        if self.last_traces not in (None, traces):
            self.steps_idle = 0
        elif self.steps_idle is not None:
            self.steps_idle += steps_ended
        self.last_calls, self.last_count, self.last_traces = self.hook_calls, count, traces
        self.last_weights, self.last_trains, self.last_groups = weights, trains, len(optimizer.param_groups)


_made: Any = WeakIdKeyDictionary()
_watches: Any = ByIdentity()


def note_start(optimizer: Any) -> None:
    """Note the optimizer as the script has made it, before any training."""
    weights = weights_of(optimizer)
    _made[optimizer] = _Made(
        [len(group["params"]) for group in optimizer.param_groups],
        {id(weight): weight.requires_grad for weight in weights},
        {id(weight): _version(weight) for weight in weights},
        {place: tuple(parameter.shape) for place, parameter in _placed(optimizer)},
    )
    _watch_anew(optimizer)


def look_at(optimizers: Iterable[Any], *, steps_ended: int = 1) -> None:
    """Call this at the end of each step, and at each save, which ends none."""
    for optimizer in optimizers:
        if watch := _watches.get(optimizer):
            watch.look(optimizer, steps_ended)
        else:  # It has trained unwatched.
            _mark_as_spent(_first_gradient(weights_of(optimizer)))
            _watch_anew(optimizer)


def has_stopped_training(optimizer: Any, steps: int) -> bool:
    """Whether it has trained, but not in so many of the last steps."""
    return optimizer in _watches and (_watches[optimizer].steps_idle or 0) >= steps


def trained_by(optimizer: Any, names: ParameterNames, is_saved: Callable[[torch.Tensor], bool]) -> dict[str, Any]:
    """What to store for it. Of a sharded tensor, that is this rank's share."""
    made, keyed = _made.get(optimizer), dict(_keyed(optimizer, names))
    found: dict[str, Any] = {
        "weights": {
            key: shards.held_here(parameter).detach()
            for key, parameter in keyed.items()
            if key.startswith("#") and _has_trained(optimizer, parameter) and not is_saved(parameter)
        },
        "added": _keys_of_added(optimizer, keyed),
        "resized": resized_by(optimizer, names),
    }
    if made:
        found["trains"] = {
            key: p.requires_grad for key, p in keyed.items() if made.trains.get(id(p)) != p.requires_grad
        }
    if _writes_since_update(_first_gradient(weights_of(optimizer))) != 0:
        gradients = {key: shards.held_here(p.grad).detach() for key, p in keyed.items() if p.grad is not None}
        if any(gradient.is_sparse or gradient.any() for gradient in gradients.values()):
            found["gradients"] = gradients
    return {name: value for name, value in found.items() if value}


def resized_by(optimizer: Any, names: ParameterNames) -> dict[str, tuple[int, ...]]:
    """The shapes that the script had made, by each key of the parameters that have others now."""
    first = first_shapes([optimizer])
    keyed = _keyed(optimizer, names) if first else ()
    return {name: first[id(p)] for key, p in keyed if id(p) in first for name in names.of(p) or [key]}


def first_shapes(optimizers: Iterable[Any] | None = None) -> dict[int, tuple[int, ...]]:
    """The same by the ids of the parameters. By default, of all the optimizers that runs have tracked."""
    return {
        id(parameter): first
        for optimizer in (list(_made) if optimizers is None else optimizers)
        if optimizer in _made
        for place, parameter in _placed(optimizer)
        if (first := _made[optimizer].shapes.get(place, parameter.shape)) != parameter.shape
    }


def loose_weights(
    optimizer: Any, names: ParameterNames, stored: Mapping[str, Any]
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """The key, the live parameter and the saved value of each that lies in nothing else that is saved."""
    saved = stored.get("weights", {})
    return ((key, live, saved[key]) for key, live in _keyed(optimizer, names) if key in saved)


def groups_with_strangers(optimizer: Any, names: ParameterNames) -> list[int]:
    """The groups to which training has added a parameter that a resume would not find."""
    added = _keys_of_added(optimizer, dict(_keyed(optimizer, names)))
    return [number for number, keys in added.items() if any(key.startswith("#") for key in keys)]


def added_groups(optimizer: Any, names: ParameterNames, stored: Mapping[str, Any]) -> Added:
    """The parameters that training has added, in new groups or to old ones, unless the script has added them too."""
    by_name = {name: parameter for parameter in names.parameters() for name in names.of(parameter)}
    held, added = set(map(id, weights_of(optimizer))), {}
    for number, keys in stored.get("added", {}).items():
        if number >= len(optimizer.param_groups) and not by_name.keys() >= set(keys):
            raise MismatchError(f"Training has added group {number}, whose parameters are in no module that is saved")
        added[number] = [by_name[key] for key in keys if key in by_name and id(by_name[key]) not in held]
    return added


def later_groups(optimizer: Any, saved: int) -> tuple[int, list[dict[str, Any]]]:
    """How many groups were added in this process since a save that had so many, and those of them that are to stay.

    The training will add its own again. Those that were added by hand stay.
    """
    if optimizer not in _made or not len(_made[optimizer].sizes) <= saved < len(optimizer.param_groups):
        return 0, []
    return len(optimizer.param_groups) - saved, optimizer.param_groups[max(saved, _watches[optimizer].last_groups) :]


def add_groups(optimizer: Any, added: Added) -> None:
    """Their settings and names come with the optimizer's state."""
    for number, parameters in added.items():
        if number < len(optimizer.param_groups):
            optimizer.param_groups[number]["params"].extend(parameters)
        elif "param_names" in optimizer.param_groups[0]:
            optimizer.add_param_group({"params": [(str(n), parameter) for n, parameter in enumerate(parameters)]})
        else:
            optimizer.add_param_group({"params": parameters})


def restore_trained(
    optimizer: Any,
    names: ParameterNames,
    stored: Mapping[str, Any],
    *,
    is_own: bool,
    saved_names: Collection[str | None] | None = None,
) -> list[str]:
    """Call it once the optimizer has its groups. Returns what could not be restored.

    `is_own` says that this very rank saved it, and not rank 0 of another number of ranks. `saved_names` are those
    that the parameters had at the save, which may be fewer than they have now.
    """
    keyed, left = dict(_keyed(optimizer, names, saved_names)), []
    made = _made[optimizer].trains if optimizer in _made else {}
    watch = _watches.get(optimizer, _Watch())
    last = dict(zip(map(id, watch.last_weights), watch.last_trains, strict=True))
    for key, parameter in keyed.items():
        now = parameter.requires_grad
        if last.get(id(parameter), now) == now:
            parameter.requires_grad = stored.get("trains", {}).get(key, made.get(id(parameter), now))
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
                vars(live.grad).pop(_SPENT_AT, None)
    _watch_anew(optimizer)
    return left


def _keyed(
    optimizer: Any, names: ParameterNames, among: Collection[str | None] | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each parameter by its name, or else by its position among those without one."""
    unnamed = 0
    for parameter in weights_of(optimizer):
        known = [name for name in names.of(parameter) if among is None or name in among]
        yield (known[0] if known else f"#{unnamed}"), parameter
        unnamed += not known


def _placed(optimizer: Any) -> Iterator[tuple[tuple[int, int], torch.Tensor]]:
    """Each parameter that has a shape, with its group and its position there."""
    for number, group in enumerate(optimizer.param_groups):
        for position, parameter in enumerate(group["params"]):
            if not torch.nn.parameter.is_lazy(parameter):
                yield (number, position), parameter


def _keys_of_added(optimizer: Any, keyed: Mapping[str, torch.Tensor]) -> dict[int, list[str]]:
    if optimizer not in _made:
        return {}
    sizes, key_of = dict(enumerate(_made[optimizer].sizes)), {id(parameter): key for key, parameter in keyed.items()}
    return {
        number: [key_of[id(parameter)] for parameter in group["params"][sizes.get(number, 0) :]]
        for number, group in enumerate(optimizer.param_groups)
        if len(group["params"]) > sizes.get(number, -1)
    }


def _has_trained(optimizer: Any, parameter: torch.Tensor) -> bool:
    made = _made.get(optimizer)
    has_changed = made is not None and made.versions.get(id(parameter)) != _version(parameter)
    return has_changed or parameter.requires_grad or parameter in getattr(optimizer, "state", {})


# Which gradients an update has used


def _watch_anew(optimizer: Any) -> None:
    if optimizer not in _watches:
        _watches[optimizer] = _Watch()
        inner = getattr(optimizer, "optimizer", optimizer)  # Accelerate's, for one, is a wrapper.
        with contextlib.suppress(AttributeError):  # One that skips torch's `__init__` takes no hooks.
            inner.register_step_post_hook(_watches[optimizer].after_update)
    watch = _watches[optimizer]
    watch.last_calls, watch.last_count = watch.hook_calls, _count_of_updates(optimizer)
    watch.last_traces = watch.steps_idle = None
    watch.look(optimizer)


def _first_gradient(weights: list[torch.Tensor]) -> torch.Tensor | None:
    """It stands for all of them, since they are zeroed together."""
    for weight in weights:
        if weight.is_leaf and weight.grad is not None:
            return weight.grad
    return None


def _mark_as_spent(gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        setattr(gradient, _SPENT_AT, _version(gradient))


def _writes_since_update(gradient: torch.Tensor | None) -> int | None:
    """None if no update has used it."""
    spent_at = getattr(gradient, _SPENT_AT, None)
    return None if spent_at is None else _version(gradient) - spent_at


def _count_of_updates(optimizer: Any) -> list[object]:
    """A value that changes with each update, if the optimizer counts them. Reading it waits for no device."""
    holders = [next(iter(getattr(optimizer, "state", {}).values()), None), *optimizer.param_groups[:1]]
    counts = [holder.get(name) for holder in holders if isinstance(holder, dict) for name in ("step", "k")]
    return [_version(count) if isinstance(count, torch.Tensor) else count for count in counts if count is not None]


def _version(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else private_torch.version_of(tensor)
