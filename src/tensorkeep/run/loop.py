"""Count the steps, and decide at the end of each whether to save and whether to stop."""

import logging
import signal
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from tensorkeep.errors import CheckpointError, Preempted, warn
from tensorkeep.run import mistakes
from tensorkeep.run.best import BestWatch
from tensorkeep.run.foreground import Foreground
from tensorkeep.run.schedule import Schedule, passes_multiple
from tensorkeep.run.signals import SignalWatch
from tensorkeep.writing.team import from_leader

logger = logging.getLogger("tensorkeep")

step_observers: dict[str, Callable[["Loop", int], None]] = {}
"""By location: how `check_resume` sees, and interrupts, a run that the user's function makes."""


class Steps(Iterator[int]):
    """Has a length, for progress bars: the number of steps that were left when it was made."""

    def __init__(self, steps: Iterator[int], count: int | None) -> None:
        self._steps, self._count = steps, count

    def __next__(self) -> int:
        return next(self._steps)

    def __len__(self) -> int:
        if self._count is None:
            raise TypeError("steps() without a total has no length.")
        return self._count


class Loop:
    def __init__(self, foreground: Foreground, schedule: Schedule, signals: SignalWatch) -> None:
        self.foreground, self._schedule, self._signals = foreground, schedule, signals
        self._best = BestWatch(foreground.saver)
        self._stopping = self._has_looped = self._in_loop = self._has_ended_a_step = self._has_logged = False
        self._step = 0
        """The last step that was resumed, saved or ended."""
        self._provisional_step: int | None = None
        """A step that was saved before it ended."""
        # A Run that is dropped unclosed, as in a notebook, must not go on swallowing signals.
        weakref.finalize(self, signals.stop).atexit = False

    @property
    def stop_requested(self) -> bool:
        return self._stopping or bool(self._signals.received)

    def stop(self) -> None:
        self._stopping = True

    def track(self, parts: Mapping[str, Any]) -> None:
        tracked = dict(self.foreground.parts)
        self.foreground.track(parts)
        if (self.foreground.resumed_from or self.foreground.has_saved) and not self._in_loop:
            mistakes.warn_of_replaced(tracked, parts)

    def resume(self, at: str | None = None, missing_ok: Collection[str] = ()) -> int:
        self._step, warnings = self.foreground.resume(at, missing_ok)
        self._best.due_step = None
        self._schedule.restart_clock()
        if self.foreground.resumed_from is None and self.foreground.leads:
            mistakes.warn_of_foreign_checkpoints(self.foreground.storage)
        for warning in warnings:
            warn(warning)
        return self._step

    def save(
        self,
        step: int,
        state: Mapping[str, Any] | None = None,
        metrics: Mapping[str, float] | None = None,
        pin: str | None = None,
        *,
        block: bool = False,
        full: bool = False,
    ) -> None:
        self.foreground.save(step, state, metrics or {}, pin, block=block, full=full)
        self._step, self._provisional_step = max(self._step, step), None if state else step
        self._schedule.restart_clock()
        if self.foreground.leads:
            self._best.warn_if_misspelt(self.foreground.journal.history.numbers)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        foreground = self.foreground
        foreground.journal.log(step, values)
        self._has_logged = True
        if foreground.leads:
            self._best.see(step, values)
        foreground.start_late_notes()

    def steps(self, total: int | None) -> Steps:
        if not self.foreground.has_resumed:
            self.resume()
        self._stopping, self._has_looped = False, True
        return Steps(self._steps(total), None if total is None else max(0, total - self._step))

    def end_step(self, step: int, *, last: bool = False) -> None:
        foreground = self.foreground
        self._signals.start()
        self._has_ended_a_step = True
        if observe := step_observers.get(foreground.storage.identity):
            observe(self, step)
        due, received = self._agree(step, last or self._is_due(step))
        self._best.move_on(step, ended=self._step)
        ending = last or self._stopping or received
        # A save in the middle of the step stands for a periodic one, but not for the state that the run ends in.
        if (ending and step == self._provisional_step) or ((due or ending) and step != foreground.journal.saved_step):
            self.save(step, block=bool(received))
        self._step, self._provisional_step = step, None
        if received:
            self._leave_for(received)
        foreground.start_late_notes()

    def close(self) -> None:
        foreground = self.foreground
        try:
            foreground.wait()
            self._wait_for_mirror()
        finally:
            foreground.release_memory()
            self._signals.stop()

    def warn_of_waste(self, has_best: Callable[[], bool]) -> None:
        """For a run that has ended as its script meant it to."""
        foreground, logged, self._has_logged = self.foreground, self._has_logged, False
        if not foreground.leads:
            return
        self._best.move_on(None, ended=self._step)
        if foreground.has_saved:
            self._best.warn_if_never_scored(foreground.journal.history.numbers, has_best)
        elif logged and not (foreground.has_resumed or self._has_ended_a_step):
            warn(
                "What was logged is not stored, since this Run neither resumed nor saved. To score a checkpoint "
                "from outside its training, use Checkpoint.add_metrics."
            )
        elif logged and self._schedule.is_set and not (self._has_looped or self._has_ended_a_step):
            warn("Nothing was saved: save_every takes effect in steps() or end_step(), and neither was called.")

    def _steps(self, total: int | None) -> Iterator[int]:
        self._signals.start()
        self._in_loop = True
        try:
            while total is None or self._step < total:
                step = self._step + 1
                yield step
                self.end_step(step, last=step == total)
                if self._stopping:
                    break
            self.foreground.wait()
        finally:
            self._in_loop = False
            self._signals.stop()

    def _is_due(self, step: int) -> bool:
        every = self.foreground.saver.policy.keep_every
        is_milestone = every is not None and (step % every == 0 or passes_multiple(step, self._step, every))
        return is_milestone or step == self._best.due_step or self._schedule.is_due(step, self._step)

    def _agree(self, step: int, due: bool) -> tuple[bool, int]:
        """Whether a save is due on any rank, and the signal that any has received."""
        opinion = [due, self._stopping, self._signals.received, self.foreground.background.failed, step, -step]
        any_due, stopping, received, failed, highest, lowest = self.foreground.ranks.maximum(list(map(int, opinion)))
        if highest != -lowest:
            raise CheckpointError(
                f"The ranks are ending different steps, {-lowest} and {highest}. Every rank must end every step."
            )
        self._stopping |= bool(stopping)
        if failed:
            self.foreground.finish_background()
        return bool(any_due), received

    def _leave_for(self, received: int) -> None:
        foreground = self.foreground
        foreground.wait()
        name = signal.Signals(received).name
        logger.warning("%s: step %d is saved in %s.", name, self._step, foreground.storage.location)
        try:
            from_leader(foreground.ranks.training, self._wait_for_mirror)  # or the launcher ends rank 0 with the others
        finally:
            self._signals.stop(honoured=True)
        raise KeyboardInterrupt if received == signal.SIGINT else Preempted(received, self._step)

    def _wait_for_mirror(self) -> None:
        # An evaluator that only reads must not become the mirror's second writer.
        foreground = self.foreground
        if foreground.saver.mirror and foreground.leads and (foreground.has_saved or self._has_looped):
            foreground.saver.mirror.catch_up()
