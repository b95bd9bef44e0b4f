"""What an engine knows of its run and of the training."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.format.record import Policy, Record, store_metrics
from tensorkeep.format.tree import Node
from tensorkeep.run.schedule import passes_multiple
from tensorkeep.saving.standings import Standings
from tensorkeep.sources.checkpoint import Checkpoint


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
    since: int = 0
    before_new_config: list[str] = field(default_factory=list)
    """What the next record has in these fields, unless its parent has more to say."""
    resumed_from: Checkpoint | None = None
    started_from: Node = None
    """For the provenance: the source that the run was branched from."""
    resumed_parts: dict[str, bool] = field(default_factory=dict)
    """The parts of the resumed checkpoint, and whether each was a live object, until the first save after it."""
    is_partly_filled: bool = False
    """A restore has changed some of the live objects and then failed."""
    has_resumed: bool = False
    has_saved: bool = False
    has_trained: bool = False
    has_rehearsed: bool = False
    """A save of trained state, or its rehearsal, has given its warnings."""
    is_break: bool = False
    """The next save does not go on from the trained state, and so begins a line. It belongs to the training thread."""
    dropped_step: int | None = None
    """The step of the last save, if that was dropped. It belongs to the training thread."""
    step: int = 0
    """The last step that was resumed, saved or ended. It belongs to the training thread."""
    saved_step: int = -1
    """The step of the last save that has not failed. It belongs to the training thread."""

    @property
    def owes_save(self) -> bool:
        """Whether the last save was dropped. The next one is then due at once, and must not be dropped in turn."""
        return self.dropped_step is not None

    def is_milestone(self, step: int) -> bool:
        """Whether `keep_every` would keep a save of this step."""
        every = self.policy.keep_every
        before = max(0, min(self.saved_step, step - 1))
        return every is not None and passes_multiple(step, before, every)

    def save_must_hold(self, step: int) -> bool:
        """Whether a periodic save is a milestone, follows a break, or stands in for one that was dropped."""
        return self.is_milestone(step) or self.is_break or self.owes_save

    def continue_from(self, parent: Record | None, catalog: Catalog) -> None:
        """Attach to the run, so that the next save continues `parent`."""
        self.is_attached = True
        self.parent = self.first_parent = parent
        self.since, self.before_new_config = 0, []
        stored = catalog.policy()
        # `@best` keeps its meaning through a job that names no metric.
        if self.policy.best is None and stored.best:
            self.policy = msgspec.structs.replace(self.policy, best=stored.best, keep_best=stored.keep_best)
        self.standings = Standings.of(self.policy, catalog.entries_up_to(parent))

    def note_new_config(self) -> None:
        self.before_new_config = [self.parent.save_id] if self.parent else []

    def summary(self, step: int, metrics: Mapping[str, float], pin: str | None) -> Record:
        """The record of the save that is about to begin, as far as the training thread knows it."""
        if self.is_break and self.parent:
            self.since = self.parent.sequence + 1
        self.is_break = False
        return Record(
            step=step,
            time=time.time(),
            metrics=store_metrics(metrics),
            pin=pin,
            since=self.since,
            before_new_config=self.before_new_config,
            again=self.first_parent is not None and self.first_parent.step == step,
        )

    def note_resume(self, started_from: Node) -> None:
        self.has_resumed = True
        self.is_partly_filled = self.is_break = False
        self.dropped_step = None
        self.started_from = started_from

    def note_save_begun(self, step: int) -> None:
        self.has_saved = True
        self.saved_step = step
        self.dropped_step = None

    def note_save_lost(self) -> None:
        self.saved_step = self.parent.step if self.parent else -1
