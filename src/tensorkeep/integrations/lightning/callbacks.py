"""The callbacks that are added to a Trainer while it fits: one follows the training, and one ends it on a signal."""

from __future__ import annotations

import dataclasses
import signal
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensorkeep.errors import CheckpointError
from tensorkeep.integrations.kit import Job, Loop, Options, PointerFolder
from tensorkeep.integrations.lightning import private
from tensorkeep.integrations.lightning.ckpt_folder import CkptFolder
from tensorkeep.integrations.lightning.packages import Callback, find_all
from tensorkeep.integrations.lightning.policy import local_path, model_checkpoints, saver_of_last

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_SIGTERM_EXCEPTION = find_all("utilities.exceptions.SIGTERMException")


class Preemption(Callback):
    """The ranks agree on a signal, and then let Lightning stop as it does for SIGTERM.

    It does that after a step and all that follows the step, such as a validation, so a resume misses nothing.
    """

    def __init__(self, options: Options, trainer: Trainer) -> None:
        super().__init__()
        if private.spawns_processes(trainer):
            raise CheckpointError(
                "signals= cannot work in processes that the Trainer spawns or forks, since Lightning does not let them "
                "save as they stop. Use strategy='ddp', or leave signals= out."
            )
        # All ranks take part, even where only one saves.
        self._options = dataclasses.replace(options, group=None, mirror=None, copies=None, saves=False)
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
        private.save_last(saver_of_last(trainer), trainer)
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
            private.finish_teardown(trainer)

    def _watch(self, trainer: Trainer) -> None:
        if self._loop:
            return
        # Lightning's handler must not get the signal afterwards: it broadcasts, whether or not other ranks listen.
        if threading.current_thread() is threading.main_thread():
            earlier = private.earlier_signal_handlers(trainer)
            for number in self._options.signals:
                signal.signal(number, earlier.get(number) or signal.SIG_DFL)
        self._loop = Loop(Job(PointerFolder(local_path(saver_of_last(trainer).dirpath)).run, self._options))
        self._loop.start()

    def _agree(self, trainer: Trainer) -> None:
        # No checkpoint holds the gradients of a step that is half done.
        if self._loop and not private.is_accumulating(trainer):
            self._received = self._loop.end_step(trainer.global_step).signal
            if self._received:
                private.stop_as_for_sigterm(trainer)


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
            if not folder.saver.sentry:  # The guard ends the steps of its own folder.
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
