"""`Engine`: saves into a run and restores from it, for `Run` and for every framework.

Its clients say when to save and what to keep.
"""

import contextlib
import logging
import signal
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import msgspec

from tensorkeep.blocks.payload import Draft
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.in_flight import wait_for_saves
from tensorkeep.catalog.metrics import checked_metrics
from tensorkeep.catalog.prune import prune
from tensorkeep.catalog.select import ranked
from tensorkeep.errors import CheckpointError, ConflictError, Preempted, choices, warn
from tensorkeep.format.notes import Entry
from tensorkeep.format.record import ABOUT_PART, Policy, Record, store_metrics
from tensorkeep.run import saving
from tensorkeep.run.background import Background
from tensorkeep.run.best import Standings
from tensorkeep.run.fallback import Fallback, on_all_ranks
from tensorkeep.run.journal import Journal
from tensorkeep.run.mirror import Mirror
from tensorkeep.run.options import Options
from tensorkeep.run.parts import about_part, capture, live_parts, with_history, with_part
from tensorkeep.run.provenance import Provenance
from tensorkeep.run.ranks import Ranks, connect
from tensorkeep.run.recovery import Recovery
from tensorkeep.run.restoring import Restoration
from tensorkeep.run.signals import SignalWatch
from tensorkeep.run.usage import warn_of_dropped_parts, warn_of_missing_resume
from tensorkeep.sources.checkpoint import Checkpoint
from tensorkeep.sources.history import Curves, History, add_late_metrics, run_curves
from tensorkeep.sources.resolve import read_catalog
from tensorkeep.sources.stored import InRun
from tensorkeep.state.lenient import LenientCapture
from tensorkeep.state.tracking import check_part_names
from tensorkeep.storage.failures import DiskFullError
from tensorkeep.storage.locations import Location, open_storage
from tensorkeep.tensors.snapshot import SnapshotBuffer
from tensorkeep.values.collector import collector_paused
from tensorkeep.values.settings import config_change
from tensorkeep.writing.team import Team, from_leader
from tensorkeep.writing.writer import Writer

logger = logging.getLogger("tensorkeep")

Result = TypeVar("Result")


@dataclass
class EngineState:
    """The training thread changes this only while no save is in flight, except for the fields that say otherwise."""

    policy: Policy
    """That of the options, with the run's stored `best` if they name none."""
    standings: Standings
    is_attached: bool = False
    """Whether `parent` is known."""
    parent: Record | None = None
    """The checkpoint that the next save continues."""
    first_parent: Record | None = None
    """The checkpoint from which this process went on, whether or not it restored it."""
    resumed_from: Checkpoint | None = None
    resumed_parts: Sequence[str] = ()
    """The live objects that the resumed checkpoint has, until the first save after it."""
    is_partly_filled: bool = False
    """A restore has changed some of the live objects and then failed."""
    has_resumed: bool = False
    has_saved: bool = False
    has_trained: bool = False
    step: int = 0
    """The last step that was resumed, saved or ended. It belongs to the training thread."""
    saved_step: int = -1
    """The step of the last save that has not failed. It belongs to the training thread."""


class StepEnd(NamedTuple):
    """What any of the ranks wants at the end of a step."""

    save_is_due: bool
    stopping: bool
    signal: int


class Engine:
    """Making one writes nothing. On many ranks, `restore`, `first_sound`, `save` and `agree_on_step` are collective."""

    def __init__(self, location: Location, options: Options) -> None:
        self.options = options
        self.storage = open_storage(location, options.timeout)
        self.state = EngineState(options.policy, Standings(options.policy))
        self.journal = Journal()
        self.signals = SignalWatch(options.signals)
        self._writer = Writer(self.storage, compress=options.compress)
        self._mirror = None if options.mirror is None else Mirror(self.storage, options.mirror, options.timeout)
        self._background = Background(self.storage)
        self._buffer, self._spare_buffer = SnapshotBuffer(), SnapshotBuffer()
        self._late_metrics: saving.LateMetrics = deque()
        self._provenance = Provenance()
        self._ranks: Ranks | None = None

    @property
    def ranks(self) -> Ranks:
        """They connect at the first collective call, since an engine may be made before the process group."""
        if self._ranks is None:
            self._ranks = connect(self.options.group, self.options.timeout)
        return self._ranks

    @property
    def leads(self) -> bool:
        return self._ranks is None or self._ranks.training.rank == 0

    @property
    def is_saving(self) -> bool:
        return self._background.busy

    # Restoring

    def restore(self, parts: Mapping[str, Any], at: str | None = None, missing_ok: Collection[str] = ()) -> int:
        """Restore live objects from the first sound checkpoint, or from `at`. Returns the step, 0 for a new run."""
        state, fallback = self.state, self._fallback(at)
        if self.leads:
            self._provenance.start()
        restoration = Restoration(self.ranks.training, parts, missing_ok)
        try:
            with restoration.admitting_changes():
                restored = fallback.search(restoration.attempt)
        except BaseException:
            state.is_partly_filled |= bool(restoration.partly_filled)
            state.is_attached = False
            raise
        state.has_resumed, state.is_partly_filled = True, False
        if restored is None:
            self._continue_from(None)
            self._writer.start_from_restore(())
            state.resumed_from, state.resumed_parts, state.step = None, (), 0
            return 0
        opened = restored.opened
        self._continue_from(opened.entry.record)
        self._writer.start_from_restore(opened.fetcher.verified)
        state.resumed_from, state.resumed_parts = Checkpoint._of(opened.afresh()), live_parts(opened.tree)
        state.step = state.saved_step = opened.entry.record.step
        self.journal = Journal(restored.history, state.step)
        logger.info("Resumed %s at step %d.", opened.source, state.step)
        # These come last, since the user may have made warnings raise.
        for warning in config_change(restored.config, self.options.config, opened.source):
            warn(warning)
        for warning in fallback.warnings + restored.plan.warnings:
            warn(warning)
        return state.step

    def first_sound(
        self, read: Callable[[Checkpoint], Result], among: Callable[[Checkpoint], bool] = lambda _: True
    ) -> Result | None:
        """Call `read` on each checkpoint in the order of a resume, until one raises no `DamagedError`."""

        def attempt(opened: InRun) -> Result:
            return on_all_ranks(self.ranks.training, partial(read, Checkpoint._of(opened)))

        return self._fallback(None, lambda entry: among(self._checkpoint(entry))).search(attempt)

    # Saving

    @collector_paused()
    def save(
        self,
        step: int,
        parts: Mapping[str, Any],
        *,
        extra: Mapping[str, Any] | None = None,
        metrics: Mapping[str, float] | None = None,
        pin: str | None = None,
        block: bool = False,
        full: bool = False,
    ) -> None:
        """Save live objects and the `extra` values, with the global generators and the curves."""
        self._finish_background()
        self._check_may_save(step, parts, extra)
        draft = capture(parts, extra)
        scores, history = self.journal.for_save(step, metrics or {})
        draft = with_history(draft, history if self.leads else None)
        if not block:
            draft = self._buffer.freeze(draft)
        summary = Record(step=step, time=time.time(), metrics=store_metrics(scores), pin=pin)
        write = partial(self._write, draft, summary, self.ranks.saving, full)
        state = self.state
        state.standings = state.standings.including(step, scores)
        state.saved_step, state.has_saved = step, True
        if block:
            with self._noting_failure():
                write()
        else:
            self._background.submit(write)
        state.step = max(state.step, step)

    def save_values(self, step: int, parts: Mapping[str, Any], *, pin: str, overtake: bool = False) -> None:
        """Save a checkpoint that a framework has put together, in the background, and add nothing to it.

        With `overtake`, it does not wait for the save in flight. There is only one spare buffer for that.
        """
        check_part_names(parts)
        if not overtake:
            self._finish_background()
        if not self.state.is_attached:
            self._attach()
        buffer = self._spare_buffer if overtake else self._buffer
        draft = buffer.freeze(LenientCapture().draft(dict(parts)))
        self.state.has_saved = True
        summary = Record(step=step, time=time.time(), pin=pin)
        self._background.submit(partial(self._write, draft, summary, self.ranks.saving, False))

    def after_saves(self, job: Callable[[], None]) -> None:
        """Do this in the background once the saves so far are durable. It is not done if one of them fails."""
        self._background.submit(job)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if step <= self.state.saved_step and self.leads:
            self._late_metrics.append((step, checked_metrics(values)))
            self._background.submit(self._write_late_metrics)
        self.journal.log(step, values)

    def tidy(self, at_most: int | None = None) -> None:
        """Prune now, without a save. With `at_most`, the best and the pinned checkpoints count towards that number."""
        self.wait()
        if self._writer.committer.catalog.refresh().entries():
            self._tidy(at_most)

    def wait(self) -> None:
        """Wait until every save is durable, and raise the error of one that failed."""
        self._finish_background()
        if self._late_metrics:  # Their job was dropped after an earlier failure.
            self._background.submit(self._write_late_metrics)
            self._finish_background()

    def detach(self) -> None:
        """Let another writer have the run. The next save continues whatever is the latest checkpoint by then."""
        self.state.is_attached = False

    def close(self) -> None:
        """Wait, for the mirror too, and give back the memory and the signal handlers. The engine can be used again."""
        try:
            self.wait()
            self._wait_for_mirror()
        finally:
            self._buffer.release()
            self._spare_buffer.release()
            self.signals.stop()

    # The end of a step

    def start_training(self) -> None:
        """From now on, a signal waits for the end of the step."""
        self.state.has_trained = True
        self.signals.start()

    def agree_on_step(self, step: int, *, save_is_due: bool, stopping: bool) -> StepEnd:
        """This is also where the failure of a background save is raised, on all ranks at once."""
        opinion = [save_is_due, stopping, self.signals.received, self._background.failed, step, -step]
        due, stop, received, failed, highest, negated_lowest = self.ranks.maximum(list(map(int, opinion)))
        if highest != -negated_lowest:
            raise CheckpointError(
                f"The ranks are ending different steps, {-negated_lowest} and {highest}. "
                "Every rank must end every step."
            )
        if failed:
            self._finish_background()
        return StepEnd(bool(due), bool(stop), received)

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
            self.signals.stop(honoured=True)
        if received == signal.SIGINT:
            raise KeyboardInterrupt
        raise Preempted(received, self.state.step)

    # Looking at the run

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first, with all that this process has saved and scored."""
        return [self._checkpoint(entry) for entry in read_catalog(self.storage).entries()]

    def best(self) -> Checkpoint | None:
        catalog = read_catalog(self.storage)
        ranking = ranked(catalog.entries(), self.state.policy.best or catalog.policy().best)
        return self._checkpoint(ranking[0]) if ranking else None

    def mirrored(self) -> Checkpoint | None:
        if self._mirror is None:
            return None
        entries = Catalog(self._mirror.storage).refresh().entries()
        return Checkpoint._of(InRun(self._mirror.storage, entries[-1])) if entries else None

    def curves(self) -> Curves:
        history = History()
        if not self.state.is_attached:
            history.extend(run_curves(read_catalog(self.storage)))
        elif self.state.parent:
            add_late_metrics(history, Catalog(self.storage).refresh(), self.state.parent)
        history.extend(self.journal.curves())
        return history.curves()

    # On the training thread

    def _checkpoint(self, entry: Entry) -> Checkpoint:
        return Checkpoint._of(InRun(self.storage, entry))

    def _fallback(self, at: str | None, among: Callable[[Entry], bool] = lambda _: True) -> Fallback:
        self.wait()
        wait_for_saves(self.storage)
        recovery = Recovery(self._mirror.storage, self._writer) if self._mirror else None
        return Fallback(self._writer.committer, recovery, self.ranks.training, at, among, self.options.timeout)

    def _attach(self) -> Entry | None:
        """A save without a resume continues the latest checkpoint, which this returns."""
        wait_for_saves(self.storage)
        latest = from_leader(self.ranks.training, lambda: self._writer.committer.take_over().latest())
        self._continue_from(latest.record if latest else None)
        return latest

    def _continue_from(self, parent: Record | None) -> None:
        state, catalog = self.state, self._writer.committer.catalog
        state.is_attached, state.parent, state.first_parent = True, parent, parent
        stored = catalog.policy()
        # A restart that forgets `best=` must not cost the best checkpoint.
        if state.policy.best is None and stored.best:
            state.policy = msgspec.structs.replace(state.policy, best=stored.best, keep_best=stored.keep_best)
        state.standings = Standings.of(state.policy, catalog.entries_up_to(parent))

    def _check_may_save(self, step: int, parts: Mapping[str, Any], extra: Mapping[str, Any] | None) -> None:
        state, place = self.state, self.storage.location
        if state.is_partly_filled:
            raise CheckpointError(
                f"A resume of {place} failed halfway and left the objects partly filled. Resume again."
            )
        is_first = not (state.has_resumed or state.has_saved)
        if not state.is_attached:
            latest = self._attach()
            if latest and is_first:
                self.journal = self.journal.after(InRun(self.storage, latest))
        if state.parent and step < state.parent.step:
            raise ConflictError(
                f"Cannot save step {step}: {place} is at step {state.parent.step}. Call resume() to go on from there, "
                "resume(at=STEP) to roll back, or choose another folder to start anew."
            )
        names = [*parts, *(extra or ())]
        unknown = [name for name in state.policy.thin_to or () if name not in names]
        if unknown and not state.has_saved:
            raise ValueError(f"thin_to names {choices(unknown)}, but the parts are {choices(names)}.")
        resumed_parts, state.resumed_parts = state.resumed_parts, ()
        if state.resumed_from:
            warn_of_dropped_parts(resumed_parts, names, state.resumed_from.source)
        if parts and state.parent and is_first:
            warn_of_missing_resume(place, state.parent.step)

    def _finish_background(self) -> None:
        with self._noting_failure():
            self._background.wait()

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if not self._background.busy:  # Otherwise only the waiting was interrupted.
                self.state.saved_step = self.state.parent.step if self.state.parent else -1
            raise

    def _wait_for_mirror(self) -> None:
        # An evaluator that only reads must not become the mirror's second writer.
        if self._mirror and self.leads and (self.state.has_saved or self.state.has_trained):
            self._mirror.catch_up()

    # On the thread that saves

    def _write(self, draft: Draft, summary: Record, team: Team, full: bool) -> None:
        state, base = self.state, None
        if self.options.base is not None and state.parent is None:
            base = saving.find_base(team, self.options.base, self.storage.location)
        about = None
        if team.rank == 0:
            about = about_part(self.options.config, self._provenance.node(team.size), state.parent, state.first_parent)
        summary = msgspec.structs.replace(summary, policy=state.policy)
        write = partial(self._writer.write, parent=state.parent, team=team, base=base)
        draft = with_part(draft, ABOUT_PART, Draft(about, {}))
        try:
            state.parent = write(draft, summary, full=full)
        except DiskFullError as error:
            thinned = saving.thinned(draft, state.policy)
            if thinned is None:
                raise
            state.parent = write(thinned, msgspec.structs.replace(summary, thinned=True))
            raise saving.only_some_fitted(error, self.storage, state.parent) from error
        from_leader(team, self._tidy)

    def _tidy(self, at_most: int | None = None) -> None:
        state, catalog = self.state, self._writer.committer.catalog
        try:
            self._note_late_metrics()
            if state.policy.keep_last is not None or state.policy.thin_to or catalog.refresh().removed:
                prune(catalog, state.policy, self._mirror.in_use if self._mirror else (), at_most)
        except OSError as error:
            raise CheckpointError(
                f"The checkpoint is saved, but {self.storage.location} could not be pruned: {error}"
            ) from error
        state.standings = Standings.of(state.policy, catalog.entries())
        self._notify_mirror()

    def _write_late_metrics(self) -> None:
        if self._late_metrics:
            self._note_late_metrics()
            self._notify_mirror()

    def _note_late_metrics(self) -> None:
        noted = saving.note_late_metrics(self._writer.committer.catalog, self.state.parent, self._late_metrics)
        for step, values in noted.items():
            self.state.standings = self.state.standings.including(step, values)

    def _notify_mirror(self) -> None:
        if self._mirror:
            self._mirror.notify()
