"""What an engine knows of its run and of the training."""

from dataclasses import dataclass, field

from tensorkeep.format.record import Policy, Record
from tensorkeep.format.tree import Node
from tensorkeep.run.best import Standings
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
    before_break: list[str] = field(default_factory=list)
    """What the next record says of the checkpoints from before the most recent break."""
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
    """The next save does not go on from the trained state, or has another config. It belongs to the training thread."""
    dropped_step: int | None = None
    """The step of the last save, if that was dropped. It belongs to the training thread."""
    step: int = 0
    """The last step that was resumed, saved or ended. It belongs to the training thread."""
    saved_step: int = -1
    """The step of the last save that has not failed. It belongs to the training thread."""

    @property
    def owes_save(self) -> bool:
        """The next save is due at once, and is made the surest way."""
        return self.dropped_step is not None
