"""`Engine`: saves into a run and restores from it, for `Run` and for every framework.

Its clients say when to save and what to keep. The code here runs on the training thread, and `saver.py` has what a
background save does on its own thread. A method that is "collective" must be called by every rank.
"""

import contextlib
import logging
import signal
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

from tensorkeep.catalog.in_flight import wait_for_saves
from tensorkeep.catalog.lock import Hold, lock_for_saving, lock_run
from tensorkeep.catalog.metrics import checked_metrics
from tensorkeep.errors import CheckpointError, Preempted, StateWarning, warn
from tensorkeep.format.notes import Entry
from tensorkeep.format.record import Record
from tensorkeep.integrations.kit import with_label
from tensorkeep.job.options import Options
from tensorkeep.resuming.branches import Branch, BranchRestoration, require_own_mirror
from tensorkeep.resuming.choice import Fallback, as_saved_by_this_rank
from tensorkeep.resuming.occupied import require_not_behind, require_vacant
from tensorkeep.resuming.resume import Restoration, Restored
from tensorkeep.run import listing
from tensorkeep.run.breaks import changed_config, changed_config_without_resume, missing_resume
from tensorkeep.run.save_checks import (
    require_named_parts,
    require_no_step_back,
    require_not_partly_filled,
    review_parts,
)
from tensorkeep.run.saver import SaveJob, Saver
from tensorkeep.run.schedule import StepEnd, agree_on_step_end
from tensorkeep.run.signals import SignalWatch
from tensorkeep.run.state import EngineState
from tensorkeep.run.usage import announce_resume
from tensorkeep.saving.background import Background
from tensorkeep.saving.failure import Outage, may_be_temporary
from tensorkeep.saving.journal import Journal
from tensorkeep.saving.parts import (
    CostlyPart,
    ModelFolder,
    capture,
    keep_named_weights,
    place_uneven,
    user_parts,
    with_costly_states,
    with_history,
)
from tensorkeep.saving.snapshots.taking import LiveBytes, Snapshot, Snapshots, SpoiledSaveError, Terms, agree_on_terms
from tensorkeep.saving.standings import Standings
from tensorkeep.sources.checkpoint import Checkpoint
from tensorkeep.sources.history import Curves
from tensorkeep.sources.stored import InRun
from tensorkeep.state.audit import Audit
from tensorkeep.state.capture import Capture
from tensorkeep.state.lenient import LenientCapture
from tensorkeep.state.tracking import check_part_names
from tensorkeep.state.trainable import Trainable, notice_thawed
from tensorkeep.storage.locations import Location, open_storage
from tensorkeep.team.gloo import Ranks, connect, on_all_ranks
from tensorkeep.team.team import agree, from_leader
from tensorkeep.values.collector import collector_paused

__all__ = ["CostlyPart", "Engine"]

logger = logging.getLogger("tensorkeep")

Result = TypeVar("Result")


class Engine:
    """Making one writes nothing. On many ranks, `restore`, `first_sound`, `save` and `agree_on_step` are collective."""

    def __init__(self, location: Location, options: Options) -> None:
        self.options = options
        self.storage = open_storage(location, options.timeout)
        self.state = EngineState(options.policy, Standings(options.policy))
        self.journal = Journal()
        self.signals = SignalWatch(options.signals)
        self._outage = Outage(options.retry_for)
        self._saver = Saver(self.storage, options, self.state, self._outage)
        self._audit = Audit()
        self._background = Background(self.storage)
        self._snapshots = Snapshots(options)
        self._job: SaveJob | None = None
        """The background save whose outcome has not been looked at yet."""
        self._loop_lock: Hold | None = None
        self._ranks: Ranks | None = None

    @property
    def ranks(self) -> Ranks:
        """The ranks connect at the first collective call, since an engine may be made before the process group."""
        if self._ranks is None:
            self._ranks = connect(self.options.group, self.options.timeout)
        return self._ranks

    @property
    def leads(self) -> bool:
        """Whether this is rank 0. Until the ranks have connected, every process is."""
        return self._ranks is None or self._ranks.training.rank == 0

    @property
    def is_saving(self) -> bool:
        return self._background.busy

    # Restoring

    def restore(
        self,
        parts: Mapping[str, Any],
        at: str | None = None,
        missing_ok: Collection[str] = (),
        *,
        last_step: int | None = None,
        branch: Branch | None = None,
    ) -> int:
        """Restore live objects from the first sound checkpoint, or from `at`. Returns the step, 0 for a new run.

        `last_step` is the one that the training ends with, if that is known. A new run starts from the `branch`.
        """
        state, fallback = self.state, self._fallback(at)
        if branch and self._saver.mirror:
            from_leader(
                self.ranks.training, partial(require_own_mirror, branch, self.storage, self._saver.mirror.storage)
            )
        restoration = Restoration(self.ranks.training, parts, missing_ok)
        with self._noting_partial_restore(restoration):
            restored = fallback.search(restoration.attempt)
        if restored is None and branch:
            return self._start_branch(parts, branch, missing_ok, fallback.warnings)
        warnings = fallback.warnings
        if restored is None:
            warnings += from_leader(self.ranks.training, partial(require_vacant, self.storage))
        self._note_restore(parts, restored)
        if restored is None:
            self._continue_from(None)
            self._saver.writer.start_from_restore(())
            state.resumed_from, state.resumed_parts, state.step = None, {}, 0
        else:
            opened = restored.opened
            assert isinstance(opened, InRun)
            self._continue_from(opened.entry.record)
            self._saver.writer.start_from_restore(opened.fetcher.verified)
            state.resumed_from = Checkpoint._of(opened.afresh())
            state.resumed_parts = user_parts(opened.tree)
            state.step = state.saved_step = opened.entry.record.step
            self.journal = Journal(restored.history, state.step)
            if self.leads:
                announce_resume(opened.source, state.step, fallback.mirror_behind(opened.entry), last_step)
            changed = changed_config(restored.config, self.options.compared_config, opened.source)
            if changed:
                state.note_new_config()
            warnings = [*changed, *warnings, *restored.plan.warnings]
        # These come last, since the user may have made warnings raise.
        _warn_all(warnings)
        return state.step

    def first_sound(
        self,
        read: Callable[[Checkpoint], Result],
        among: Callable[[Checkpoint], bool] = lambda _: True,
        *,
        at: str | None = None,
        by_rank: bool = False,
    ) -> Result | None:
        """Call `read` on each checkpoint in the order of a resume, until one raises no `DamagedError`.

        `at` names the only one to try. With `by_rank`, each rank is given its own values of what differs between them.
        """

        def attempt(opened: InRun) -> Result:
            view = as_saved_by_this_rank(opened, self.ranks.training) if by_rank else opened
            return on_all_ranks(self.ranks.training, partial(read, Checkpoint._of(view)))

        fallback = self._fallback(at, lambda entry: among(listing.checkpoint_of(self.storage, entry)))
        result = fallback.search(attempt)
        _warn_all(fallback.warnings)
        return result

    # Saving

    @collector_paused()
    def save(
        self,
        step: int,
        parts: Mapping[str, Any],
        *,
        extra: Mapping[str, Any] | None = None,
        folder: ModelFolder | None = None,
        metrics: Mapping[str, float] | None = None,
        pin: str | None = None,
        block: bool = False,
        full: bool = False,
        is_last: bool = False,
        is_urgent: bool = False,
        own_scores: Collection[str] | None = None,
    ) -> None:
        """Save live objects and the `extra` values, with the global generators and the curves.

        `is_last` says that no later save can stand in for this one, so its failure is never passed over. `is_urgent`
        says that the process is about to end after a signal, so the save blocks. `own_scores` names the only values
        logged at this step that belong to these weights.
        """
        state = self.state
        try:
            self.finish_save()
        except CheckpointError:
            state.step = max(state.step, step)  # The caller has said that this step is done.
            raise
        with self._lock() as lock:
            self._check_may_save(step, parts, extra)
            state.step = max(state.step, step)
            if folder:
                keep_named_weights(self.ranks.training, parts, folder)
            team, encoder = self.ranks.training, Capture(for_resume=True)
            self._snapshots.divide_memory(team)
            with team.failing_together():
                draft = capture(with_costly_states(parts), extra, encoder, folder if self.leads else None)
                warnings = self._audit.review(encoder, parts, thorough=not state.has_saved)
                scores, history = self.journal.for_save(step, metrics or {}, own_scores)
                snapshot = Snapshot(with_history(draft, history if self.leads else None))
                is_replaceable = not (pin or extra or is_last or is_urgent or state.standings.would_rank(scores))
                must_hold = not is_replaceable or state.save_must_hold(step)
                if not (block or is_urgent):
                    snapshot = self._snapshots.take(
                        snapshot.draft, encoder, encoder.optimizers, may_defer=not must_hold
                    )
                terms = agree_on_terms(team, encoder, snapshot, must_hold=must_hold)
            job = SaveJob(
                place_uneven(team, encoder, snapshot.draft, terms.has_uneven),
                state.summary(step, scores, pin),
                full=full,
                is_urgent=is_urgent,
                is_replaceable=is_replaceable,
            )
            state.standings = state.standings.including(step, scores)
            state.note_save_begun(step)
            state.has_rehearsed = True
            if is_urgent:
                self._save_now(job)
            elif block:
                with self._noting_failure():
                    self._saver.run(job, self.ranks.saving)
            else:
                self._start(job, snapshot, terms, lock)
        _warn_all(warnings)

    def look_after_step(self, parts: Mapping[str, Any]) -> None:
        """Note the weights that are no longer frozen. The first call also gives the warnings that a save would give.

        That call is collective, since `state_dict` may be.
        """
        for part in parts.values():
            if isinstance(part, Trainable):
                notice_thawed(part)
        if not self.state.has_rehearsed:
            self.state.has_rehearsed = True
            _warn_all(self._audit.rehearse(parts))

    @collector_paused()
    def save_values(
        self,
        step: int,
        parts: Mapping[str, Any],
        *,
        pin: str,
        label: Mapping[str, Any],
        metrics: Mapping[str, float],
        is_replaceable: bool,
        then: Callable[[], None],
        optimizers: Sequence[Any] = (),
    ) -> None:
        """Save a checkpoint that a framework has put together, in the background, with the curves. Collective.

        The `label` is stored with it, and `label_of` gives it back. Rank 0 calls `then` once the checkpoint is durable,
        and the save fails if that does. Under `overlap`, the tensors of the `optimizers` are copied later.

        If a save of the same step is still in flight, this one does not wait for it. It shares that snapshot, and is
        written only if that save succeeds.
        """
        state = self.state
        check_part_names(parts)
        if not state.has_saved:
            require_named_parts(self.options, parts)
        team, encoder = self.ranks.training, LenientCapture()
        is_spoiled = self._snapshots.settle()
        in_flight = self._job if self.is_saving and step == state.saved_step and not is_spoiled else None
        with team.failing_together():
            draft = encoder.draft(dict(parts))
            frozen = self._snapshots.share(draft) if in_flight else None
            is_shared = agree(team, frozen is not None, all)
        if not is_shared:
            self.finish_save()
        with self._lock() as lock:
            if not state.is_attached:
                self._attach()
            self._snapshots.divide_memory(team)
            with team.failing_together():
                must_hold = not is_replaceable or state.save_must_hold(step)
                if frozen and is_shared:
                    snapshot = Snapshot(frozen)
                else:
                    snapshot = self._snapshots.take(draft, encoder, optimizers, may_defer=not must_hold)
                    self._snapshots.offer_for_sharing(snapshot)
                scores, history = self.journal.for_save(step, metrics)
                draft = with_label(with_history(snapshot.draft, history if self.leads else None), label)
                terms = agree_on_terms(team, encoder, snapshot, must_hold=must_hold)
            summary = state.summary(step, scores, pin)
            job = SaveJob(place_uneven(team, encoder, draft, terms.has_uneven), summary, is_replaceable=is_replaceable)
            job.follow_ups.append(partial(from_leader, self.ranks.saving, then))
            state.step = step
            state.note_save_begun(step)
            if in_flight and is_shared:
                in_flight.is_replaceable &= is_replaceable
                self.after_saves(partial(self._saver.run_and_unlock, job, self.ranks.saving, lock.again()))
            else:
                self._start(job, snapshot, terms, lock)
        _warn_all(self._audit.review_values(encoder))

    def go_on_from(self, checkpoint: Checkpoint) -> None:
        """The framework has restored this checkpoint of the run, so `save_values` continues it. Collective."""
        opened = checkpoint._opened
        assert isinstance(opened, InRun)
        self._attach()
        self._continue_from(opened.entry.record)
        self.state.step = self.state.saved_step = opened.entry.record.step
        self.journal = Journal(Journal().after(opened).history, self.state.step)

    def finish_save(self, *, is_last: bool = False) -> None:
        """Wait for the save in flight. If it has failed, try it once more, or go on without it under `retry_for`.

        With `is_last`, no later save will follow, so it is an error if the last one was dropped. Collective.
        """
        job, self._job = self._job, None
        if job is None:
            self._finish_background()
        else:
            job.is_replaceable &= not is_last
            self._finish_or_recover(job, self._wait_for_background)
            # A late score may have made the dropped save the best one, which only rank 0 knows.
            if self.state.owes_save and not from_leader(self.ranks.training, lambda: job.is_replaceable):
                self._require_no_dropped_save()
        if is_last:
            self._require_no_dropped_save()

    def note_break(self, warnings: Sequence[Warning]) -> None:
        """Give warnings from `breaks.py`. If there are any, the next save begins a new line."""
        self.state.is_break |= bool(warnings)
        _warn_all(warnings)

    def after_saves(self, job: Callable[[], None]) -> None:
        """Do this in the background once the saves so far are durable. It is not done unless they succeed."""
        if self._job:  # As a follow-up, it is also done if only a second attempt succeeds.
            self._job.follow_ups.append(job)
            job = self._job.run_follow_ups
        self._background.submit(job)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        """Add to the curves, and to the step's checkpoint if it has been saved already."""
        self.score_saved_step(step, values)
        self.journal.log(step, values)

    def score_saved_step(self, step: int, values: Mapping[str, Any]) -> None:
        """If the step has been saved, its checkpoint gets the values in the background."""
        if step <= self.state.saved_step and self.leads:
            self._saver.late_metrics.append((step, checked_metrics(values)))
            if self._job and self._job.summary.step == step and self.state.standings.would_rank(values):
                self._job.is_replaceable = False
            self._background.submit(self._saver.try_late_metrics)

    def tidy(self) -> None:
        """Prune now, without a save."""
        self.wait()
        if self._saver.catalog.refresh().entries():
            self._saver.tidy()

    def wait(self) -> None:
        """Wait until every save is durable, and raise the error of one that failed. This is not collective."""
        self._finish_background()
        tolerated, self._outage.tolerated = self._outage.tolerated, None
        if tolerated:
            self.state.dropped_step = None
            raise tolerated
        self._saver.write_late_metrics()
        self._saver.tidy_if_put_off()

    def detach(self) -> None:
        """Let another writer have the run. The next save continues whatever is the latest checkpoint by then."""
        self.state.is_attached = False

    def close(self) -> None:
        """Wait, for the mirror too, and give back memory, lock and signal handlers. The engine can be used again."""
        try:
            self.wait()
            self._wait_for_mirror()
            self._require_no_dropped_save()
            if self._saver.fetch_from_mirror():
                self._saver.tidy()
                self._wait_for_mirror()
            self._saver.sweep_spared_files()
        finally:
            self._snapshots.release()
            self._saver.writer.kept_bases.release()
            self.stop_training()

    # The loop

    def require_no_other_job(self) -> None:
        """Raise if another process has the run's lock. This writes nothing. Collective."""
        from_leader(self.ranks.training, lambda: lock_run(self.storage, create=False).release())

    def start_training(self) -> None:
        """From now on, no other job may save into the run, and a signal waits for the end of the step."""
        if self._loop_lock is None:
            self._loop_lock = self._lock()
        self.state.has_trained = True
        self.signals.start()

    def stop_training(self, *, honoured: bool = False) -> None:
        """`honoured` says that the training ends because of the signal that was received."""
        lock, self._loop_lock = self._loop_lock, None
        if lock:
            lock.release()
        self.signals.stop(honoured=honoured)

    def agree_on_step(self, step: int, *, save_is_due: bool, stopping: bool) -> StepEnd:
        """Tell all ranks what any of them wants at the end of a step, and deal with a failed background save."""
        has_failed = self._snapshots.settle() or self._background.failed or self.state.owes_save
        agreed = agree_on_step_end(self.ranks, step, StepEnd(save_is_due, stopping, self.signals.received, has_failed))
        if agreed.save_has_failed:
            self.finish_save()
        return agreed._replace(save_is_due=True) if self.state.owes_save else agreed

    def exit_for(self, received: int) -> NoReturn:
        """End the training after a signal, once the last step is saved."""
        self.wait()
        logger.warning(
            "%s: step %d is saved in %s.", signal.Signals(received).name, self.state.step, self.storage.location
        )
        try:
            # The other ranks wait too, since a launcher ends all ranks when one of them exits.
            from_leader(self.ranks.training, self._wait_for_mirror)
        finally:
            self.stop_training(honoured=True)
        if received == signal.SIGINT:
            raise KeyboardInterrupt
        raise Preempted(received, self.state.step)

    # Looking at the run

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first, with all that this process has saved and scored."""
        return listing.checkpoints(self.storage)

    def latest(self) -> Checkpoint | None:
        return listing.latest_checkpoint(self.storage)

    def best(self) -> Checkpoint | None:
        return listing.best_checkpoint(self.storage, self.state.policy.best)

    def mirrored(self) -> Checkpoint | None:
        return listing.latest_so_far(self._saver.mirror.storage) if self._saver.mirror else None

    def curves(self) -> Curves:
        return listing.curves(self.storage, self.state, self.journal)

    # The steps of a restore

    @contextlib.contextmanager
    def _noting_partial_restore(self, restoration: Restoration) -> Iterator[None]:
        try:
            with restoration.reporting_changes():
                yield
        except BaseException:
            self.state.is_partly_filled |= bool(restoration.partly_filled)
            self.state.is_attached = False
            raise

    def _note_restore(self, parts: Mapping[str, Any], restored: Restored | None) -> None:
        self.state.note_resume(restored.started_from if restored else None)
        if self.leads:  # Git starts only now, so that it does not slow the reading down.
            self._saver.provenance.start()
        self._audit.begin(parts, has_resumed=restored is not None)

    def _start_branch(
        self, parts: Mapping[str, Any], branch: Branch, missing_ok: Collection[str], warnings: list[Warning]
    ) -> int:
        restoration = BranchRestoration(self.ranks.training, parts, branch, missing_ok)
        with self._noting_partial_restore(restoration):
            restored = restoration.carry_out()
        state, step = self.state, restoration.first_step(restored)
        self._note_restore(parts, restored)
        self._continue_from(None)
        state.resumed_from, state.resumed_parts = Checkpoint._of(restored.opened.afresh()), {}
        state.step, self.journal = step, Journal(restored.history, step)
        self._saver.branch_source = state.resumed_from
        self.save(step, parts, block=True)  # The source may be gone by the time that this job is requeued.
        state.has_rehearsed = False
        if self.leads:
            logger.warning("Started %s from %s, at step %d.", self.storage.location, restored.opened.source, step)
        _warn_all([*warnings, *restored.plan.warnings])
        return step

    def _fallback(self, at: str | None, among: Callable[[Entry], bool] = lambda _: True) -> Fallback:
        self.wait()
        wait_for_saves(self.storage)
        committer, recovery = self._saver.writer.committer, self._saver.new_recovery()
        return Fallback(committer, recovery, self.ranks.training, at, among, self.options.timeout)

    # The steps of a save

    def _lock(self) -> Hold:
        """Rank 0 locks the run, and all ranks learn if it cannot be saved into. In a loop, that is settled already."""
        if self._loop_lock:
            return self._loop_lock.again()
        is_first_save = not self.state.has_saved
        return lock_for_saving(self.ranks.training, self._saver.catalog, check_for_lost_records=is_first_save)

    def _attach(self) -> Entry | None:
        """A save without a resume continues the latest checkpoint, which this returns."""
        wait_for_saves(self.storage)
        latest = from_leader(self.ranks.training, self._saver.take_over)
        self._continue_from(latest.record if latest else None)
        return latest

    def _continue_from(self, parent: Record | None) -> None:
        self.state.continue_from(parent, self._saver.catalog)

    def _check_may_save(self, step: int, parts: Mapping[str, Any], extra: Mapping[str, Any] | None) -> None:
        state, place = self.state, self.storage.location
        require_not_partly_filled(state, place)
        is_first = not (state.has_resumed or state.has_saved)
        changed, found = [], {}
        if not state.is_attached:
            latest = self._attach()
            if latest and is_first:
                opened = InRun(self.storage, latest)
                self.journal = self.journal.after(opened)
                changed = changed_config_without_resume(opened, self.options.compared_config)
                found = dict.fromkeys(latest.user_parts)
        if is_first and not state.parent:
            from_leader(self.ranks.training, partial(require_not_behind, self.storage, step))
        require_no_step_back(state, place, step)
        names = [*parts, *(extra if isinstance(extra, Mapping) else ())]
        warnings = review_parts(self.ranks.training, state, self.options, names)
        if parts and state.parent and is_first:
            warnings += missing_resume(place, state.parent.step)
        # A side script's save of some other values does not take the place of the training's.
        state.is_break |= agree(self.ranks.training, not found.keys() <= set(names), any) if found else False
        if changed:
            state.note_new_config()
        self.note_break(warnings)
        _warn_all(changed)

    def _start(self, job: SaveJob, snapshot: Snapshot, terms: Terms, lock: Hold) -> None:
        """Hand the job to the thread that saves, if the terms allow. Returns once the live objects may change."""
        if terms.must_hold or terms.is_partial:  # This rank may have put its copy off before the ranks agreed.
            self._snapshots.settle()
        if terms.must_hold and terms.is_partial:  # A second attempt would need the live bytes again.
            self._save_now(job)
            return
        if self.options.overlap:
            job.complete_snapshot = snapshot.complete
        if terms.is_partial:
            job.live_bytes = LiveBytes()
        self._job = job
        self._background.submit(partial(self._saver.run_and_unlock, job, self.ranks.saving, lock.again()))
        if job.live_bytes:
            job.live_bytes.wait()

    # Waiting for saves, and their failures

    def _save_now(self, job: SaveJob) -> None:
        """Save on this thread, with a second attempt if need be."""
        self._finish_or_recover(job, partial(self._saver.run, job, self.ranks.saving))

    def _finish_or_recover(self, job: SaveJob, finish: Callable[[], None]) -> None:
        """Call `finish`, which ends the job's first attempt. If that fails, go on without the save, or try again.

        A save fails on all ranks or on none, so they all take the same path here.
        """
        try:
            with self._noting_failure():
                finish()
            return
        except Exception as error:
            if not may_be_temporary(error):
                raise
            failure = error
        place, step = self.storage.location, job.summary.step
        seconds_left = from_leader(self.ranks.saving, lambda: self._outage.seconds_left if job.is_replaceable else 0)
        if seconds_left:
            self._outage.tolerated = failure
            message = f"Training goes on, for at most {seconds_left:.0f} s more unless a save succeeds"
        elif job.live_bytes and job.draft is not None:  # It needs live bytes, which have changed since.
            if not from_leader(self.ranks.saving, lambda: job.is_replaceable):
                raise failure
            self._outage.tolerated, self.state.dropped_step = failure, step
            message = "The state has moved on, so the next step is saved instead"
        else:
            self._outage.pause()
            with self._lock(), self._noting_failure():
                self._saver.run(job, self.ranks.saving)
            self.state.saved_step = step
            message = "A second attempt succeeded"
        if self.leads:
            logger.warning("The save of step %d to %s failed. %s. The cause: %s", step, place, message, failure)

    def _finish_background(self) -> None:
        """Wait without the other ranks, and so without a second attempt."""
        job, self._job = self._job, None
        with self._noting_failure():
            self._wait_for_background()
        if job and not job.is_replaceable:
            self._require_no_dropped_save()

    def _wait_for_background(self) -> None:
        self._snapshots.settle()
        step = self.state.saved_step
        try:
            self._background.wait()
        except SpoiledSaveError as error:
            self.state.note_save_lost()
            self.state.dropped_step = step
            warn(
                StateWarning(
                    f"The overlapped save of step {step} to {self.storage.location} was dropped, because {error}\n"
                    "The next save stands in for it, and these tensors are copied at once from now on."
                )
            )

    def _require_no_dropped_save(self) -> None:
        dropped, self.state.dropped_step = self.state.dropped_step, None
        if dropped is not None:
            raise CheckpointError(
                f"The save of step {dropped} to {self.storage.location} was dropped, and no later one can stand in for "
                "it. Call wait() before code that changes the weights between a save and the optimizer's next step."
            )

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if not self._background.busy:  # Otherwise only the waiting was interrupted.
                self.state.note_save_lost()
                self._outage.tolerated = None
            raise

    def _wait_for_mirror(self) -> None:
        # An evaluator that only reads must not become the mirror's second writer.
        if self._saver.mirror and self.leads and (self.state.has_saved or self.state.has_trained):
            self._saver.mirror.catch_up()


def _warn_all(warnings: Sequence[Warning]) -> None:
    for warning in warnings:
        warn(warning)
