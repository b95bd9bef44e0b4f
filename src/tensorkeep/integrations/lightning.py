"""Lightning: a checkpoint plugin, a callback for exact resumes, and a way to load a module."""

import functools
import os
import sys
from pathlib import Path
from typing import Any, TypeVar, cast

import lightning.pytorch as pl
from lightning.pytorch.core.saving import _load_state
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy, Strategy
from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint

from tensorkeep.errors import CheckpointError, choices, warn
from tensorkeep.integrations.exact_resume import ExactResume
from tensorkeep.run.named_files import NamedFiles, load_or_fall_back
from tensorkeep.sources.checkpoint import Source, load
from tensorkeep.values.classes import Opaque
from tensorkeep.values.config import from_omegaconf

__all__ = ["ExactResume", "TensorkeepCheckpointIO", "load_from_checkpoint"]

Module = TypeVar("Module", bound=pl.LightningModule | pl.LightningDataModule)

_OMEGACONF = "omegaconf.Container"


class TensorkeepCheckpointIO(CheckpointIO):
    """Pass it in `Trainer(plugins=...)`. Each `.ckpt` is then a small file that points into a run beside it.

    The newest `keep_last` saves are kept even when Lightning has removed their files, to fall back on after damage.
    """

    def __init__(self, *, keep_last: int = 3) -> None:
        if keep_last < 1:
            raise ValueError(f"keep_last={keep_last!r} must be 1 or more.")
        self._keep_last = keep_last
        self._trainer: pl.Trainer | None = None
        """While it runs."""
        self._folders: dict[str, NamedFiles] = {}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("TensorkeepCheckpointIO takes no storage_options.")
        parts = {
            name: _marked(part) if name.endswith("hyper_parameters") else part for name, part in checkpoint.items()
        }
        # Lightning avoids names that exist. But `ckpt_path="last"` must never find one whose save was killed.
        is_last = os.path.basename(path).startswith("last")
        files = self._files(path)
        files.save(os.path.abspath(path), checkpoint.get("global_step", 0), parts, reserve_name=not is_last)
        if self._trainer is None:  # no teardown will follow, and the script's next line may copy the folder
            files.close()

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        self._files(path).wait()
        # Only training may fall back: a test would report another checkpoint's score.
        fitting = self._trainer is not None and self._trainer.state.fn == "fit"
        return _revived(load_or_fall_back(os.fspath(path), lambda parts: fitting and "optimizer_states" in parts))

    def remove_checkpoint(self, path: Any) -> None:
        self._files(path).remove(os.path.abspath(path))

    def teardown(self) -> None:
        trainer, self._trainer = self._trainer, None
        try:
            for files in self._folders.values():
                files.close()
        finally:
            if trainer and not trainer.interrupted:  # only rank 0 saves, and any rank's next line may load
                trainer.strategy.barrier()

    def __getstate__(self) -> dict[str, Any]:
        """For `ddp_spawn`."""
        return vars(self) | {"_folders": {}, "_trainer": None}

    def _files(self, path: Any) -> NamedFiles:
        if "://" in os.fspath(path):
            raise CheckpointError(
                "TensorkeepCheckpointIO needs a local folder. Copy its run to a store with `tensorkeep cp`."
            )
        # A metric such as `val/loss` in the file name makes a folder for each checkpoint, and they need one run.
        callbacks = self._trainer.checkpoint_callbacks if self._trainer else []
        homes = {os.path.abspath(home) for callback in callbacks if (home := getattr(callback, "dirpath", None))}
        parents = [str(parent) for parent in Path(os.path.abspath(path)).parents]
        folder = next((parent for parent in parents if parent in homes), parents[0])
        if folder not in self._folders:
            self._folders[folder] = NamedFiles(folder, self._keep_last)
        return self._folders[folder]


def load_from_checkpoint(
    cls: type[Module], source: Source, *, strict: bool | None = None, **hyperparameters: Any
) -> Module:
    """In place of `cls.load_from_checkpoint(path)`, which goes past every plugin. The module is on the CPU."""
    checkpoint = _pl_migrate_checkpoint(_revived(load(source)))
    stored = checkpoint.get("hyper_parameters") or {}
    if not isinstance(stored, dict):
        stored = {}
    if inert := [name for name, value in stored.items() if isinstance(value, Opaque) and name not in hyperparameters]:
        warn(f"The hyperparameters {choices(inert)} are stand-ins. Pass the real ones, or register their classes.")
    checkpoint["hyper_parameters"] = stored | hyperparameters
    module: Any = _load_state(cast(Any, cls), checkpoint, strict=strict, **hyperparameters)
    return module  # type: ignore[no-any-return]


def _marked(hyperparameters: Any) -> Any:
    """OmegaConf's containers are stored as plain ones, under a name that brings them back."""
    if not isinstance(hyperparameters, dict):
        return hyperparameters
    plain = {name: from_omegaconf(value) for name, value in hyperparameters.items()}
    return {
        name: value if value is hyperparameters[name] else Opaque(_OMEGACONF, {"value": value}, kind="custom")
        for name, value in plain.items()
    }


def _revived(checkpoint: dict[str, Any]) -> dict[str, Any]:
    omegaconf = sys.modules.get("omegaconf")  # Lightning has imported it, if it is installed
    for name in [name for name in checkpoint if name.endswith("hparams_type")]:
        if omegaconf and "omegaconf" in str(checkpoint.pop(name)):
            checkpoint[name] = omegaconf.OmegaConf.create
    for name, part in checkpoint.items():
        for key, value in part.items() if name.endswith("hyper_parameters") and isinstance(part, dict) else ():
            if isinstance(value, Opaque) and value.name == _OMEGACONF:
                part[key] = omegaconf.OmegaConf.create(value["value"]) if omegaconf else value["value"]
    for state in checkpoint.get("lr_schedulers", ()):  # a scheduler keeps its own functions
        for key in [key for key, value in state.items() if isinstance(value, Opaque)]:
            del state[key]
    return checkpoint


def _refusing_other_strategies(connect: Any) -> Any:
    """A plugin is never told its strategy, and the sharding ones would save past it without a word."""

    @functools.wraps(connect)
    def checked(strategy: Strategy, model: pl.LightningModule) -> None:
        if isinstance(plugin := strategy._checkpoint_io, TensorkeepCheckpointIO):
            if not isinstance(strategy, (SingleDeviceStrategy, DDPStrategy)) or isinstance(strategy, DeepSpeedStrategy):
                raise CheckpointError(
                    f"TensorkeepCheckpointIO does not support {type(strategy).__name__}, only one device and DDP."
                )
            plugin._trainer = model._trainer
        connect(strategy, model)

    return checked


Strategy.connect = _refusing_other_strategies(Strategy.connect)  # type: ignore[method-assign]
