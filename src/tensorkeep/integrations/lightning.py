"""Lightning: a checkpoint plugin, a callback for exact resumes, and a way to load a module."""

import functools
import os
import sys
from typing import Any, TypeVar, cast

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.core.saving import _load_state
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint
from torch.utils._pytree import tree_map_only

from tensorkeep.errors import CheckpointError, choices, warn
from tensorkeep.run.named_files import NamedFiles, load_or_fall_back
from tensorkeep.sources.checkpoint import Source, load
from tensorkeep.state import generators
from tensorkeep.state.buckets import bucket_orders, replay_bucket_orders
from tensorkeep.state.loader.resumable import ResumableLoader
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
        self._fitting = False
        """Only training may fall back: a test would report another checkpoint's score."""
        self._folders: dict[str, NamedFiles] = {}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("TensorkeepCheckpointIO takes no storage_options.")
        parts = {
            name: _marked(part) if name.endswith("hyper_parameters") else part for name, part in checkpoint.items()
        }
        # Lightning avoids names that exist. But `ckpt_path="last"` must never find one whose save was killed.
        is_last = os.path.basename(path).startswith("last")
        self._files(path).save(os.path.abspath(path), checkpoint.get("global_step", 0), parts, reserve_name=not is_last)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        self._files(path).wait()
        return _revived(load_or_fall_back(os.fspath(path), lambda parts: self._fitting and "optimizer_states" in parts))

    def remove_checkpoint(self, path: Any) -> None:
        self._files(path).remove(os.path.abspath(path))

    def teardown(self) -> None:
        for files in self._folders.values():
            files.close()

    def __getstate__(self) -> dict[str, Any]:
        """For `ddp_spawn`."""
        return vars(self) | {"_folders": {}}

    def _files(self, path: Any) -> NamedFiles:
        if "://" in os.fspath(path):
            raise CheckpointError(
                "TensorkeepCheckpointIO needs a local folder. Copy its run to a store with `tensorkeep cp`."
            )
        folder = os.path.dirname(os.path.abspath(path))
        if folder not in self._folders:
            self._folders[folder] = NamedFiles(folder, self._keep_last)
        return self._folders[folder]


class ExactResume(pl.Callback):
    """With a `ResumableLoader` for the training data, makes a resume bit-identical, also in the middle of an epoch.

    Each batch begins with the random state that the one before ended with, so it does not matter whether Lightning
    repeats a validation after the resume.
    """

    def __init__(self) -> None:
        self._random: dict[str, Any] | None = None
        self._saved: list[dict[str, Any]] = []

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        loaders, saved, self._saved = _loaders(trainer), self._saved, []
        if len(saved) == trainer.world_size:
            own = saved[trainer.global_rank]
            self._random = own["random"]
            for name in ("python", "numpy") if own["random"] else ():
                own["random"][name] = tree_map_only(torch.Tensor, torch.Tensor.numpy, own["random"][name])
            replay_bucket_orders(trainer.strategy.model or pl_module, own["buckets"] or {})
            for loader, state in zip(loaders, own["loaders"], strict=True):
                loader.load_state_dict(state)
        elif saved:
            warn("The number of processes has changed, so the resume is not bit-identical.")
        self.on_train_epoch_start(trainer, pl_module)

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for loader in _loaders(trainer):  # Lightning counts batches, and never exhausts a loader
            loader.set_epoch(trainer.current_epoch)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        if self._random:
            generators.set_global_state(self._random)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._random = generators.global_state()

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        states = [loader.state_dict() for loader in _loaders(trainer)]
        # As tensors, so that an exported file loads with `weights_only`.
        own = {
            "random": tree_map_only(np.ndarray, lambda words: torch.tensor(words.astype(np.int64)), self._random),
            "loaders": states,
            "buckets": bucket_orders(trainer.strategy.model or pl_module),
        }
        checkpoint["exact_resume"] = [own] * trainer.world_size
        if trainer.world_size > 1 and torch.distributed.is_initialized():
            torch.distributed.all_gather_object(checkpoint["exact_resume"], own)

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._saved = checkpoint.get("exact_resume", [])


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


def _loaders(trainer: pl.Trainer) -> list[ResumableLoader]:
    combined = trainer.fit_loop._combined_loader
    loaders: list[Any] = combined.flattened if combined else []
    for loader in loaders:
        if not isinstance(loader, ResumableLoader):
            raise CheckpointError("ExactResume needs each training DataLoader wrapped in tensorkeep.ResumableLoader.")
        if not hasattr(loader.dataset, "__len__"):
            raise CheckpointError(
                "Lightning reads ahead in data without a length, so ExactResume needs a __len__ on it."
            )
        if (
            trainer.world_size > 1
            and isinstance(loader.sampler, (torch.utils.data.RandomSampler, torch.utils.data.SequentialSampler))
            and type(loader.batch_sampler) is torch.utils.data.BatchSampler
        ):
            raise CheckpointError("Lightning adds no DistributedSampler to a ResumableLoader. Give its DataLoader one.")
    return loaders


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
        supported = isinstance(strategy, (SingleDeviceStrategy, DDPStrategy)) and "DeepSpeed" not in str(
            type(strategy).__mro__
        )
        if isinstance(strategy._checkpoint_io, TensorkeepCheckpointIO) and not supported:
            raise CheckpointError(
                f"TensorkeepCheckpointIO does not support {type(strategy).__name__}, only one device and DDP."
            )
        if isinstance(strategy._checkpoint_io, TensorkeepCheckpointIO):
            strategy._checkpoint_io._fitting = model._trainer is not None and model._trainer.state.fn == "fit"
        connect(strategy, model)

    return checked


Strategy.connect = _refusing_other_strategies(Strategy.connect)  # type: ignore[method-assign]
