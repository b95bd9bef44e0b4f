"""The callback that saves and ends a training after a signal."""

from __future__ import annotations

import signal
import threading
from typing import TYPE_CHECKING, Any

from tensorkeep.errors import CheckpointError
from tensorkeep.integrations.kit import Job, Loop, Options, PointerFolder
from tensorkeep.integrations.lightning.packages import Callback, find_all
from tensorkeep.integrations.lightning.policy import local_path, model_checkpoints

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_SIGTERM_EXCEPTION = find_all("utilities.exceptions.SIGTERMException")
_SPAWNING_LAUNCHER = find_all("strategies.launchers._MultiProcessingLauncher")


class Preemption(Callback):
    """The ranks agree on a signal, and then let Lightning stop as it does for SIGTERM.

    It does that after a step and all that follows the step, such as a validation, so a resume misses nothing.
    """

    def __init__(self, options: Options, trainer: Trainer) -> None:
        super().__init__()
        if isinstance(trainer.strategy.launcher, _SPAWNING_LAUNCHER):
            raise CheckpointError(
                "signals= cannot work in processes that the Trainer spawns or forks, since Lightning does not let them "
                "save as they stop. Use strategy='ddp', or leave signals= out."
            )
        self._options = options.given(group=None, mirror=None)  # All ranks take part, even where only one saves.
        self._loop: Loop | None = None
        self._received = 0
        self.has_saved = False

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        if not model_checkpoints(trainer):
            raise CheckpointError(
                "signals= needs a ModelCheckpoint, in whose folder it saves last.ckpt. Add one to the callbacks."
            )

    def on_sanity_check_start(self, trainer: Trainer, *_: Any) -> None:
        self._watch(trainer)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._watch(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._agree(trainer)

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        if not trainer.sanity_checking:
            self._agree(trainer)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if not (self._received and isinstance(exception, _SIGTERM_EXCEPTION)):
            return
        # The callback itself saves, since it knows whether `last.ckpt` is this training's or must be left alone.
        callback = _saver_of_last(trainer)
        settings = callback.save_last, callback.save_weights_only
        callback.save_last, callback.save_weights_only = True, False
        try:
            callback._save_last_checkpoint(trainer, callback._monitor_candidates(trainer))
        finally:
            callback.save_last, callback.save_weights_only = settings
        self.has_saved = True

    def stop_watching(self) -> None:
        """A signal that came too late to be acted on now has its usual effect."""
        if self._loop:
            self._loop.stop()

    def exit(self, trainer: Trainer) -> None:
        """Raise `Preempted`, once the save is durable."""
        assert self._loop
        try:
            self._loop.exit(self._received, trainer.global_step)
        finally:  # Raising cuts the Trainer's own teardown short.
            trainer.fit_loop.teardown()
            trainer._signal_connector.teardown()

    def _watch(self, trainer: Trainer) -> None:
        if self._loop:
            return
        # Lightning's handler must not get the signal afterwards: it broadcasts, whether or not other ranks listen.
        if threading.current_thread() is threading.main_thread():
            earlier: dict[Any, Any] = trainer._signal_connector._original_handlers
            for number in self._options.signals:
                signal.signal(number, earlier.get(number) or signal.SIG_DFL)
        self._loop = Loop(Job(PointerFolder(local_path(_saver_of_last(trainer).dirpath)).run, self._options))
        self._loop.start()

    def _agree(self, trainer: Trainer) -> None:
        # No checkpoint holds the gradients of a step that is half done.
        if self._loop and not trainer.fit_loop._should_accumulate():
            self._received = self._loop.end_step(trainer.global_step).signal
            if self._received:
                trainer._signal_connector.received_sigterm = True


def _saver_of_last(trainer: Trainer) -> Any:
    """The callback that is to save `last.ckpt`: if possible one that saves all state, and then one with `save_last`."""
    return min(model_checkpoints(trainer), key=lambda callback: (callback.save_weights_only, not callback.save_last))
