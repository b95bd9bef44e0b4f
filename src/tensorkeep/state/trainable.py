"""`Trainable`: track a module without storing its frozen weights."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from tensorkeep.errors import StateWarning, warn
from tensorkeep.messages import bullet_lines
from tensorkeep.state.deepspeed.internals import is_engine_class
from tensorkeep.state.fingerprint_cache import FingerprintCache
from tensorkeep.state.overrides import all_named_parameters
from tensorkeep.state.wrappers import unwrapper
from tensorkeep.tensors.fingerprints import plain_parts


class Trainable:
    """Tracks a module's buffers and the parameters that train. Of the frozen ones it stores only fingerprints.

    The script must load the same frozen weights at each start, and a resume checks that it has. If the training
    changes frozen weights through `.data`, as merging an adapter does, track the module itself instead.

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
        self._fingerprints = FingerprintCache()

    def __repr__(self) -> str:
        return f"Trainable({type(self.module).__name__})"


def frozen_fingerprints(trainable: Trainable, state: Mapping[str, Any]) -> dict[str, str]:
    """The fingerprints of those values in a state dict that need not be stored.

    The keys must be free of wrappers. If the values are sharded, all ranks must call this.
    """
    frozen = {name: state[name] for name in _frozen_names(trainable, state) if plain_parts(state[name])}
    now = trainable._fingerprints.refresh(frozen)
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
    cache = trainable._fingerprints if trainable else FingerprintCache()
    return cache.refresh(values)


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
        if name.endswith("_extra_state"):
            return False
        # Quantization state lies below its weight, as `fc.weight.absmax` does, or beside it, as `fc.SCB` does.
        weight_above = name.partition(".weight.")[0] + ".weight"
        weight_beside = f"{layer}.weight"
        return weight_above in trainable._frozen_parameters or weight_beside in trainable._frozen_parameters

    return [name for name in keys if name not in trainable._stored and is_frozen(name)]
