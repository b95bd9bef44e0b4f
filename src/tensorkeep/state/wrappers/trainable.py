"""`Trainable`: track a module without storing its frozen weights."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from tensorkeep.errors import StateWarning, warn
from tensorkeep.messages import bullet_lines
from tensorkeep.state.kinds.kind import libraries
from tensorkeep.state.names import all_named_parameters, unwrapper
from tensorkeep.tensors import private_torch, shards
from tensorkeep.tensors.fingerprints import fingerprints, local_sum, plain_parts, quick_hash, samples

_SAVES_PER_ROTATION = 50
"""Within this many saves, every frozen weight is read once."""
_MIN_BYTES_PER_SAVE = 16 << 20
_in_full = ContextVar("in_full", default=False)


class Trainable:
    """Tracks a module's buffers and the parameters that train. Of the frozen ones it stores only fingerprints.

    The script must load the same frozen weights at each start, and a resume checks that it has. A frozen weight that
    the training changes, as merging an adapter does, is stored from then on.

    Args:
        module: A module, or a DeepSpeed engine. It stays available as `.module`.

    Example:
        run.track(model=tensorkeep.Trainable(peft_model), optimizer=optimizer)
    """

    def __init__(self, module: torch.nn.Module) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"Trainable takes a module, not a {type(module).__name__}.")
        self.module = module
        self._stored: set[str] = set()
        """The names that are stored although they may be frozen now."""
        self._frozen_parameters: dict[str, torch.Tensor] = {}
        self._fingerprints = _FingerprintCache()

    def __repr__(self) -> str:
        return f"Trainable({type(self.module).__name__})"


@contextlib.contextmanager
def checking_frozen_weights(*, in_full: bool) -> Iterator[None]:
    """With `in_full`, each `Trainable` that is captured in this block reads all its frozen weights."""
    token = _in_full.set(in_full)
    try:
        yield
    finally:
        _in_full.reset(token)


def frozen_fingerprints(trainable: Trainable, state: Mapping[str, Any]) -> dict[str, str]:
    """The fingerprints of those values in a state dict that need not be stored.

    The keys must be free of wrappers. If the values are sharded, all ranks must call this.
    """
    frozen = {name: state[name] for name in _frozen_names(trainable, state) if plain_parts(state[name])}
    now = trainable._fingerprints.refresh(frozen, in_full=_in_full.get())
    changed = [name for name in frozen if trainable._fingerprints.at_start[name] != now[name]]
    if changed:
        trainable._stored.update(changed)
        warn(
            StateWarning(
                "These frozen weights are no longer those that the script began with, so they are stored from now on:"
                f"{bullet_lines(changed, 6)}"
            )
        )
    return {name: fingerprint for name, fingerprint in now.items() if name not in trainable._stored}


def current_fingerprints(values: Mapping[str, Any], trainable: Trainable | None) -> dict[str, str]:
    """The fingerprint of each value. A `Trainable` remembers them, so that its next save need not read them again."""
    cache = trainable._fingerprints if trainable else _FingerprintCache()
    return cache.refresh(values, in_full=True)


def keep_storing(trainable: Trainable, names: Collection[str]) -> None:
    """Store these weights from now on, even if frozen. Once a resume has loaded one, no fresh start has its value."""
    trainable._stored.update(names)


def notice_thawed(trainable: Trainable) -> None:
    """Call this at each step, since a parameter may train for a while and be frozen again between two saves."""
    trainable._stored.update(
        name for name, parameter in trainable._frozen_parameters.items() if parameter.requires_grad
    )


def _frozen_names(trainable: Trainable, keys: Collection[str]) -> list[str]:
    """The frozen parameters, and what a quantized layer stores beside them."""
    network = trainable.module
    for library in libraries():
        network = library.network_in(network)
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
        if name.endswith("_extra_state"):
            return False
        # Quantization state lies below its weight, as `fc.weight.absmax` does, or beside it, as `fc.SCB` does.
        weight_above = name.partition(".weight.")[0] + ".weight"
        weight_beside = f"{layer}.weight"
        return weight_above in trainable._frozen_parameters or weight_beside in trainable._frozen_parameters

    return [name for name in keys if name not in trainable._stored and is_frozen(name)]


class _Reading(NamedTuple):
    """What this rank's part of a frozen value was, when it was last read."""

    stamp: object
    quick_hash: object
    """Cheaper than the sum, and enough to show that the value is unchanged. None if the value has no such hash."""
    sum: int
    """This rank's contribution to the fingerprint."""


class _FingerprintCache:
    """Keeps fingerprints up to date, without reading all of the weights at every save."""

    def __init__(self) -> None:
        self.at_start: dict[str, str] = {}
        """The first fingerprint that was taken under each name."""
        self._readings: dict[str, _Reading] = {}
        """By name, with the one that was read longest ago first."""

    def refresh(self, values: Mapping[str, Any], *, in_full: bool) -> dict[str, str]:
        """Return each value's fingerprint. If the values are sharded, all ranks must call this.

        Without `in_full`, it reads those that are new or show signs of a change, and a few others in rotation.
        """
        due, sampled = set(values) if in_full else self._due_in_rotation(values), samples(values)
        by_stamp: dict[object, _Reading] = {}  # Tied weights have equal stamps, and are read once.
        for name, value in values.items():
            stamp = _stamp(value), sampled[name]  # The samples show a write through `.data` to much of a weight.
            last = self._readings.get(name)
            if last and last.stamp == stamp and name not in due:
                continue
            if stamp not in by_stamp:
                by_stamp[stamp] = _read(value, stamp, last)
            self._readings.pop(name, None)  # This moves it to the end of the rotation.
            self._readings[name] = by_stamp[stamp]
        now = fingerprints(values, {name: self._readings[name].sum for name in values})
        self.at_start = now | self.at_start
        return now

    def _due_in_rotation(self, values: Mapping[str, Any]) -> set[str]:
        sizes = {
            name: sum(shards.held_here(part).nbytes for part in plain_parts(value)) for name, value in values.items()
        }
        budget = max(_MIN_BYTES_PER_SAVE, sum(sizes.values()) / _SAVES_PER_ROTATION)
        due = set()
        for name in self._readings:
            if name in sizes and budget > 0:
                due.add(name)
                budget -= sizes[name]
        return due


def _read(value: Any, stamp: object, last: _Reading | None) -> _Reading:
    quick = quick_hash(value)
    if last is not None and quick is not None and last.quick_hash == quick and last.stamp == stamp:
        return last
    return _Reading(stamp, quick, local_sum(value))


def _stamp(value: Any) -> object:
    """The value's addresses, shapes and version counters. They show most changes, but not those through `.data`."""
    stamps: list[object] = [tuple(value.shape), getattr(value, "start", None)]
    for part in plain_parts(value):
        local = shards.held_here(part)
        stamps += [local.data_ptr(), local.shape, local.stride(), local.dtype, private_torch.version_of(local)]
        if shards.is_dtensor(part):  # It has a counter of its own, beside that of its local tensor.
            stamps.append(private_torch.version_of(part))
    return tuple(stamps)
