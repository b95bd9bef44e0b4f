"""`Run`: a folder of checkpoints, and the objects that are saved into it."""

from __future__ import annotations

import functools
import logging
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.metrics import checked_metrics
from tensorkeep.catalog.pending import wait_for_saves
from tensorkeep.catalog.record import Policy, Record, store_metrics
from tensorkeep.catalog.retention import check_policy
from tensorkeep.catalog.select import check_pin_name, ranked
from tensorkeep.catalog.team import from_leader
from tensorkeep.catalog.writer import Writer
from tensorkeep.errors import CheckpointError, ConflictError, DamagedError, Preempted, choices, warn
from tensorkeep.run.background import Background
from tensorkeep.run.best import BestWatch
from tensorkeep.run.journal import Journal, checked_step
from tensorkeep.run.mirror import Mirror
from tensorkeep.run.parts import add_history, capture, check_trackable
from tensorkeep.run.ranks import Ranks, connect
from tensorkeep.run.recovery import Recovery
from tensorkeep.run.resuming import Resumption
from tensorkeep.run.saver import Saver
from tensorkeep.run.schedule import Duration, Schedule, seconds_of
from tensorkeep.run.signals import DEFAULT_SIGNALS, SignalWatch
from tensorkeep.sources.checkpoint import Checkpoint, Source
from tensorkeep.sources.history import Curves, History, add_late_metrics, run_curves, stored_history
from tensorkeep.sources.resolve import read_catalog
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.locations import Location, open_storage
from tensorkeep.values.collector import collector_paused
from tensorkeep.values.settings import config_change, config_node
from tensorkeep.values.snapshot import Snapshots

logger = logging.getLogger("tensorkeep")

step_observers: dict[str, Callable[[Run, int, Mapping[str, Any]], None]] = {}
"""By location: how `check_resume` sees, and interrupts, a run that the user's function makes."""


class Run:
    """Saves and resumes training. Making one writes nothing, so an evaluator can open a live run.

        with tensorkeep.Run("runs/gpt2", save_every="10min", keep_last=3, best="val_loss:min") as run:
            run.track(model=model, optimizer=optimizer)
            for step in run.steps(10_000):
                run.log(step, loss=train_step())

    What is kept is the union of the `keep_` rules and the pins. Without `keep_last`, nothing is removed.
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
    ) -> None:
        thinning = None if thin_to is None else (thin_to,) if isinstance(thin_to, str) else tuple(thin_to)
        policy = check_policy(Policy(best, keep_last, keep_best, keep_every, keep_unscored, thinning, keep_full))
        self._group, self._timeout = group, seconds_of(timeout, "timeout")
        self._storage = open_storage(location, self._timeout)
        self._mirror = None if mirror is None else Mirror(self._storage, mirror, self._timeout)
        self._saver = Saver(Writer(self._storage, compress=compress), policy, config_node(config), self._mirror, base)
        self._schedule, self._signals = Schedule(save_every), SignalWatch(signals)
        self._background, self._snapshots, self._journal = Background(self._storage), Snapshots(), Journal()
        self._connected: Ranks | None = None
        self._parts: dict[str, Any] = {}
        self._resumed = self._partly_filled = self._stopping = self._has_saved = self._has_looped = False
        self._attached = False
        """Whether it is known which checkpoint the next save continues."""
        self._step = 0
        """The last step that was resumed, saved or ended."""
        self._best = BestWatch(self._saver)
        self._provisional_step: int | None = None
        """A step that was saved before it ended."""
        self.resumed_from: Checkpoint | None = None

    def track(self, **parts: Any) -> None:
        """Name the live objects that `save` stores and `resume` restores. The global generators are implied."""
        check_trackable(parts)
        if self.resumed_from and (
            late := [name for name in self.resumed_from.parts if name in parts and name not in self._parts]
        ):
            warn(f"{choices(late)} is tracked after the resume, so it was not restored. Call track first.")
        self._parts.update(parts)

    def resume(self, at: str | int | None = None, *, missing_ok: str | Iterable[str] = ()) -> int:
        """Restore the tracked objects from the newest whole checkpoint, or from `at`. Returns the step, 0 if new."""
        self.wait()
        wait_for_saves(self._storage)
        if self._ranks.training.rank == 0:
            self._saver.provenance.start()
        allowed = [missing_ok] if isinstance(missing_ok, str) else list(missing_ok)
        recovery = Recovery(self._mirror.storage, self._saver.writer.committer) if self._mirror else None
        resumption = Resumption(
            self._storage,
            self._saver.writer.committer.take_over,
            self._ranks.training,
            self._parts,
            allowed,
            self._timeout,
            recovery,
        )
        try:
            opened = resumption.run(None if at is None else str(at))
        except BaseException:
            self._partly_filled |= bool(resumption.partly_filled)
            self._attached = False
            raise
        self._resumed = self._attached = True
        self._partly_filled, self._best.due_step = False, None
        self._saver.continue_from(opened.entry.record if opened else None)
        self._saver.writer.lender.restored(opened.fetcher.verified if opened else ())
        self._schedule.restart_clock()
        self._step = opened.entry.record.step if opened else 0
        self.resumed_from = Checkpoint._of(opened.afresh()) if opened else None
        if opened:
            self._journal = Journal(resumption.history, self._step)
            logger.info("Resumed %s at step %d.", opened.source, self._step)
            for warning in config_change(resumption.config, self._saver.config, opened.source) + resumption.warnings:
                warn(warning)
        return self._step

    @collector_paused()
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
        """Save the tracked parts and those in `state`. Returns once they may be changed; the rest is background work.

        With `block`, it is durable on return and takes no copy of the state. With `full`, it borrows nothing.
        """
        step, given = checked_step(step), checked_metrics(metrics or {})
        if pin is not None:
            check_pin_name(pin)
        self._finish_background()
        self._check_may_save(step, state)
        draft = capture(self._parts, state)
        scores, history = self._journal.for_save(step, given)
        add_history(draft, history if self._leads else None)
        summary = Record(step=step, time=time.time(), metrics=store_metrics(scores), pin=pin)
        job = functools.partial(
            self._write,
            functools.partial(self._saver.save, draft, summary, self._ranks.saving, self._journal.late, full=full),
        )
        if not block:
            self._snapshots.freeze(draft)
        self._saver.expect(scores)
        self._provisional_step = None if state else step
        self._step, self._journal.saved_step, self._has_saved = max(self._step, step), step, True
        if block:
            try:
                job()
            except BaseException:
                self._forget_failed_save()
                raise
        else:
            self._background.start(job)
        self._schedule.restart_clock()

    def steps(self, total: int | None = None) -> Iterator[int]:
        """Resume, unless that was done, and yield the steps left. Each ends in `end_step`; the last is saved."""
        total = None if total is None else checked_step(total)
        if not self._resumed:
            self.resume()
        self._stopping, self._has_looped = False, True
        return self._steps(total)

    def end_step(self, step: int) -> None:
        """Say that the state is consistent. Saves if that is due; after a signal, saves, waits and raises."""
        self._end_step(checked_step(step), last=False)

    def stop(self) -> None:
        """Have this step saved when it ends, and `steps` yield no more."""
        self._stopping = True

    @property
    def stop_requested(self) -> bool:
        return self._stopping or bool(self._signals.received)

    def log(self, step: int, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Add numbers or one-element tensors to the curves, and to the metrics of exactly this step's checkpoint."""
        step, logged = checked_step(step), {**values, **more} if values else more
        self._journal.log(step, logged)
        if self._leads:
            self._best.see(step, logged)
        if self._journal.late:
            self._start_late_notes()

    def history(self) -> Curves:
        """Each metric's steps and values. Before a resume or a save, those of the latest checkpoint come first."""
        history = History()
        if not self._attached:
            history.extend(run_curves(self._catalog()))
        elif self._saver.parent:
            add_late_metrics(history, Catalog(self._storage).refresh(), self._saver.parent)
        history.extend(self._journal.curves())
        return history.curves()

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        return [Checkpoint._of(InRun(self._storage, entry)) for entry in self._catalog().entries()]

    @property
    def latest(self) -> Checkpoint | None:
        return next(reversed(self.checkpoints()), None)

    @property
    def best(self) -> Checkpoint | None:
        catalog = self._catalog()
        found = ranked(catalog.entries(), self._saver.policy.best or catalog.policy().best)
        return Checkpoint._of(InRun(self._storage, found[0])) if found else None

    @property
    def mirrored(self) -> Checkpoint | None:
        """The newest checkpoint that the mirror holds by now."""
        entries = Catalog(self._mirror.storage).refresh().entries() if self._mirror else []
        return Checkpoint._of(InRun(self._mirror.storage, entries[-1])) if self._mirror and entries else None

    def wait(self) -> None:
        """Wait until every save is durable, and raise the error of one that failed."""
        self._finish_background()
        self._start_late_notes()
        self._finish_background()

    def close(self) -> None:
        """Wait, also for the mirror, then give back the snapshot's memory and the signal handlers."""
        try:
            self.wait()
            self._wait_for_mirror()
        finally:
            self._snapshots.release()
            self._signals.stop()
        self._best.move_on(None, ended=self._step, saved=self._journal.saved_step)
        if self._has_saved and self._leads:
            self._best.warn_if_never_scored(self._journal.history.numbers, lambda: self.best is not None)

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Run({self._storage.location!r})"

    @property
    def _ranks(self) -> Ranks:
        """Connects at the first collective call, since a Run may be made before the process group."""
        self._connected = self._connected or connect(self._group, self._timeout)
        return self._connected

    @property
    def _leads(self) -> bool:
        return self._connected is None or self._connected.training.rank == 0

    def _steps(self, total: int | None) -> Iterator[int]:
        self._signals.start()
        try:
            while total is None or self._step < total:
                step = self._step + 1
                yield step
                if self._end_step(step, last=step == total):
                    break
            self.wait()
        finally:
            self._signals.stop()

    def _end_step(self, step: int, *, last: bool) -> bool:
        """Returns whether the loop should stop."""
        self._signals.start()
        if observe := step_observers.get(self._storage.identity):
            observe(self, step, self._parts)
        every = self._saver.policy.keep_every
        due: int = (
            last
            or step == self._best.due_step
            or self._schedule.is_due(step, self._step)
            or bool(every and step % every == 0)
        )
        opinion = [due, self._stopping, self._signals.received, self._background.failed, step, -step]
        due, stopping, received, failed, highest, lowest = self._ranks.maximum(list(map(int, opinion)))
        if highest != -lowest:
            raise CheckpointError(
                f"The ranks are ending different steps, {-lowest} and {highest}. Every rank must end every step."
            )
        self._stopping |= bool(stopping)
        if failed:
            self._finish_background()
        self._best.move_on(step, ended=self._step, saved=self._journal.saved_step)
        ending = last or stopping or received
        # A save in the middle of the step stands for a periodic one, but not for the state that the run ends in.
        if (ending and step == self._provisional_step) or ((due or ending) and step != self._journal.saved_step):
            self.save(step, block=bool(received))
        self._provisional_step = None
        self._step = step
        if received:
            self.wait()
            logger.warning("%s: step %d is saved in %s.", signal.Signals(received).name, step, self._storage.location)
            try:
                from_leader(self._ranks.training, self._wait_for_mirror)  # or the launcher ends rank 0 with the others
            finally:
                self._signals.stop(honoured=True)
            raise KeyboardInterrupt if received == signal.SIGINT else Preempted(received, step)
        if self._journal.late:
            self._start_late_notes()
        return bool(stopping)

    def _check_may_save(self, step: int, state: Mapping[str, Any] | None) -> None:
        place = self._storage.location
        if self._partly_filled:
            raise CheckpointError(
                f"A resume of {place} failed halfway and left the objects partly filled. Resume again."
            )
        if not self._attached:
            self._attach()
        if step < (reached := self._saver.parent.step if self._saver.parent else 0):
            raise ConflictError(
                f"Cannot save step {step}: {place} is at step {reached}. Call resume() to go on from there, "
                "resume(at=STEP) to roll back, or choose another folder to start anew."
            )
        names = [*self._parts, *(state or ())]
        if not self._has_saved and (
            unknown := [name for name in self._saver.policy.thin_to or () if name not in names]
        ):
            raise ValueError(f"thin_to names {choices(unknown)}, but the parts are {choices(names)}.")

    def _attach(self) -> None:
        """A save without a resume continues the latest checkpoint."""
        wait_for_saves(self._storage)
        latest = from_leader(self._ranks.training, lambda: self._saver.writer.committer.take_over().entries()[-1:])
        self._saver.continue_from(latest[0].record if latest else None)
        self._attached = True
        if latest and not self._has_saved and not self._resumed:
            try:
                history = stored_history(InRun(self._storage, latest[0]))
            except DamagedError as error:
                warn(f"{error}\nThe run's curves begin anew.")
                return
            history.extend(self._journal.curves())
            self._journal = Journal(history)

    def _write(self, save: Callable[[], None]) -> None:
        save()
        self._note_late()

    def _note_late(self) -> None:
        while self._journal.late:
            if not self._leads:
                self._journal.late.clear()
            self._saver.note_late(self._journal.late)
        if self._mirror and self._leads:
            self._mirror.notify()

    def _wait_for_mirror(self) -> None:
        # An evaluator that only reads must not become the mirror's second writer.
        if self._mirror and self._leads and (self._has_saved or self._has_looped):
            self._mirror.catch_up()

    def _start_late_notes(self) -> None:
        """A job in flight does this itself when it ends."""
        if self._journal.late and not (self._background.busy or self._background.failed):
            self._background.start(self._note_late)

    def _finish_background(self) -> None:
        try:
            self._background.wait()
        except Exception:
            self._forget_failed_save()
            raise

    def _forget_failed_save(self) -> None:
        self._journal.saved_step = self._saver.parent.step if self._saver.parent else -1

    def _catalog(self) -> Catalog:
        wait_for_saves(self._storage)
        self._start_late_notes()
        return read_catalog(self._storage)
