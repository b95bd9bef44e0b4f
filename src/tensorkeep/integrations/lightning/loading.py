"""Turn Lightning's checkpoint dict into one that can be stored and back, and make a module from it."""

import os
import sys
from typing import Any, TypeVar, cast

from tensorkeep import Checkpoint, Opaque, load
from tensorkeep.errors import StateWarning, warn
from tensorkeep.integrations.lightning.packages import find_all, package_of
from tensorkeep.messages import choices

Module = TypeVar("Module")

_OMEGACONF = "omegaconf.Container"


def load_from_checkpoint(
    cls: type[Module],
    source: str | os.PathLike[str] | Checkpoint,
    *,
    strict: bool | None = None,
    **hyperparameters: Any,
) -> Module:
    """Make a `LightningModule` from a checkpoint, on the CPU.

    Use it in place of `cls.load_from_checkpoint(path)`, which bypasses plugins and so cannot read our `.ckpt` files.

    Args:
        cls: The class of the module.
        source: A `.ckpt` file, a `Checkpoint`, or a name such as "runs/vit@best".
        strict: Whether the checkpoint's keys must match the module's. None leaves it to the module's `strict_loading`.
        **hyperparameters: Arguments of `cls` that override the stored ones.

    Example:
        module = load_from_checkpoint(Classifier, "runs/vit/last.ckpt", learning_rate=1e-4)
    """
    (migrate,) = find_all("utilities.migration.utils._pl_migrate_checkpoint", [package_of(cls)])
    (make_module,) = find_all("core.saving._load_state", [package_of(cls)])
    checkpoint = migrate(from_stored(load(source)))
    stored = checkpoint.get("hyper_parameters")
    if not isinstance(stored, dict):
        stored = {}
    stand_ins = [name for name, value in stored.items() if isinstance(value, Opaque) and name not in hyperparameters]
    if stand_ins:
        advice = "Pass the real ones, or register their classes."
        warn(StateWarning(f"The hyperparameters {choices(stand_ins)} are stand-ins. {advice}"))
    checkpoint["hyper_parameters"] = stored | hyperparameters
    return cast(Module, make_module(cls, checkpoint, strict=strict, **hyperparameters))


def to_stored(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """OmegaConf's containers are stored as plain ones, so they are given a name that brings them back."""
    omegaconf = sys.modules.get("omegaconf")  # Lightning has imported it, if it is installed.
    if omegaconf is None:
        return checkpoint
    parts = dict(checkpoint)
    for name, hyperparameters in _hyperparameter_parts(checkpoint).items():
        parts[name] = dict(hyperparameters)
        for key, value in hyperparameters.items():
            if omegaconf.OmegaConf.is_config(value):
                parts[name][key] = Opaque(_OMEGACONF, {"value": value}, kind="custom")
    return parts


def from_stored(checkpoint: dict[str, Any]) -> dict[str, Any]:
    omegaconf = sys.modules.get("omegaconf")
    for name in list(checkpoint):
        if omegaconf and name.endswith("hparams_type"):
            stored_type = checkpoint.pop(name)
            if "omegaconf" in str(stored_type):
                checkpoint[name] = omegaconf.OmegaConf.create
    for hyperparameters in _hyperparameter_parts(checkpoint).values():
        for key, value in hyperparameters.items():
            if isinstance(value, Opaque) and value.name == _OMEGACONF:
                hyperparameters[key] = omegaconf.OmegaConf.create(value["value"]) if omegaconf else value["value"]
    for state in checkpoint.get("lr_schedulers", ()):
        for key, value in list(state.items()):
            if isinstance(value, Opaque):  # A scheduler keeps its own functions.
                del state[key]
    return checkpoint


def _hyperparameter_parts(checkpoint: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Those of the module and of the data module."""
    return {
        name: part for name, part in checkpoint.items() if name.endswith("hyper_parameters") and isinstance(part, dict)
    }
