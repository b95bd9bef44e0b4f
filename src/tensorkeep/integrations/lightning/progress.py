"""The callback that follows a fit for all of its folders."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensorkeep.integrations.lightning import private
from tensorkeep.integrations.lightning.ckpt_folder import CkptFolder
from tensorkeep.integrations.lightning.packages import Callback
from tensorkeep.integrations.lightning.policy import model_checkpoints

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Progress(Callback):
    """Gives the folders the metrics that a logger gets, and has them look at their saves in flight after each step."""

    def __init__(self, folders: Callable[[], list[CkptFolder]]) -> None:
        """`folders` gives those that this rank saves through."""
        super().__init__()
        self._find_folders = folders
        self._folders: list[CkptFolder] = []
        self._intervals: list[int] = []
        self._recorded: dict[str, Any] = {}

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._folders = self._find_folders()
        saving = map(private.steps_between_saves, model_checkpoints(trainer))
        self._intervals = [interval for interval in (vars(trainer)["log_every_n_steps"], *saving) if interval]

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if private.is_accumulating(trainer):
            return
        step = trainer.global_step
        if any(step % interval == 0 for interval in self._intervals):
            self._record(trainer)
        for folder in self._folders:
            if not folder.saver.pulse.listens:  # `Steering` ends the steps of the main folder.
                folder.end_step(step)

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        self._record(trainer)

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        self._record(trainer)  # The means over an epoch are complete only after every hook at its end.

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        self._record(trainer)

    def _record(self, trainer: Trainer) -> None:
        """Log the metrics that are new since the last call.

        Lightning keeps each name's last value for ever, so a value that is the same object as before is an old one.
        """
        logged = dict(trainer.logged_metrics)  # On every rank, since it may compute a mean over them.
        fresh = {name: value for name, value in logged.items() if value is not self._recorded.get(name)}
        self._recorded = logged
        if fresh and trainer.is_global_zero:
            for folder in self._folders:
                folder.saver.log(trainer.global_step, fresh, is_guarded=False)
