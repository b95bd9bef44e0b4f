"""The Lightning callback that adds the random state and the data's position to its checkpoints."""

import copy
from typing import Any

import lightning.pytorch as pl
import torch

from tensorkeep import ResumableLoader
from tensorkeep.errors import CheckpointError, StateWarning, warn
from tensorkeep.run.exactness import RandomState, restore_summation_order, summation_order


class ExactResume(pl.Callback):
    """With a `ResumableLoader` for the training data, makes a resume bit-identical, also in the middle of an epoch.

    Each batch begins with the random state that the one before ended with, so it does not matter whether Lightning
    repeats a validation after the resume.
    """

    def __init__(self) -> None:
        self._random: RandomState | None = None
        self._positions: list[dict[str, Any]] = []
        """The loaders' states when the last batch ended, since an exception may cause a save during the next."""
        self._saved: list[dict[str, Any]] = []

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        saved, self._saved = self._saved, []
        loaders = _loaders(trainer)
        own = saved[trainer.global_rank] if len(saved) == trainer.world_size else None
        if own and own["loaders"]:
            self._random, self._positions = RandomState.from_tensors(own["random"]), own["loaders"]
            restore_summation_order(trainer.strategy.model or pl_module, own["buckets"])
            for loader, state in zip(loaders, self._positions, strict=True):
                if state["epoch"] == trainer.current_epoch or not vars(trainer)["reload_dataloaders_every_n_epochs"]:
                    loader.load_state_dict(copy.deepcopy(state))
        elif saved and not own:
            warn(StateWarning("The number of processes has changed, so the resume is not bit-identical."))
        elif not trainer.global_step:  # A search for the learning rate, or another fit, may have used the loaders.
            self._random, self._positions = None, []
            for loader in loaders:
                loader.set_epoch(trainer.current_epoch + 1)
        self.on_train_epoch_start(trainer, pl_module)

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        loaders = _loaders(trainer)
        for loader, before in zip(loaders, self._positions, strict=False):
            state = loader.state_dict()
            # A loader that Lightning has just made anew drew its seed at a moment that a resume does not repeat.
            if state["seed"] != before["seed"]:
                loader.load_state_dict(state | {"seed": before["seed"]})
        for loader in loaders:  # Lightning counts batches, and never exhausts a loader.
            loader.set_epoch(trainer.current_epoch)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        if self._random:
            self._random.restore()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self._random = RandomState.now()
        self._positions = [copy.deepcopy(loader.state_dict()) for loader in _loaders(trainer)]

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        own = {
            "random": self._random.to_tensors() if self._random else None,
            "loaders": self._positions,
            "buckets": summation_order(trainer.strategy.model or pl_module),
        }
        checkpoint["exact_resume"] = [own] * trainer.world_size
        if trainer.world_size > 1 and torch.distributed.is_initialized():
            torch.distributed.all_gather_object(checkpoint["exact_resume"], own)

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._saved = checkpoint.get("exact_resume", [])


def _loaders(trainer: pl.Trainer) -> list[ResumableLoader]:
    combined = trainer.fit_loop._combined_loader
    loaders: list[Any] = combined.flattened if combined is not None else []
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
