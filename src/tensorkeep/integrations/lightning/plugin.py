"""The plugin through which Lightning saves, loads and removes its checkpoint files, on one device or under DDP."""

from typing import Any

from tensorkeep import load
from tensorkeep.integrations.lightning.checkpointing import Checkpointing
from tensorkeep.integrations.lightning.hooks import install_hooks
from tensorkeep.integrations.lightning.packages import CheckpointIO
from tensorkeep.integrations.lightning.policy import checked_options


class TensorkeepCheckpointIO(CheckpointIO):
    """Pass it in the `plugins` of a Trainer or of Fabric. Each `.ckpt` is then a pointer into a run beside it.

    The newest `keep_last` saves are kept even when Lightning has removed their files, to fall back on after damage.
    The other options are those of `Run`, such as `mirror`, `compress` and `signals`.
    """

    def __init__(self, *, keep_last: int = 3, **run_options: Any) -> None:
        self._tensorkeep = Checkpointing(checked_options(keep_last, run_options, is_sharded=False))
        install_hooks()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("TensorkeepCheckpointIO takes no storage_options.")
        self._tensorkeep.save(path, checkpoint)
        if self._tensorkeep.trainer is None:  # No teardown will follow, and the script's next line may copy the folder.
            self._tensorkeep.close()

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        self._tensorkeep.prepare_to_read(path)
        return self._tensorkeep.read(path, load)

    def remove_checkpoint(self, path: Any) -> None:
        self._tensorkeep.remove(path)

    def teardown(self) -> None:
        self._tensorkeep.teardown()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        install_hooks()  # This may be a process that `ddp_spawn` has started.
