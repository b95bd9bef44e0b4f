"""What the script's loops do: how they begin and leave an epoch, and whether they count its batches from 0."""

import contextlib
import gc
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tensorkeep.errors import UsageWarning, warn

_epochs_under_way: dict[object, int] = {}
"""The epoch that each loop over `ResumableLoader.epochs` is in, with the innermost last."""


class EpochStart:
    """A resume inside an epoch runs the lines before the loop over its batches again. This takes back what they do."""

    def __init__(self) -> None:
        self.bookmark: Callable[[], Callable[[], None]] | None = None
        """A run that has resumed sets this. It returns a function that goes back to the state at its call."""
        self._go_back: Callable[[], None] | None = None

    def begin(self, *, is_repeated: bool) -> None:
        self._go_back = self.bookmark() if is_repeated and self.bookmark else None
        self.bookmark = None

    def end(self) -> None:
        """The loop over the batches begins."""
        if self._go_back:
            self._go_back()
        self.forget()

    def forget(self) -> None:
        self._go_back = None


class EpochEnd:
    """Python closes a loop's iterator at a `break`. But it does so too when an exception or a stop ends the training.

    Inside `ResumableLoader.epochs`, the loop over the epochs is then closed as well. A loop that calls `set_epoch`
    gives no such sign, so there a `break` counts only where the last epoch was cut, or if the save has a score.
    """

    def __init__(self) -> None:
        self.is_named = False
        """Whether `set_epoch` was called for this epoch."""
        self.last_cut: int | None = None
        """After how many batches the epoch before was left, unless it ran out."""
        self.was_saved = False
        """Whether a save has counted this epoch as finished."""
        self.was_drawn = False
        """Whether the last loop took one batch and was dropped, as in `next(iter(data))`."""
        self._beside: int | None = None
        """The epoch that another loader's `epochs` was in at the last batch, as when the two are in a `zip`."""
        self._open_loops: set[object] = set()
        self._left_while: int | None = None
        """If the last loop was left early: the id of the exception, or of None, that was being handled as it began."""

    @property
    def is_in_epochs(self) -> bool:
        return self in _epochs_under_way

    @property
    def is_outer_epoch_new(self) -> bool:
        """Whether the loop over the epochs is another loader's, and has moved on since this one's last batch."""
        return self._beside not in (None, self._outer_epoch())

    @property
    def wants_next_pass(self) -> bool:
        """Whether a new loop that finds no batch left is a further one, and not the resumed end of the last."""
        return not (self.is_in_epochs or self.is_named) and (self.was_drawn or self.is_outer_epoch_new)

    def state(self) -> dict[str, Any]:
        signs = {"cut": self.last_cut or None, "drawn": self.was_drawn or None, "beside": self._beside}
        return {name: value for name, value in signs.items() if value is not None}

    def load(self, state: Mapping[str, Any]) -> None:
        self.last_cut, self.was_drawn, self._beside = state.get("cut"), "drawn" in state, state.get("beside")

    @contextlib.contextmanager
    def epoch(self, number: int) -> Iterator[None]:
        """Surrounds the body of a loop over `epochs`."""
        _epochs_under_way[self] = number
        try:
            yield
        finally:
            _epochs_under_way.pop(self, None)

    def begin_epoch(self) -> None:
        self._open_loops.clear()
        self.is_named = self.was_drawn = False
        self._beside = None
        self.go_on()

    def note_batch(self) -> None:
        self.was_drawn, self._beside = False, self._outer_epoch()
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

    def _outer_epoch(self) -> int | None:
        return None if self.is_in_epochs or self.is_named else next(reversed([*_epochs_under_way.values()]), None)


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
