"""At a resume, Lightning leaves out hooks at the edges of an epoch and of the training. This makes up for them.

Only its own callbacks are called again. A user's hook may act twice, or expect what the epoch's batches have collected.
"""

from typing import Any

import torch

from tensorkeep.integrations.lightning import private
from tensorkeep.integrations.lightning.packages import find_all

_SWA = find_all("callbacks.StochasticWeightAveraging")
_AVERAGING = find_all("callbacks.WeightAveraging")
_ACTING_AT_EDGES = (*_SWA, *_AVERAGING, *find_all("callbacks.GradientAccumulationScheduler"))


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


def _start_again(callback: Any, trainer: Any, module: torch.nn.Module) -> None:
    """SWA's last epoch begins by clearing the statistics of batch norm, which the saved batches have gone into."""
    kept = {name: buffer.clone() for name, buffer in module.named_buffers()} if isinstance(callback, _SWA) else {}
    callback.on_train_epoch_start(trainer, module)
    for name, buffer in kept.items():
        module.get_buffer(name).copy_(buffer)
