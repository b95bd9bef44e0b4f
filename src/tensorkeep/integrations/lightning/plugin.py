"""The plugin through which Lightning saves, loads and removes its checkpoint files."""

import functools
import os
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy, Strategy

from tensorkeep import load
from tensorkeep.errors import CheckpointError
from tensorkeep.integrations.lightning.files import CheckpointFiles, load_or_fall_back
from tensorkeep.integrations.lightning.loading import from_stored, to_stored
from tensorkeep.run.options import Options


class TensorkeepCheckpointIO(CheckpointIO):
    """Pass it in `Trainer(plugins=...)`. Each `.ckpt` is then a small file that points into a run beside it.

    The newest `keep_last` saves are kept even when Lightning has removed their files, to fall back on after damage.
    """

    def __init__(self, *, keep_last: int = 3) -> None:
        if keep_last < 1:
            raise ValueError(f"keep_last={keep_last!r} must be 1 or more.")
        self._options = Options.checked(keep_last=keep_last, group=False)  # Only rank 0 calls a plugin to save.
        self._trainer: pl.Trainer | None = None
        """The trainer, while it runs."""
        self._folders: dict[str, CheckpointFiles] = {}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("TensorkeepCheckpointIO takes no storage_options.")
        # Lightning avoids names that exist. But `ckpt_path="last"` must never find one whose save was killed.
        is_last = os.path.basename(path).startswith("last")
        files = self._files(path)
        files.save(
            os.path.abspath(path), checkpoint.get("global_step", 0), to_stored(checkpoint), reserve_name=not is_last
        )
        if self._trainer is None:  # No teardown will follow, and the script's next line may copy the folder.
            files.close()

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        self._files(path).wait()
        # Only training may fall back, since a test would report another checkpoint's score.
        if self._trainer is not None and self._trainer.state.fn == "fit":
            return from_stored(load_or_fall_back(os.fspath(path), self._options))
        return from_stored(load(path))

    def remove_checkpoint(self, path: Any) -> None:
        self._files(path).remove(os.path.abspath(path))

    def teardown(self) -> None:
        trainer, self._trainer = self._trainer, None
        try:
            for files in self._folders.values():
                files.close()
        finally:
            if trainer and not trainer.interrupted:  # Only rank 0 saves, and any rank's next line may load.
                trainer.strategy.barrier()

    def __getstate__(self) -> dict[str, Any]:
        """For `ddp_spawn`."""
        return vars(self) | {"_folders": {}, "_trainer": None}

    def _files(self, path: Any) -> CheckpointFiles:
        if "://" in os.fspath(path):
            raise CheckpointError(
                "TensorkeepCheckpointIO needs a local folder. Copy its run to a store with `tensorkeep cp`."
            )
        # A metric such as `val/loss` in the file name makes a folder for each checkpoint, and they need one run.
        callbacks: list[Any] = self._trainer.checkpoint_callbacks if self._trainer else []
        homes = {os.path.abspath(callback.dirpath) for callback in callbacks if getattr(callback, "dirpath", None)}
        parents = [str(parent) for parent in Path(os.path.abspath(path)).parents]
        folder = next((parent for parent in parents if parent in homes), parents[0])
        if folder not in self._folders:
            self._folders[folder] = CheckpointFiles(folder, self._options)
        return self._folders[folder]


def _refusing_other_strategies(connect: Any) -> Any:
    """A plugin is never told its strategy, and the sharding ones would save past it without a word."""

    @functools.wraps(connect)
    def checked(strategy: Strategy, model: pl.LightningModule) -> None:
        plugin = strategy._checkpoint_io
        if isinstance(plugin, TensorkeepCheckpointIO):
            if not isinstance(strategy, (SingleDeviceStrategy, DDPStrategy)) or isinstance(strategy, DeepSpeedStrategy):
                raise CheckpointError(
                    f"TensorkeepCheckpointIO does not support {type(strategy).__name__}, only one device and DDP."
                )
            plugin._trainer = model._trainer
        connect(strategy, model)

    return checked


Strategy.connect = _refusing_other_strategies(Strategy.connect)  # type: ignore[method-assign]
