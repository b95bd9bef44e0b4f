"""`Run`: a folder of checkpoints, and the objects that are saved into it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from tensorkeep.catalog.metrics import checked_metrics
from tensorkeep.catalog.select import check_pin_name
from tensorkeep.errors import CheckpointError, UsageWarning, warn
from tensorkeep.job.options import Options
from tensorkeep.resuming.branches import Branch, checked_branch
from tensorkeep.run.breaks import late_parts, replaced_parts
from tensorkeep.run.credit import Credit
from tensorkeep.run.engine import Engine
from tensorkeep.run.overview import overview, table_rows
from tensorkeep.run.prefetching import LoaderWatch
from tensorkeep.run.schedule import Schedule, checked_step
from tensorkeep.run.signals import DEFAULT_SIGNALS
from tensorkeep.run.usage import announce_finished, warn_of_repeated_step, warn_of_unsaved_logs
from tensorkeep.saving.standings import BestWatch
from tensorkeep.sources.checkpoint import Checkpoint, Source
from tensorkeep.sources.display import as_html, as_text
from tensorkeep.sources.history import Curves
from tensorkeep.sources.runs import read_catalog
from tensorkeep.state.tracking import check_trackable
from tensorkeep.storage.locations import Location
from tensorkeep.values.arguments import Duration, listed

step_observers: dict[str, Callable[[Run, Mapping[str, Any], int], None]] = {}
"""By location, a function to call at the end of each step. `check_resume` uses it to watch and interrupt a run."""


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


class Run:
    """Saves and resumes training. Making one writes nothing, so an evaluator can open a live run.

    What is kept is the union of the `keep_` rules and the pins. Without `keep_last`, nothing is removed.

    Args:
        location: A folder, or a URL such as "s3://bucket/gpt2".
        config: Settings that are stored with each save, and compared at a resume.
        save_every: A number of steps, or a time such as "10min".
        best: A logged metric and a direction, as in "val_loss:min".
        keep_last: Keep the newest so many checkpoints.
        keep_best: Keep the best so many.
        keep_every: Save and keep each multiple of this step.
        keep_unscored: Keep the newest so many that have no score yet.
        thin_to: The parts that older checkpoints are cut down to.
        keep_full: How many of the newest checkpoints `thin_to` spares.
        compress: Compress new blocks, without loss.
        base: A checkpoint of another run, whose files the first save shares.
        mirror: A second place, which is filled in the background.
        signals: The signals that end the loop after a save.
        group: The process group that saves together. None is all ranks, and False this process alone.
        timeout: How long to wait for another rank, a store or the mirror.
        retry_for: How long training goes on while periodic saves fail.
        overlap: Copy weights and optimizer state during the next forward and backward pass.
        max_memory: The most host memory that a background save takes, such as "4GB".
        delta: The parts that are stored as differences from the save before.

    Example:
        with tensorkeep.Run("runs/gpt2", save_every="10min", keep_last=3, best="val_loss:min") as run:
            run.track(model=model, optimizer=optimizer)
            for step in run.steps(10_000):
                run.log(step, loss=train_step())
    """

    def __init__(
        self,
        location: Location,
        *,
        config: Any = None,
        save_every: int | Duration | None = None,
        best: str | None = None,
        keep_last: int | None = None,
        keep_best: int = 1,
        keep_every: int | None = None,
        keep_unscored: int = 0,
        thin_to: str | Iterable[str] | None = None,
        keep_full: int = 2,
        compress: bool = False,
        base: Source | None = None,
        mirror: Location | None = None,
        signals: Iterable[int] | None = DEFAULT_SIGNALS,
        group: Any = None,
        timeout: Duration = "10min",
        retry_for: Duration | None = None,
        overlap: bool = False,
        max_memory: int | str | None = None,
        delta: str | Iterable[str] | None = (),
    ) -> None:
        options = Options.checked(
            config=config,
            best=best,
            keep_last=keep_last,
            keep_best=keep_best,
            keep_every=keep_every,
            keep_unscored=keep_unscored,
            thin_to=thin_to,
            keep_full=keep_full,
            compress=compress,
            base=base,
            mirror=mirror,
            signals=signals,
            group=group,
            timeout=timeout,
            retry_for=retry_for,
            overlap=overlap,
            max_memory=max_memory,
            delta=delta,
        )
        self._engine = Engine(location, options)
        self._schedule = Schedule(save_every, keep_every)
        self._best = BestWatch()
        self._credit = Credit()
        self._parts: dict[str, Any] = {}
        self._loaders = LoaderWatch()
        self._is_stopping = self._is_in_loop = self._has_logged = False
        self._was_saved_mid_step = False
        """Whether the last save was made by hand, so that the step may have changed the state since."""
        self._missed_save = False
        """Whether the end of the last step raised, so that a save which was due may not have been made."""
        self._begun_step = 0
        """The last step that `steps` has yielded."""
        # A Run that is dropped unclosed, as in a notebook, must not go on swallowing signals.
        weakref.finalize(self, self._engine.signals.stop).atexit = False

    def track(self, **parts: Any) -> None:
        """Name the live objects that a save stores and a resume restores. The global random generators are implied.

        Call it before the resume. It may be called again, to add parts.

        Args:
            **parts: Modules, optimizers, generators, and other objects with `state_dict` and `load_state_dict`. Each
                keyword becomes the name of a part, and may have no "/" and no leading ".".

        Example:
            run.track(model=model, optimizer=optimizer, data=tensorkeep.ResumableLoader(loader))
        """
        check_trackable(parts)
        state, before = self._engine.state, self._parts
        if state.resumed_from:
            self._engine.note_break(late_parts(before, parts, state.resumed_from.parts))
        self._parts = before | parts
        self._loaders.forget_loaders()
        if (state.resumed_from or state.has_saved) and not self._is_in_loop:
            replaced = replaced_parts(before, parts)
            self._credit.is_replaced |= bool(replaced)
            self._engine.note_break(replaced)

    def resume(
        self,
        at: str | int | None = None,
        *,
        missing_ok: str | Iterable[str] = (),
        start_from: Source | None = None,
        fresh: str | Iterable[str] = (),
    ) -> int:
        """Restore the tracked objects from the newest undamaged checkpoint, and return its step, or 0 in a new run.

        Args:
            at: The checkpoint to take instead: a step, "best", "latest", a pin, or a number such as "#12".
            missing_ok: The tracked parts that the checkpoint may lack, or whose frozen weights may differ.
            start_from: A checkpoint or file from which a run without checkpoints starts. A run that has some
                ignores this and `fresh`, so the same command can be requeued.
            fresh: The parts that are not taken from `start_from`. With "step" among them, the run starts at step 0.

        Example:
            run.track(model=model, optimizer=optimizer, scheduler=scheduler)
            step = run.resume(start_from="runs/main@30000", fresh="scheduler")
        """
        branch = checked_branch(start_from, listed(fresh), self._parts)
        return self._resume(None if at is None else str(at), listed(missing_ok), branch=branch)

    def save(
        self,
        step: int,
        *,
        state: Mapping[str, Any] | None = None,
        metrics: Mapping[str, Any] | None = None,
        pin: str | None = None,
        block: bool = False,
        full: bool = False,
    ) -> None:
        """Save the tracked objects now. Returns once they are copied, and writes the checkpoint in the background.

        With `overlap`, the copy is not complete on return, and only an optimizer's `step` may change its tensors.

        Args:
            step: The number of updates completed. To go below the run's step, call `resume(at=...)` first.
            state: A dict of more parts, for this checkpoint only. A resume restores only what is tracked.
            metrics: Names and numbers, beside those that were logged at this step.
            pin: A name under which the checkpoint is kept, until it is unpinned.
            block: Write straight from the live objects, without a copy, and return when the checkpoint is durable.
            full: Write every block, and borrow none from the checkpoint before.

        Example:
            run.save(step, metrics={"val_loss": 0.31}, pin="paper-v1")
        """
        if pin is not None:
            check_pin_name(pin)
        scores = checked_metrics(metrics or {})
        step = checked_step(step)
        self._loaders.before_save(self._parts, step)
        self._save(step, extra=state, metrics=scores, pin=pin, block=block, full=full)
        self._was_saved_mid_step = not state

    def steps(self, total: int | None = None) -> Steps:
        """Resume, unless that was done, and yield each step that is left. A new run begins with step 1.

        Each step ends as by `end_step`. The last one is saved, and the loop waits for that save.

        Args:
            total: The last step. With None, the loop goes on until `stop` is called or a signal arrives.

        Example:
            for step in run.steps(10_000):
                run.log(step, loss=train_step())
        """
        total = None if total is None else checked_step(total)
        engine, state = self._engine, self._engine.state
        engine.require_no_other_job()
        if not state.has_resumed:
            self._resume(None, (), last_step=total)
        elif total is not None and state.step >= total and engine.leads:
            announce_finished(engine.storage.location, state.step, total)
        self._is_stopping = False
        return Steps(self._steps(total), None if total is None else max(0, total - state.step))

    def end_step(self, step: int) -> None:
        """Say that a step is complete, in a loop that does not use `steps`. This saves if a save is due.

        After a signal it saves, waits for the save, and raises `Preempted`, or `KeyboardInterrupt` for Ctrl-C.

        Args:
            step: The number of updates completed.

        Example:
            step = run.resume()
            for batch in loader:
                train_step(batch)
                step += 1
                run.end_step(step)
        """
        self._end_step(checked_step(step), is_last=False)

    def stop(self) -> None:
        """Have the current step saved when it ends, and have `steps` yield no more.

        Example:
            for step in run.steps():
                if train_step() < 0.01:
                    run.stop()
        """
        self._is_stopping = True

    @property
    def stop_requested(self) -> bool:
        """Whether `stop` has been called, or a signal is waiting for the end of the step."""
        return self._is_stopping or bool(self._engine.signals.received)

    def log(self, step: int, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Add values to the run's curves, and to the metrics of this step's checkpoint if it gets one.

        A score that ranks among the `keep_best` best makes a save due at the end of the step.

        Args:
            step: The step that the values belong to.
            values: A dict of numbers or one-element tensors, for names that cannot be keywords.
            **more: More such values, as keywords.

        Example:
            run.log(step, {"val/accuracy": accuracy}, loss=loss)
        """
        engine, step = self._engine, checked_step(step)
        logged = {**values, **more} if values else more
        if engine.leads and engine.state.standings.would_rank(logged):
            self._best.due_step = step
        if step != engine.state.step or not self._credit.hold_if_swapped(step, logged):
            engine.score_saved_step(step, logged)
        engine.journal.log(step, logged)
        self._has_logged = True

    def history(self) -> Curves:
        """Return the logged curves, as `{name: (steps, values)}`.

        Before a resume or a save, they begin with the curves of the run's latest checkpoint.

        Example:
            steps, losses = run.history()["loss"]
        """
        return self._engine.curves()

    def checkpoints(self) -> list[Checkpoint]:
        """Return the run's checkpoints, oldest first. No weights are read.

        Example:
            scores = {checkpoint.step: checkpoint.metrics.get("val_loss") for checkpoint in run.checkpoints()}
        """
        return self._engine.checkpoints()

    def table(self) -> list[dict[str, Any]]:
        """Return a dict for each checkpoint, oldest first.

        Its keys are `step`, `time`, `nbytes`, `marks`, `pins`, `source`, and the name of each metric.

        Example:
            pandas.DataFrame(run.table()).sort_values("val_loss")
        """
        return table_rows(read_catalog(self._engine.storage), self._engine.state.policy.best)

    @property
    def last_step(self) -> int:
        """The last step that this object has resumed, ended or saved, or 0. The step on disk is `latest.step`."""
        return self._engine.state.step

    @property
    def latest(self) -> Checkpoint | None:
        """The run's newest checkpoint, or None. This does not look in the mirror, as `resume` does."""
        return self._engine.latest()

    @property
    def best(self) -> Checkpoint | None:
        """The checkpoint with the best score by the run's `best`, or None if none has that metric."""
        return self._engine.best()

    @property
    def resumed_from(self) -> Checkpoint | None:
        """The checkpoint that the last resume restored, or None if there was none."""
        return self._engine.state.resumed_from

    @property
    def mirrored(self) -> Checkpoint | None:
        """The newest checkpoint that the mirror holds by now. None if it has none, or there is no mirror."""
        return self._engine.mirrored()

    def wait(self) -> None:
        """Wait until every save is durable and the run is pruned. Raises the error of a save that has failed."""
        self._release_scores(has_moved_on=False)
        self._engine.wait()

    def close(self) -> None:
        """Wait for the saves and the mirror, and give back the snapshot's memory, the lock and the signal handlers.

        The end of a `with` block calls this.
        """
        self._release_scores(has_moved_on=False)
        self._engine.close()
        if self._engine.leads:
            self._warn_of_unused_logs()

    def __enter__(self) -> Run:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self.close()
        else:  # The warnings of `close` would mislead, since the run was cut short.
            self._engine.close()

    def __fspath__(self) -> str:
        """This makes a run a source, which means its latest checkpoint."""
        return self._engine.storage.identity

    def __repr__(self) -> str:
        progress = f", last_step={self.last_step}" if self.last_step else ""
        return f"Run({self._engine.storage.location!r}{progress})"

    def __str__(self) -> str:
        return as_text(repr(self), overview(self._engine))

    def _repr_html_(self) -> str:
        return as_html(repr(self), overview(self._engine))

    def _resume(
        self, at: str | None, missing_ok: Collection[str], last_step: int | None = None, branch: Branch | None = None
    ) -> int:
        self._best.due_step = None
        self._was_saved_mid_step = self._missed_save = False
        self._begun_step = 0
        step = self._engine.restore(self._parts, at, missing_ok, last_step=last_step, branch=branch)
        self._schedule.restart_clock()
        self._credit = self._credit_for(step) if self.resumed_from else Credit()
        return step

    def _save(self, step: int, **options: Any) -> None:
        engine = self._engine
        is_swapped = step == self._credit.step and self._credit.is_swapped()
        own_scores = self._credit.take() if is_swapped else None
        self._release_scores(has_moved_on=True)
        engine.save(step, self._parts, own_scores=own_scores, **options)
        self._credit = self._credit_for(step, options.get("extra"))
        self._missed_save = False
        self._schedule.restart_clock()
        if engine.leads:
            self._best.warn_if_misspelt(engine.state.policy, engine.journal.names)

    def _credit_for(self, step: int, extra: Mapping[str, Any] | None = None) -> Credit:
        return Credit(step, [*self._parts.values(), extra]) if self._engine.leads else Credit()

    def _release_scores(self, *, has_moved_on: bool) -> None:
        """Give the saved step the scores that were held back, if the swap was only for an evaluation."""
        if self._credit.held and (has_moved_on or not self._credit.is_swapped()):
            self._engine.score_saved_step(self._credit.step, self._credit.take())

    def _steps(self, total: int | None) -> Iterator[int]:
        engine, state = self._engine, self._engine.state
        engine.start_training()
        self._is_in_loop = True
        try:
            if self._begun_step > state.step:
                warn_of_repeated_step(self._begun_step)
            elif self._missed_save:
                self._save(state.step, is_last=True)
            while total is None or state.step < total:
                self._begun_step = step = state.step + 1
                yield step
                self._end_step(step, is_last=step == total)
                if self._is_stopping:
                    break
            with self._noting_missed_save():
                engine.finish_save()
                engine.wait()
        finally:
            self._is_in_loop = False
            engine.stop_training()

    def _end_step(self, step: int, *, is_last: bool) -> None:
        with self._loaders.ending_step(self._parts, step, previous=self._engine.state.step):
            self._save_if_due(step, is_last=is_last)

    def _save_if_due(self, step: int, *, is_last: bool) -> None:
        engine, state = self._engine, self._engine.state
        engine.start_training()
        observe = step_observers.get(engine.storage.identity)
        if observe:
            observe(self, self._parts, step)
        if step > self._credit.step:
            self._release_scores(has_moved_on=True)
        # The step has run, so it counts as ended whatever fails below.
        before, state.step = state.step, step
        is_due = self._missed_save or step == self._best.due_step or self._schedule.is_due(step, before)
        with self._noting_missed_save():
            agreed = engine.agree_on_step(step, save_is_due=is_due or is_last, stopping=self._is_stopping)
            self._is_stopping |= agreed.stopping
            self._best.warn_if_missed(state.standings, ended=before, ending=step)
            is_ending = is_last or self._is_stopping or bool(agreed.signal)
            if is_ending:
                engine.finish_save()
            if step == state.saved_step:
                # A save in the middle of the step stands for a periodic one, but not for the final state.
                must_save = is_ending and self._was_saved_mid_step
            else:
                must_save = is_ending or agreed.save_is_due
            if must_save:
                self._save(step, is_last=is_ending, is_urgent=bool(agreed.signal))
        self._was_saved_mid_step = False
        if agreed.signal:
            engine.exit_for(agreed.signal)
        engine.look_after_step(self._parts)

    @contextlib.contextmanager
    def _noting_missed_save(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            self._missed_save = True
            raise

    def _warn_of_unused_logs(self) -> None:
        engine, state = self._engine, self._engine.state
        has_logged, self._has_logged = self._has_logged, False
        self._best.warn_if_missed(state.standings, ended=state.step)
        if state.standings.would_rank(self._credit.take()):
            warn(
                UsageWarning(
                    f"A best score was logged for weights that have changed since step {self._credit.step} was saved, "
                    f"so no checkpoint has it. Call save({self._credit.step}) after the score."
                )
            )
        if state.has_saved:
            self._best.warn_if_never_scored(state.policy, engine.journal.names, engine.best)
        elif has_logged and not state.has_trained:
            warn_of_unsaved_logs(has_resumed=state.has_resumed, has_schedule=self._schedule.is_set)
