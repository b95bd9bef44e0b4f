"""The state that a trainer and its callbacks hold, beside the model, the optimizer and the `TrainerState`.

A drop-in cannot ask what is state. So it takes what is declared, what `private.py` knows, and the tensors and networks
that the training has changed. The numbers of an object go with those, and never alone: they may as well be a timer, or
say that a connection is open.
"""

import contextlib
import numbers
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import transformers
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput

from tensorkeep import Checkpoint
from tensorkeep.errors import MismatchError, StateWarning, UnsupportedValueError, warn
from tensorkeep.integrations.kit import (
    HeldPart,
    Team,
    agree,
    mark_of,
    obstacles_to_storing,
    replaced,
    storable,
)
from tensorkeep.integrations.transformers import private
from tensorkeep.messages import bullet_lines

_TRAINER, _LOOP, _ITSELF = "trainer", "training loop", "state_dict()"
_MAX_DEPTH = 4
_Weights = torch.Tensor | torch.nn.Module
_Key = tuple[str, str]
"""A holder, and the name of its attribute."""


class HeldState:
    """For one training."""

    def __init__(self, trainer: Any, team: Team) -> None:
        self._trainer, self._team = trainer, team
        self._at_start: dict[_Key, object] | None = None
        """The marks of all that might be state, once the training has begun."""
        self._stored: set[_Key] = set()
        """What has changed. It is stored from then on, since no fresh start has its value."""
        self._derived: set[_Key] = set()
        """The weights that `on_train_begin` has made. A resume would make them from the trained model."""
        self._summed_from = 0
        """The step after which the Trainer's total of losses begins."""
        self._reported: set[str] = set()

    def restoring(self, source: Checkpoint | None) -> contextlib.AbstractContextManager[None]:
        """Surrounds the training. It restores after `on_train_begin`, in which callbacks make or reset their state."""

        def begin(on_train_begin: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            before = set(self._candidates())
            control = on_train_begin(*arguments, **options)
            found = self._candidates()
            self._at_start = {key: _marks(value) for key, value in found.items()}
            self._derived = {key for key in found.keys() - before if not isinstance(found[key], numbers.Real)}
            self._resume(source)
            return control

        return replaced(self._trainer.callback_handler, "on_train_begin", begin)

    def for_save(self) -> dict[str, dict[str, Any]]:
        """Collective."""
        trainer = self._trainer
        if self._at_start is None or trainer.args.save_only_model:
            return {}
        found = self._candidates()
        unstored = {key: value for key, value in found.items() if key not in self._stored}
        changed = [key for key, value in unstored.items() if _marks(value) != self._at_start.get(key)]
        self._stored |= agree(
            self._team, set(changed), lambda ranks: set().union(*ranks)
        )  # A rank's own shard may be as it was.
        stateful = {key[0] for key in self._stored if key in found and not isinstance(found[key], numbers.Real)}
        held: dict[str, dict[str, Any]] = defaultdict(dict)
        held[_LOOP] = private.loop_state(trainer) | {"summed from": self._summed_from}
        for (holder, name), value in found.items():
            if holder in stateful and ((holder, name) in self._stored or (holder, name) in self._derived):
                held[holder][name] = value
        return {holder: self._resumable(holder, values) for holder, values in held.items()}

    def finalize(self, finalize_training: Callable[[], Any]) -> Any:
        """The Trainer would divide the total of all jobs' losses by the steps of this one."""

        def log(own_log: Callable[..., None], logs: dict[str, float], *arguments: Any, **options: Any) -> None:
            steps = self._trainer.state.global_step - self._summed_from
            if "train_loss" in logs and steps:
                logs["train_loss"] = private.total_loss(self._trainer) / steps
            own_log(logs, *arguments, **options)

        with replaced(self._trainer, "log", log):
            output = finalize_training()
        return TrainOutput(output.global_step, output.metrics.get("train_loss", output.training_loss), output.metrics)

    def _resume(self, source: Checkpoint | None) -> None:
        trainer = self._trainer
        self._summed_from = trainer.state.global_step
        if trainer.state.global_step:
            _restore_exported(trainer)
        if source is None:
            return
        part = HeldPart(source, self._team)
        loop = {name: part.restored(_LOOP, name) for name in part.names(_LOOP)}
        self._summed_from = loop.pop("summed from", self._summed_from)
        private.restore_loop_state(trainer, loop)
        for holder, live in _holders(trainer).items():
            for name in part.names(holder):
                self._restore(part, holder, name, live)

    def _restore(self, part: HeldPart, holder: str, name: str, live: Any) -> None:
        self._stored.add((holder, name))
        try:
            if name == _ITSELF:
                part.restored(holder, name, live)
            else:
                vars(live)[name] = part.restored(holder, name, vars(live).get(name))
        except MismatchError as error:  # The script has changed it, which the stock Trainer would not mind.
            warn(StateWarning(f"The training goes on without the saved {holder}.{name}. {error}"))

    def _candidates(self) -> dict[_Key, Any]:
        """The numbers, the objects with a state dict, and the weights outside the model."""
        trainer = self._trainer
        seen = _saved_anyway(trainer)
        found: dict[_Key, Any] = {}
        for holder, live in _holders(trainer).items():
            if holder != _TRAINER and _has_state_dict(live):
                found[holder, _ITSELF] = live
                continue
            attributes = private.attributes_of_subclass(live) if holder == _TRAINER else vars(live)
            for name, value in attributes.items():
                own = {key for weights in _weights_in(value) for key in _identities(weights)}
                if _has_state_dict(value):
                    own.add(id(value))
                if isinstance(value, numbers.Real) or (own and seen.isdisjoint(own)):
                    found[holder, name] = value
                    seen |= own
        return found

    def _resumable(self, holder: str, values: dict[str, Any]) -> dict[str, Any]:
        """Leaves out, with a warning, what would make the save or its resume fail."""
        assert self._at_start is not None
        kept, lines = {}, []
        for name, value in values.items():
            if (holder, name) not in self._at_start and _is_filled_in_place(value):
                lines.append(f"{holder}.{name} is made during the training. Make it in on_train_begin, or earlier.")
            elif obstacles := obstacles_to_storing(stored := storable(value)):
                lines.append(f"{holder}.{name}: {obstacles[0]}")
            else:
                kept[name] = stored
        lines = [line for line in lines if line not in self._reported]
        self._reported.update(lines)
        if lines:
            warn(StateWarning(f"These are not saved, so a resume is not bit-identical:{bullet_lines(lines)}"))
        return kept


def _holders(trainer: Any) -> dict[str, Any]:
    """The trainer, and its callbacks by their classes. Those of Transformers hold no state that they do not export."""
    holders, counts = {_TRAINER: trainer}, Counter[str]()
    for callback in trainer.callback_handler.callbacks:
        cls = type(callback)
        if not cls.__module__.startswith(f"{transformers.__name__}."):
            counts[cls.__name__] += 1
            holders[f"{cls.__name__} {counts[cls.__name__]}"] = callback
    return holders


def _restore_exported(trainer: Any) -> None:
    """Give callbacks their `attributes`, such as the patience that is used up. Their `args` stay the script's."""
    for name, saved in trainer.state.stateful_callbacks.items():
        callbacks = [callback for callback in trainer.callback_handler.callbacks if type(callback).__name__ == name]
        states = saved if isinstance(saved, list) else [saved]  # For several of one class, each save adds to the list.
        for callback, state in zip(callbacks, states[-len(callbacks) :], strict=False):
            if isinstance(callback, ExportableState):
                for attribute, value in state.get("attributes", {}).items():
                    setattr(callback, attribute, value)


def _saved_anyway(trainer: Any) -> set[object]:
    optimizer, scheduler = trainer.optimizer, trainer.lr_scheduler
    parts = [optimizer, getattr(optimizer, "optimizer", None), scheduler, getattr(scheduler, "scheduler", None)]
    trained = [weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"]]
    weights = {key for held in [trainer.model, *trained] for key in _identities(held)}
    return weights | set(map(id, [*parts, trainer.accelerator.scaler]))


def _identities(weights: _Weights) -> Iterator[object]:
    """What is the same for two names of one tensor, and for its views."""
    for tensor in [weights] if isinstance(weights, torch.Tensor) else [*weights.parameters(), *weights.buffers()]:
        yield id(tensor)
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if is_plain and tensor.numel() and not tensor.is_meta:
            yield tensor.device, tensor.untyped_storage().data_ptr()


def _weights_in(value: Any, depth: int = _MAX_DEPTH) -> Iterator[_Weights]:
    if isinstance(value, _Weights):
        yield value
    elif depth and isinstance(value, (dict, list, tuple, deque)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _weights_in(item, depth - 1)


def _has_state_dict(value: Any) -> bool:
    """Networks are looked at as weights, and the Trainer puts loaders and samplers back by itself."""
    if isinstance(value, (torch.nn.Module, Iterable)):
        return False
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _is_filled_in_place(value: Any) -> bool:
    """A restore can make plain tensors, but neither objects, networks nor shards."""
    is_plain = (isinstance(item, torch.Tensor) and not hasattr(item, "device_mesh") for item in _weights_in(value))
    return _has_state_dict(value) or not all(is_plain)


def _marks(value: Any) -> object:
    """Equal for as long as the value is unchanged. An object with a state dict always counts as changed."""
    if isinstance(value, numbers.Real):
        return repr(value)
    if _has_state_dict(value):
        return object()
    try:
        return [mark_of(weights) for weights in _weights_in(value)]
    except UnsupportedValueError:  # Such as a teacher that DeepSpeed keeps on NVMe.
        return []
