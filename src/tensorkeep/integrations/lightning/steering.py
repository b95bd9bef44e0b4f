"""The callback that gives a fit its `Loop`: others see it from its first step, and can have it save or stop."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkeep.errors import CheckpointError, Preempted
from tensorkeep.integrations.kit import Job, Loop, Options, Saver, StepEnd, Team, replaced
from tensorkeep.integrations.lightning import policy, private
from tensorkeep.integrations.lightning.packages import Callback, find_all, package_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Steering(Callback):
    """A step ends where Lightning would stop for SIGTERM: after the validation and the end of an epoch that follow it.

    So a resume from a save that is made there misses nothing.
    """

    saver: Saver
    loop: Loop
    team: Team
    """All ranks, even where only one saves."""
    end_step: Callable[[], StepEnd]
    """A guard puts its own here."""

    def __init__(self, options: Options, trainer: Trainer, open_run: Callable[[Path], tuple[Saver, Job]]) -> None:
        """`open_run` gives a folder's saver, and its job of all ranks."""
        super().__init__()
        self._spawns = private.spawns_processes(trainer)
        if options.signals and self._spawns:
            raise CheckpointError(
                "signals= cannot work in processes that the Trainer spawns or forks, since Lightning does not let them "
                "save as they stop. Use strategy='ddp', or leave signals= out."
            )
        self._options, self._trainer, self._open_run = options, trainer, open_run
        self._stand_ins = contextlib.ExitStack()
        self._has_begun = False
        self.ending = 0
        """What has ended the fit, as `StepEnd.signal` has it, once that step's save has begun."""

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        needed = policy.trainers_options(self._options)
        if needed and not policy.model_checkpoints(trainer):
            raise CheckpointError(
                f"{needed[0]}= needs a ModelCheckpoint, in whose folder it works. Add one to the callbacks."
            )

    def on_sanity_check_start(self, *_: Any) -> None:
        self._begin()

    def on_train_start(self, *_: Any) -> None:
        self._begin()

    def before_close(self) -> None:
        """Lightning ends with a plain `SystemExit` for SIGTERM, which would pass for the end of the training."""
        self._stand_ins.close()
        if self.ending or (self._has_begun and self._trainer.interrupted and self._trainer.received_sigterm):
            self.loop.note_ending(self.ending or signal.SIGTERM)

    def exit(self) -> None:
        """Raise `Preempted`, once the save is durable."""
        try:
            self.loop.exit(self.ending, self._trainer.global_step)
        finally:  # Raising cuts the Trainer's own teardown short.
            private.finish_teardown(self._trainer)

    def stop(self) -> None:
        """A signal that came too late to be acted on now has its usual effect."""
        if self._has_begun:
            self.loop.stop()

    def _begin(self) -> None:
        trainer, options = self._trainer, self._options
        folder = policy.main_folder(trainer)
        if self._has_begun or folder is None or (vars(trainer)["fast_dev_run"] and not options.guard):
            return
        # Lightning's handler must not get the signal afterwards: it broadcasts, whether or not other ranks listen.
        if threading.current_thread() is threading.main_thread():
            earlier = private.earlier_signal_handlers(trainer)
            for number in options.signals:
                signal.signal(number, earlier.get(number) or signal.SIG_DFL)
        self.saver, job = self._open_run(folder)
        self.loop, self.team = Loop(job, self.saver), job.team
        self.end_step = lambda: self.loop.end_step(trainer.global_step)
        self.loop.start()
        self._has_begun = True
        self._stand_ins.enter_context(private.after_each_step(trainer, self._after_step))
        if self._spawns:
            self._stand_ins.enter_context(replaced(trainer.fit_loop, "advance", self._train_spawned))

    def _after_step(self) -> None:
        trainer = self._trainer
        # No checkpoint holds the gradients of a step that is half done. A tuner trains without the callbacks.
        if private.is_accumulating(trainer) or self not in vars(trainer)["callbacks"]:
            return
        agreed = self.end_step()
        if agreed.signal:
            private.stop_as_for_sigterm(trainer)
        if agreed.signal or agreed.save_is_due:
            private.save_last(policy.saver_of_last(trainer), trainer)
        if agreed.signal:
            self.ending = agreed.signal
            raise find_all("utilities.exceptions.SIGTERMException", [package_of(type(trainer))])[0]

    def _train_spawned(self, train_epoch: Callable[[], None]) -> None:
        """After an exception, Lightning does not tear a spawned process down."""
        try:
            train_epoch()
        except BaseException as error:
            if not self.ending:
                self.saver.pulse.end(error)
                raise
            with contextlib.suppress(Preempted):
                self._trainer.strategy.teardown()
            # After status 0, the parent would wait for the results for ever.
            raise Preempted(signal.SIGTERM, self._trainer.global_step) from None
