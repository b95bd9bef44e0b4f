"""How much a save matters, and what follows when it fails."""

import enum
import time
from typing import Protocol

from tensorkeep.errors import CheckpointError, ConflictError, DamagedError
from tensorkeep.team.team import SilentRankError

_PAUSE = 2.0
"""The seconds between a failure and the second attempt, for a fault that is over in a moment."""


class Need(enum.IntEnum):
    PERIODIC = 0
    """A save of a later step would do as well."""
    MILESTONE = 1
    """Its copy is never put off, so it cannot be spoiled. But training may go on without it under `retry_for`."""
    REQUIRED = 2
    """No later save can stand in for it, as for a new best, a pinned one or the last."""
    FINAL = 3
    """The process is about to end, so it blocks, and does nothing that can wait."""


class Sequel(enum.Enum):
    RETRY = enum.auto()
    GO_ON = enum.auto()
    """Train on until the next save is due."""
    SAVE_NEXT_STEP = enum.auto()
    RAISE = enum.auto()


class SpoiledSaveError(CheckpointError):
    """Tensors changed before an overlapped save had copied them."""


def is_final(error: BaseException) -> bool:
    """Whether no other attempt or later save could do better."""
    return isinstance(error, (ConflictError, DamagedError, SilentRankError)) or not isinstance(error, Exception)


def after_failure(need: Need, error: BaseException, *, can_repeat: bool, seconds_left: float) -> Sequel:
    """`can_repeat` says that the save still has its bytes. `seconds_left` is what remains of `retry_for`."""
    if is_final(error):
        return Sequel.RAISE
    is_spoiled, is_replaceable = isinstance(error, SpoiledSaveError), need < Need.REQUIRED
    if is_replaceable and seconds_left and not is_spoiled:
        return Sequel.GO_ON
    if can_repeat and not is_spoiled:
        return Sequel.RETRY
    return Sequel.SAVE_NEXT_STEP if is_replaceable else Sequel.RAISE


class Clock(Protocol):
    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


class Outage:
    """Keeps the time for which saves have been failing."""

    def __init__(self, retry_for: float | None, clock: Clock = time) -> None:
        self._retry_for, self._clock = retry_for or 0.0, clock
        self._began: float | None = None

    def seconds_left(self, failed_at: float) -> float:
        """For how much longer training may go on without a save, now that another has failed."""
        if self._began is None:
            self._began = failed_at
        return max(0.0, self._began + self._retry_for - self._clock.monotonic())

    def pause_after(self, failed_at: float) -> None:
        self._clock.sleep(max(0.0, failed_at + _PAUSE - self._clock.monotonic()))

    def end(self) -> None:
        self._began = None
