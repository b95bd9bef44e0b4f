"""The training thread's half of a resume and of a save."""

import functools
import logging
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.pending import wait_for_saves
from tensorkeep.catalog.record import Record, store_metrics
from tensorkeep.errors import CheckpointError, ConflictError, DamagedError, choices, warn
from tensorkeep.run import mistakes
from tensorkeep.run.background import Background
from tensorkeep.run.journal import Journal
from tensorkeep.run.parts import add_history, capture
from tensorkeep.run.ranks import Ranks, connect
from tensorkeep.run.recovery import Recovery
from tensorkeep.run.resuming import Resumption
from tensorkeep.run.saver import Saver
from tensorkeep.sources.checkpoint import Checkpoint
from tensorkeep.sources.history import Curves, History, add_late_metrics, run_curves, stored_history
from tensorkeep.sources.resolve import read_catalog
from tensorkeep.sources.stored import InRun
from tensorkeep.state.tracking import check_trackable
from tensorkeep.values.collector import collector_paused
from tensorkeep.values.settings import config_change
from tensorkeep.values.snapshot import Snapshots
from tensorkeep.writing.team import from_leader

logger = logging.getLogger("tensorkeep")


class Foreground:
    """Knows what is tracked and logged, which checkpoint the next save continues, and what is in flight."""

    def __init__(self, saver: Saver, group: Any, timeout: float) -> None:
        self.saver, self.storage = saver, saver.writer.storage
        self.background, self.journal = Background(self.storage), Journal()
        self.parts: dict[str, Any] = {}
        self.resumed_from: Checkpoint | None = None
        self.has_resumed = self.has_saved = False
        self._group, self._timeout, self._snapshots = group, timeout, Snapshots()
        self._connected: Ranks | None = None
        self._partly_filled = False
        self._resumed_parts: list[str] = []
        """The live objects that the resumed checkpoint has, until the first save after it."""
        self._attached = False
        """Whether it is known which checkpoint the next save continues."""

    @property
    def ranks(self) -> Ranks:
        """Connects at the first collective call, since a Run may be made before the process group."""
        self._connected = self._connected or connect(self._group, self._timeout)
        return self._connected

    @property
    def leads(self) -> bool:
        return self._connected is None or self._connected.training.rank == 0

    def track(self, parts: Mapping[str, Any]) -> None:
        check_trackable(parts)
        stored = self.resumed_from.parts if self.resumed_from else ()
        if late := [name for name in stored if name in parts and name not in self.parts]:
            warn(f"{choices(late)} is tracked after the resume, so it was not restored. Call track first.")
        self.parts.update(parts)

    def resume(self, at: str | None, missing_ok: Collection[str]) -> tuple[int, list[Warning]]:
        """The step, and warnings for the caller to issue once it is consistent, since they may be made to raise."""
        self.wait()
        wait_for_saves(self.storage)
        saver, team = self.saver, self.ranks.training
        if team.rank == 0:
            saver.provenance.start()
        committer = saver.writer.committer
        recovery = Recovery(saver.mirror.storage, saver.writer) if saver.mirror else None
        resumption = Resumption(committer, team, self.parts, missing_ok, self._timeout, recovery)
        try:
            opened = resumption.run(at)
        except BaseException:
            self._partly_filled |= bool(resumption.partly_filled)
            self._attached = False
            raise
        self.has_resumed, self._attached, self._partly_filled = True, True, False
        saver.continue_from(opened.entry.record if opened else None)
        saver.writer.start_from_restore(opened.fetcher.verified if opened else ())
        self.resumed_from = Checkpoint._of(opened.afresh()) if opened else None
        self._resumed_parts = mistakes.live_parts(opened.tree) if opened else []
        if opened is None:
            return 0, []
        step = opened.entry.record.step
        self.journal = Journal(resumption.history, step)
        logger.info("Resumed %s at step %d.", opened.source, step)
        return step, config_change(resumption.config, saver.config, opened.source) + resumption.warnings

    @collector_paused()
    def save(
        self,
        step: int,
        state: Mapping[str, Any] | None,
        metrics: Mapping[str, float],
        pin: str | None,
        *,
        block: bool,
        full: bool,
    ) -> None:
        self.finish_background()
        self._check_may_save(step, state)
        draft = capture(self.parts, state)
        scores, history = self.journal.for_save(step, metrics)
        add_history(draft, history if self.leads else None)
        summary = Record(step=step, time=time.time(), metrics=store_metrics(scores), pin=pin)
        if not block:
            draft = self._snapshots.freeze(draft)
        save = functools.partial(self.saver.save, draft, summary, self.ranks.saving, self.journal.late, full=full)
        self.saver.expect(step, scores)
        self.journal.saved_step, self.has_saved = step, True
        if not block:
            self.background.start(functools.partial(self._write, save))
            return
        try:
            self._write(save)
        except BaseException:
            self._forget_failed_save()
            raise

    def history(self) -> Curves:
        history = History()
        if not self._attached:
            history.extend(run_curves(self.catalog()))
        elif self.saver.parent:
            add_late_metrics(history, Catalog(self.storage).refresh(), self.saver.parent)
        history.extend(self.journal.curves())
        return history.curves()

    def catalog(self) -> Catalog:
        """With all that this process has saved and scored."""
        wait_for_saves(self.storage)
        self.start_late_notes()
        return read_catalog(self.storage)

    def start_late_notes(self) -> None:
        """A job in flight does this itself when it ends."""
        if self.journal.late and not (self.background.busy or self.background.failed):
            self.background.start(self._note_late)

    def finish_background(self) -> None:
        try:
            self.background.wait()
        except Exception:
            self._forget_failed_save()
            raise

    def wait(self) -> None:
        self.finish_background()
        self.start_late_notes()
        self.finish_background()

    def release_memory(self) -> None:
        self._snapshots.release()

    def _check_may_save(self, step: int, state: Mapping[str, Any] | None) -> None:
        place = self.storage.location
        if self._partly_filled:
            raise CheckpointError(
                f"A resume of {place} failed halfway and left the objects partly filled. Resume again."
            )
        if not self._attached:
            self._attach()
        if step < (reached := self.saver.parent.step if self.saver.parent else 0):
            raise ConflictError(
                f"Cannot save step {step}: {place} is at step {reached}. Call resume() to go on from there, "
                "resume(at=STEP) to roll back, or choose another folder to start anew."
            )
        names = [*self.parts, *(state or ())]
        unknown = [name for name in self.saver.policy.thin_to or () if name not in names]
        if unknown and not self.has_saved:
            raise ValueError(f"thin_to names {choices(unknown)}, but the parts are {choices(names)}.")
        before, self._resumed_parts = self._resumed_parts, []
        if self.resumed_from:
            mistakes.warn_of_dropped(before, names, self.resumed_from.source)
        if self.parts and self.saver.parent and not (self.has_resumed or self.has_saved):
            warn(
                f"{place} is at step {reached} and was not resumed, so this save continues it with whatever the "
                "tracked objects hold. Call resume() first, or choose another folder."
            )

    def _attach(self) -> None:
        """A save without a resume continues the latest checkpoint."""
        wait_for_saves(self.storage)
        latest = from_leader(self.ranks.training, lambda: self.saver.writer.committer.take_over().entries()[-1:])
        self.saver.continue_from(latest[0].record if latest else None)
        self._attached = True
        if latest and not self.has_saved and not self.has_resumed:
            try:
                history = stored_history(InRun(self.storage, latest[0]))
            except DamagedError as error:
                warn(f"{error}\nThe run's curves begin anew.")
                return
            history.extend(self.journal.curves())
            self.journal = Journal(history)

    def _write(self, save: Callable[[], None]) -> None:
        save()
        self._note_late()

    def _note_late(self) -> None:
        while self.journal.late:
            if not self.leads:
                self.journal.late.clear()
            self.saver.note_late(self.journal.late)
        if self.saver.mirror and self.leads:
            self.saver.mirror.notify()

    def _forget_failed_save(self) -> None:
        self.journal.saved_step = self.saver.parent.step if self.saver.parent else -1
