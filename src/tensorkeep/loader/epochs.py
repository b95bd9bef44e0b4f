"""What the script's loop over the batches does: whether it has left by `break`, and whether it counts them from 0."""

import contextlib
import gc
import sys
import types
from collections.abc import Iterator

from tensorkeep.errors import UsageWarning, warn


class EpochEnd:
    """Python closes a loop's iterator at a `break`. But it does so too when an exception or a stop ends the training.

    Inside `ResumableLoader.epochs`, the loop over the epochs is then closed as well. A loop that calls `set_epoch`
    gives no such sign, so there a `break` counts only where the last epoch was cut, or if the save has a score.
    """

    def __init__(self) -> None:
        self.is_in_epochs = False
        self.is_named = False
        """Whether `set_epoch` was called for this epoch."""
        self.last_cut: int | None = None
        """After how many batches the epoch before was left, unless it ran out."""
        self.was_saved = False
        """Whether a save has counted this epoch as finished."""
        self._open_loops: set[object] = set()
        self._left_while: int | None = None
        """If the last loop was left early: the id of the exception, or of None, that was being handled as it began."""

    def begin_epoch(self) -> None:
        self._open_loops.clear()
        self.is_named = False
        self.go_on()

    def go_on(self) -> None:
        self._left_while, self.was_saved = None, False

    @contextlib.contextmanager
    def loop(self) -> Iterator[None]:
        """Surrounds a loop over the batches."""
        token, handled = object(), id(sys.exc_info()[1])
        self._open_loops.add(token)
        try:
            yield
        except GeneratorExit:
            if self._open_loops == {token}:  # It is neither of an earlier epoch, nor a peek from inside another loop.
                self._left_while = handled
            raise
        finally:
            self._open_loops.discard(token)

    def is_reached(self, batches: int, *, is_scored: bool) -> bool:
        if self._open_loops or self._left_while != id(sys.exc_info()[1]):
            return False
        return self.is_in_epochs or (self.is_named and (self.was_saved or is_scored or batches == self.last_cut))


def warn_of_restarted_count(position: int) -> None:
    """Call this while the first batch after a resume is being taken.

    Nothing leads from an iterator to the `enumerate` around it, so this looks through all objects, once.
    """
    if not position:
        return
    for counter in gc.get_objects():
        if type(counter) is not enumerate:
            continue
        _, (source, count) = counter.__reduce__()  # type: ignore[str-unpack]
        if count in (0, 1) and count != position and _is_being_read(source):
            warn(
                UsageWarning(
                    f"This epoch resumes after {position} of its batches, but enumerate() counts from {count} again. "
                    "If a schedule, an accumulation or a break uses that number, this resume is not exact. Use "
                    "data.enumerate(), or enumerate(batches, data.position) around a logger or a progress bar."
                )
            )
            return


def _is_being_read(source: object, depth: int = 4) -> bool:
    """Whether it is a generator that is running now, as ours and all around it are, or a `zip` or the like of one."""
    if isinstance(source, types.GeneratorType):
        return source.gi_running
    is_wrapper = isinstance(source, (zip, map, filter, tuple)) or type(source).__module__ == "itertools"
    return is_wrapper and depth > 0 and any(_is_being_read(held, depth - 1) for held in gc.get_referents(source))
