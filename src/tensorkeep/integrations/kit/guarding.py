"""A guard for a framework's loop, and the checkpoints that a restart must not take although they look the newest.

Such a loop cannot be rewound, and it ties each step to its batches. So trouble ends the training, and the next start
leaves out the steps where it began.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from tensorkeep.integrations.kit.pointers import record_of
from tensorkeep.job.job import Job
from tensorkeep.run.loop import Loop, StepEnd
from tensorkeep.run.rewinding import Rewinder
from tensorkeep.saving.saver import Saver
from tensorkeep.sources.checkpoint import Checkpoint
from tensorkeep.team.team import Team, from_leader

logger = logging.getLogger("tensorkeep")


class Guarding:
    """For one training. A method that is not about a single batch or step is collective."""

    def __init__(
        self,
        saver: Saver,
        loop: Loop,
        team: Team,
        parts: Mapping[str, Any],
        step: int,
        *,
        restart: str,
        can_resume: Callable[[Checkpoint], bool] = lambda _: True,
    ) -> None:
        """Make it once the parts are resumed at this step. `restart` is the argument with which a training goes on.

        The `loop` and the `team` are of all ranks. Where rank 0 saves alone, the others give a saver that never saves.
        """
        assert saver.sentry
        self._saver, self._sentry, self._restart = saver, saver.sentry, restart
        self._loop, self._team = loop, team
        self._rewinder = Rewinder(saver, can_resume=can_resume, may_track_loaders=False)
        self._rewinder.track(parts)
        self._sentry.trend, self._sentry.rewinds, self._lacks_start = from_leader(
            self._team, lambda: (self._sentry.trend, self._sentry.rewinds, saver.parent is None)
        )
        saver.job.has_trained = True
        for rewind in self._sentry.rewinds[-1:] if team.rank == 0 else ():
            if rewind.step > step:
                logger.warning("%s: %s", saver.job.storage.location, rewind.describe())
        self._ended = step
        self._is_trained: bool | None = None
        """Whether the current step is trained on. None until it has begun."""
        self._value: Any = None
        self.has_ended_training = False

    def takes_start(self) -> bool:
        """True once, if the door must save now so that there is something to go back to."""
        is_due = self._lacks_start and self._rewinder.can_save_start
        self._lacks_start &= not is_due
        return is_due

    def trains_on_batch(self) -> bool:
        """Ask before each batch, when nothing will set the random state any more."""
        if self._is_trained is None:
            self._is_trained = self._rewinder.before_step(self._ended)
        return self._is_trained

    @property
    def stride(self) -> int:
        """By how much a step that is left out must raise the framework's count."""
        return self._rewinder.stride_left_out(self._ended)

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Surrounds a batch. Sampling and some losses raise at NaN, a step before the guard would see it."""
        try:
            yield
        except Exception:
            if self._team.size == 1:  # Other ranks may not have raised, and would never answer.
                self.catch_up()
            raise

    def add_value(self, value: Any) -> None:
        """The values of a step's batches are added up, on their device."""
        self._value = value if self._value is None else self._value + value

    def after_update(self, step: int) -> None:
        """Call this before anything is saved. It does nothing for a step that has had its call."""
        if step == self._ended:
            return
        if self._value is not None:
            self._sentry.note_value(step, self._value)
        self._rewinder.after_step(step)
        self._ended, self._is_trained, self._value = step, None, None

    def end_step(self) -> StepEnd:
        """Takes the place of `Loop.end_step`, and waits for no device."""
        agreed = self._loop.end_step(self._ended)
        if agreed.has_diverged:
            self._end_training()
        return agreed

    def catch_up(self, *, with_saves: bool = False) -> None:
        """Judge all steps so far, which waits for the device. Then no save or evaluation gets a state gone wrong."""
        if with_saves:
            self._saver.finish()
        self._sentry.catch_up(self._team, self._ended)
        if self._team.maximum([int(self._rewinder.has_diverged)])[0]:
            self._end_training()

    def _end_training(self) -> NoReturn:
        self.has_ended_training = True
        job = self._saver.job
        if job.team.size == self._team.size:
            error = self._rewinder.go_back_for_next_start(self._restart)
        else:
            error = from_leader(self._team, lambda: self._rewinder.go_back_for_next_start(self._restart))
        from_leader(self._team, job.wait_for_mirror)  # A launcher ends all ranks when one of them exits.
        raise error


def is_overtaken(job: Job, checkpoint: Checkpoint) -> bool:
    """Whether a resume should choose by itself, although the framework takes this for the run's latest checkpoint."""
    own, latest = record_of(checkpoint), record_of(job.checkpoints()[-1])
    if not own.finite or own.rewinds != latest.rewinds:
        return True
    return own.id != latest.id and latest.descends_from(own) and (job.options.guard is not None or not latest.finite)
