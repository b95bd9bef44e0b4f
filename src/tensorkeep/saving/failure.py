"""Decide what becomes of a save that has failed."""

import time

from tensorkeep.errors import ConflictError, DamagedError
from tensorkeep.team.gloo import SilentRankError

_PAUSE = 2.0
"""The seconds between a failure and the second attempt, for a fault that is over in a moment."""


def may_be_temporary(error: Exception) -> bool:
    """Whether another attempt could succeed."""
    return not isinstance(error, (ConflictError, DamagedError, SilentRankError))


class Outage:
    """Keeps the time for which saves have been failing."""

    def __init__(self, retry_for: float | None) -> None:
        self._retry_for = retry_for
        self._first_failure: float | None = None
        self._last_failure = 0.0
        self.tolerated: Exception | None = None
        """The failure past which the training has gone on, until a later save makes up for it."""

    def note_failure(self) -> None:
        self._last_failure = time.monotonic()
        if self._first_failure is None:
            self._first_failure = self._last_failure

    def note_success(self) -> None:
        self._first_failure = self.tolerated = None

    @property
    def seconds_left(self) -> float:
        """For how much longer training may go on without a save."""
        if self._retry_for is None or self._first_failure is None:
            return 0.0
        return max(0.0, self._first_failure + self._retry_for - time.monotonic())

    def pause(self) -> None:
        time.sleep(max(0.0, self._last_failure + _PAUSE - time.monotonic()))
