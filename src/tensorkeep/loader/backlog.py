"""The batches that a prefetcher has taken from a loader, and that the training has not had yet."""

import collections
from typing import Any

from tensorkeep.errors import StateWarning, UsageWarning, warn

LoaderState = dict[str, Any]


class Backlog:
    """Remembers the loader's state before each of those batches, so that a save can go back to the oldest.

    While batches keep coming, the prefetcher holds the last `size` of them. When a pass runs out it drains: it hands
    over what it holds without calling the loader. Only the ends of steps show how far that has got, and each step is
    taken to train on as many batches as the one before.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.batches_per_step: int | None = None
        """None until a step has ended."""
        self.taken = 0
        """The batches taken from the loader since the last step ended."""
        self.taken_in_pass = 0
        """Those of them that belong to the latest pass."""
        self.is_scored = False
        """Whether the save that is being made was given metrics."""
        self._held: collections.deque[LoaderState] = collections.deque()
        """The loader's state before each batch that the prefetcher holds, oldest first."""
        self._end_of_pass: LoaderState | None = None
        """While the prefetcher drains: the state after the pass's last batch, before the epoch advanced."""
        self._held_are_stale = False
        """Whether the training has moved on, so that a save must not go back to what is in `_held`."""
        self._step: int | None = None
        """The last step that the training has reached."""
        self._trained_in_step = 0
        """How many batches the prefetcher has handed over since then."""
        self._pass_ended_in_step = False
        self._has_warned = False
        self.dropped: tuple[int, int] | None = None
        """The last step at which a guard had batches dropped, and how many so far. It is saved with the position."""
        self._to_drop = (0, 0)
        self._drop_after = 0

    def drop(self, step: int, count: int, *, after: int) -> None:
        """Drop batches for this step until `count` have been, once the training has had `after` more."""
        self._to_drop, self._drop_after = (step, count), after - len(self._held)

    def drops_batch(self) -> bool:
        """Whether the batch that the loader has just read is one to drop."""
        step, count = self._to_drop
        done = self.dropped[1] if self.dropped and self.dropped[0] == step else 0
        if done < count and self._drop_after <= 0:
            self.dropped = step, done + 1
            return True
        self._drop_after -= 1
        return False

    def state_to_save(self) -> LoaderState | None:
        """None if the loader's own state is the right one."""
        if self._held_are_stale:
            return None
        if self._end_of_pass is not None and self.batches_per_step is None:
            self._warn_of_unseen_steps()
            return None
        return self._held[0] if self._held else self._end_of_pass

    def held_in(self, epoch: int) -> int:
        """How many batches of this epoch the prefetcher holds."""
        return 0 if self._held_are_stale else sum(state["epoch"] == epoch for state in self._held)

    def take(self, before: LoaderState | None) -> None:
        """The loader has given a batch. `before` is its state until then, or None if nothing is prefetched."""
        self.taken += 1
        self.taken_in_pass += 1
        # A prefetcher that runs on from one pass into the next still holds the batches of the old one.
        self._end_of_pass, self._held_are_stale = None, False
        if before is not None:
            self._held.append(before)
            self._count_as_trained(len(self._held) - self.size)

    def run_out(self, before: LoaderState | None) -> None:
        """The loader was asked for a batch, and the pass had none left."""
        self.taken_in_pass, self._pass_ended_in_step = 0, True
        self._end_of_pass = before if self._held else None

    def skip_to_next_pass(self) -> None:
        """`set_epoch` has moved the loader to another epoch."""
        self.run_out(None)
        self._held_are_stale = True

    def stop_draining(self) -> None:
        """If the pass has run out, count it as finished, whatever the prefetcher may still hold."""
        if self._end_of_pass is not None:
            self._end_of_pass, self._held_are_stale = None, True

    def reach(self, step: int, *, is_end: bool, is_scored: bool = False) -> None:
        """The training has had the batches of this step, which is about to be saved or ended."""
        self.is_scored = is_scored
        if is_end and self.batches_per_step is None:
            self.batches_per_step = 1
        if self.batches_per_step is None:
            return
        if step == self._step:
            if self._pass_ended_in_step:  # The pass's last batches were too few to make another step.
                self.stop_draining()
            return
        if self._end_of_pass is not None:
            self._count_as_trained(max(1, self.batches_per_step - self._trained_in_step))
        elif self._trained_in_step and not self._pass_ended_in_step:
            self.batches_per_step = self._trained_in_step
        self._step, self._trained_in_step, self._pass_ended_in_step = step, 0, False

    def end_step(self) -> None:
        """The step's own save has been made. If it had the pass's last batch, a later save is between epochs."""
        self.taken = self.taken_in_pass = 0
        if not self._held:
            self.stop_draining()

    def restart(self, batches_per_step: int | None, dropped: tuple[int, int] | None) -> None:
        """The loader has gone to a saved position."""
        is_draining = self._end_of_pass is not None
        if self._held and self._step is None and not is_draining and not self._held_are_stale:
            warn(
                StateWarning(
                    "A ResumableLoader was resumed after its prefetcher had taken batches, and those are not the ones "
                    "that come next. Call run.resume() before the first batch is taken."
                )
            )
        self.batches_per_step, self.dropped, self._to_drop = batches_per_step, dropped, (0, 0)
        self.taken = self.taken_in_pass = self._trained_in_step = 0
        self._held.clear()
        self._end_of_pass, self._step, self._pass_ended_in_step = None, None, False

    def _count_as_trained(self, count: int) -> None:
        """The prefetcher has handed its oldest batches to the training."""
        for _ in range(min(count, len(self._held))):
            self._held.popleft()
            self._trained_in_step += 1

    def _warn_of_unseen_steps(self) -> None:
        """A prefetcher of one batch holds none once the pass has run out, so it cannot lose any."""
        if self.size > 1 and not self._has_warned:
            self._has_warned = True
            warn(
                UsageWarning(
                    f"A ResumableLoader with prefetched={self.size} is saved after its pass ran out, and no step has "
                    "ended to show what the prefetcher still holds. The epoch counts as finished. If this save is "
                    "inside the epoch, a resume skips those batches: call run.end_step at every step."
                )
            )
