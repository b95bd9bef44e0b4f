"""At a resume, Lightning leaves out hooks at the edges of an epoch and of the training. This makes up for them.

Of callbacks, only its own are called again. A user's hook may act twice, or expect what the batches have collected.
"""

from typing import Any

import torch

from tensorkeep.integrations.lightning import private
from tensorkeep.integrations.lightning.packages import find_all

_SWA = find_all("callbacks.StochasticWeightAveraging")
_AVERAGING = find_all("callbacks.WeightAveraging")
_ACTING_AT_EDGES = (*_SWA, *_AVERAGING, *find_all("callbacks.GradientAccumulationScheduler"))


def scores_for_schedulers(trainer: Any) -> dict[str, torch.Tensor]:
    """Lightning saves no metrics, and that is why it leaves out a step of `ReduceLROnPlateau`."""
    names = [name for name in _monitored(trainer) if name in trainer.callback_metrics]
    return {name: trainer.callback_metrics[name].cpu() for name in names}


def leave_ended_epoch(trainer: Any, scores: dict[str, torch.Tensor] | None) -> None:
    """A save at the end of an epoch comes before Lightning is done with it. Earlier versions saved no `scores`."""
    has_ended = private.was_saved_at_end_of_epoch(trainer)
    private.complete_ended_epoch(trainer)
    if scores is None:
        return
    trainer.callback_metrics.update(scores)
    private.allow_plateau_schedulers(trainer)
    if has_ended and scores.keys() >= set(_monitored(trainer)):
        with private.epochs_back(trainer, 1):
            private.step_plateau_schedulers(trainer)


def enter_saved_epoch(trainer: Any) -> None:
    """After a save at an epoch's last batch, Lightning has moved on to the next epoch, and would not start that one."""
    if not private.skips_start_of_epoch(trainer):
        return
    module = trainer.lightning_module
    callbacks = [callback for callback in trainer.callbacks if isinstance(callback, _ACTING_AT_EDGES)]
    is_past = private.has_skipped_end_of_epoch(trainer)
    with private.epochs_back(trainer, int(is_past)):
        for callback in callbacks:
            _start_again(callback, trainer, module)
            if is_past:
                callback.on_train_epoch_end(trainer, module)
    if is_past:
        private.start_epoch_as_usual(trainer)


def end_finished_training(trainer: Any) -> None:
    """A fit that resumes with nothing left to do must leave the averaged weights in the module too."""
    module = trainer.lightning_module
    for callback in trainer.callbacks:
        # With batch norm, the average went into the module before the last epoch.
        is_due = isinstance(callback, _SWA) and not callback.pl_module_contains_batch_norm(module)
        if is_due or isinstance(callback, _AVERAGING):
            callback.on_train_end(trainer, module)


def _monitored(trainer: Any) -> list[str]:
    return [config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]


def _start_again(callback: Any, trainer: Any, module: torch.nn.Module) -> None:
    """SWA's last epoch begins by clearing the statistics of batch norm, which the saved batches have gone into."""
    kept = {name: buffer.clone() for name, buffer in module.named_buffers()} if isinstance(callback, _SWA) else {}
    callback.on_train_epoch_start(trainer, module)
    for name, buffer in kept.items():
        module.get_buffer(name).copy_(buffer)
