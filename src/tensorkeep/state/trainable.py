"""`Trainable`: track a module without storing its frozen weights."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from tensorkeep.errors import StateWarning, bullet_lines, warn
from tensorkeep.state.deepspeed.internals import is_engine_class
from tensorkeep.state.overrides import all_named_parameters
from tensorkeep.state.wrappers import unwrapper
from tensorkeep.tensors import private_torch, shards
from tensorkeep.tensors.fingerprints import fingerprints, local_sum, plain_parts, quick_hash

_ROUND = 50
"""Within so many saves, every frozen weight is read once."""
_LEAST_BYTES = 16 << 20


class _Reading(NamedTuple):
    """What this rank's part of a frozen value was, when it was last read."""

    stamp: object
    quick: object
    sum: int


class Trainable:
    """Tracks a module's buffers and the parameters that train. Of the frozen ones it stores only fingerprints.

    The script must load the same frozen weights at each start, and a resume checks that it has.

        run.track(model=tensorkeep.Trainable(peft_model), optimizer=optimizer)
    """

    def __init__(self, module: torch.nn.Module) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"Trainable takes a module, not a {type(module).__name__}.")
        self.module = module
        self._stored: set[str] = set()
        """The names that are stored although they may be frozen now."""
        self._frozen_parameters: dict[str, torch.Tensor] = {}
        self._at_start: dict[str, str] = {}
        self._readings: dict[str, _Reading] = {}
        """In the order in which they are due to be read again."""

    def __repr__(self) -> str:
        return f"Trainable({type(self.module).__name__})"


def frozen_fingerprints(trainable: Trainable, state: Mapping[str, Any]) -> dict[str, str]:
    """For the values of a state dict, without wrappers in its keys, that need not be stored. Collective if sharded."""
    frozen = {name: state[name] for name in _frozen_names(trainable, state) if plain_parts(state[name])}
    now = present_fingerprints(trainable, frozen)
    changed = [name for name in frozen if trainable._at_start[name] != now[name]]
    if changed:
        trainable._stored.update(changed)
        warn(
            StateWarning(
                "These frozen weights are no longer those that the script began with, so they are stored from now on:"
                f"{bullet_lines(changed, 6)}"
            )
        )
    return {name: fingerprint for name, fingerprint in now.items() if name not in trainable._stored}


def present_fingerprints(trainable: Trainable, values: Mapping[str, Any]) -> dict[str, str]:
    """Reads those that show signs of a change, and a share of the others. The first result for a name is its start."""
    readings, due = trainable._readings, _due(trainable, values)
    by_stamp: dict[object, _Reading] = {}  # Tied weights are read once.
    for name, value in values.items():
        stamp, last = _stamp(value), readings.get(name)
        if last and last.stamp == stamp and name not in due:
            continue
        if stamp not in by_stamp:
            quick = quick_hash(value)
            is_unchanged = last is not None and quick is not None and last.quick == quick and last.stamp == stamp
            by_stamp[stamp] = _Reading(stamp, quick, last.sum if last and is_unchanged else local_sum(value))
        readings.pop(name, None)
        readings[name] = by_stamp[stamp]
    now = fingerprints(values, {name: readings[name].sum for name in values})
    trainable._at_start = now | trainable._at_start
    return now


def keep_storing(trainable: Trainable, names: Collection[str]) -> None:
    """What a resume loads is not what the script began with."""
    trainable._stored.update(names)


def notice_thawed(trainable: Trainable) -> None:
    """Call this at each step, since a parameter may train for a while and be frozen again between two saves."""
    trainable._stored.update(
        name for name, parameter in trainable._frozen_parameters.items() if parameter.requires_grad
    )


def _frozen_names(trainable: Trainable, keys: Collection[str]) -> list[str]:
    """The frozen parameters, and what a quantized layer stores beside them."""
    network: Any = trainable.module
    if is_engine_class(type(network)):
        network = network.module
    unwrap = unwrapper(network)
    parameters = {unwrap(key): parameter for key, parameter in all_named_parameters(network)}
    buffers = {unwrap(key) for key, _ in network.named_buffers(remove_duplicate=False)}
    trainable._stored.update(name for name, parameter in parameters.items() if parameter.requires_grad)
    trainable._frozen_parameters = {name: value for name, value in parameters.items() if name not in trainable._stored}

    def is_frozen(name: str) -> bool:
        if name in parameters:
            return True
        layer = name.rpartition(".")[0]
        if name in buffers:  # GPTQ and AWQ keep a layer's weights in buffers.
            return f"{layer}.qweight" in buffers
        weights = name.partition(".weight.")[0] + ".weight", f"{layer}.weight"
        return not name.endswith("_extra_state") and any(weight in trainable._frozen_parameters for weight in weights)

    return [name for name in keys if name not in trainable._stored and is_frozen(name)]


def _due(trainable: Trainable, values: Mapping[str, Any]) -> set[str]:
    sizes = {name: sum(_local(part).nbytes for part in plain_parts(value)) for name, value in values.items()}
    budget, due = max(_LEAST_BYTES, sum(sizes.values()) / _ROUND), set()
    for name in trainable._readings:
        if name in sizes and budget > 0:
            due.add(name)
            budget -= sizes[name]
    return due


def _stamp(value: Any) -> object:
    """It changes with most changes of the value, but not with those through `.data`."""
    stamps: list[object] = [tuple(value.shape), getattr(value, "start", None)]
    for part in plain_parts(value):
        local = _local(part)
        counted = (part, local) if shards.is_dtensor(part) else (local,)  # Each of these has a counter of its own.
        stamps += [local.data_ptr(), local.shape, local.stride(), local.dtype, *map(private_torch.version_of, counted)]
    return tuple(stamps)


def _local(part: Any) -> torch.Tensor:
    local: torch.Tensor = shards.local_data(part) if shards.is_sharded(part) else part
    return local
