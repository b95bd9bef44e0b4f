"""The callback that is added to a Trainer for `guard=`."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from tensorkeep.errors import UsageWarning, warn
from tensorkeep.integrations.kit import Guarding, do_nothing, replaced
from tensorkeep.integrations.lightning import policy, private
from tensorkeep.integrations.lightning.exact_resume import ExactResume
from tensorkeep.integrations.lightning.loading import can_resume
from tensorkeep.integrations.lightning.packages import Callback, find_all
from tensorkeep.integrations.lightning.progress import Progress
from tensorkeep.integrations.lightning.steering import Steering

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_NEED_NO_OUTPUTS = (
    Progress,
    Steering,
    ExactResume,
    *find_all("callbacks.Checkpoint"),
    *find_all("callbacks.ProgressBar"),
)


class GuardedFit(Callback):
    """Lightning has no hook that leaves a batch out, or that comes before every save, so those are replaced."""

    _trainer: Any
    _guarding: Guarding

    def __init__(self, metric: str, steering: Steering) -> None:
        """It comes after `steering` among the callbacks."""
        super().__init__()
        self._metric, self._steering = metric, steering
        self._stand_ins, self._muted = contextlib.ExitStack(), contextlib.ExitStack()
        self._is_guarding = self._has_trained = self._has_value = self._takes_returned_loss = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steering, optimizers = self._steering, list(map(private.unwrapped_optimizer, trainer.optimizers))
        self._guarding = Guarding(
            steering.saver,
            steering.loop,
            steering.team,
            {"module": pl_module, "optimizers": optimizers, "scaler": trainer.scaler},
            trainer.global_step,
            restart='ckpt_path="last"',
            can_resume=can_resume,
        )
        steering.end_step = self._guarding.end_step
        self._trainer, self._is_guarding = trainer, True
        self._takes_returned_loss = self._metric == "loss" and pl_module.automatic_optimization
        self._stand_ins.enter_context(replaced(private.optimization_loop(trainer), "run", self._train_on_batch))
        self._stand_ins.enter_context(replaced(trainer, "save_checkpoint", self._save))
        if not self._takes_returned_loss:
            self._stand_ins.enter_context(replaced(pl_module, "log", self._log))

    def on_validation_start(self, *_: Any) -> None:
        if self._is_guarding:
            self._guarding.catch_up()

    def on_train_end(self, *_: Any) -> None:
        self._guarding.catch_up(with_saves=True)

    def stop(self) -> None:
        self._is_guarding = False
        self._muted.close()
        self._stand_ins.close()

    def _train_on_batch(self, run: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        trainer, guarding = self._trainer, self._guarding
        if guarding.takes_start():
            private.save_last(policy.saver_of_last(trainer), trainer)
        if guarding.trains_on_batch():
            with guarding.training():
                outputs, self._has_trained = run(*arguments, **options), True
            if self._takes_returned_loss:
                self._note(outputs.get("loss"))
        else:
            outputs = {}
            self._leave_batch_out()
        guarding.after_update(trainer.global_step)
        return outputs

    def _leave_batch_out(self) -> None:
        """The hooks that may expect the outputs of `training_step` are not called. The module's comes last."""
        trainer, hook = self._trainer, "on_train_batch_end"
        if not private.is_accumulating(trainer):
            private.raise_global_step(trainer, self._guarding.stride)
        for callback in trainer.callbacks:
            if callback is not self and not isinstance(callback, _NEED_NO_OUTPUTS):
                self._muted.enter_context(replaced(callback, hook, do_nothing))
        self._muted.enter_context(replaced(trainer.lightning_module, hook, lambda *_, **__: self._muted.close()))

    def _log(self, log: Callable[..., None], name: str, value: Any, *arguments: Any, **options: Any) -> None:
        """Reading the Trainer's metrics instead would wait for the device."""
        log(name, value, *arguments, **options)
        if name == self._metric and self._trainer.training:
            self._note(value)

    def _note(self, value: Any) -> None:
        if isinstance(value, (torch.Tensor, numbers.Real)):
            self._has_value = True
            self._guarding.add_value(value.detach().clone() if isinstance(value, torch.Tensor) else value)

    def _save(self, save: Callable[..., None], *arguments: Any, **options: Any) -> None:
        if self._guarding.has_ended_training:  # A save on the exception would undo the recovery.
            return
        if not (self._trainer.interrupted or self._trainer.received_sigterm):
            self._guarding.catch_up()
        if self._has_trained and not self._has_value:
            self._has_value = True
            warn(
                UsageWarning(
                    f"The guard's metric {self._metric!r} has had no value, so only the weights are watched. Log it "
                    "in training_step, or pass Guard('loss') for the loss that training_step returns."
                )
            )
        save(*arguments, **options)
