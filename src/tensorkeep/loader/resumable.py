"""`ResumableLoader`: a `DataLoader` that can be saved and resumed in the middle of an epoch."""

import copy
import operator
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from tensorkeep.errors import CheckpointError, MismatchError, UsageWarning, warn
from tensorkeep.loader.accelerate import is_prepared_map_style, prepared_passes
from tensorkeep.loader.backlog import Backlog
from tensorkeep.loader.epochs import EpochEnd, EpochStart, warn_of_restarted_count
from tensorkeep.loader.indexed import IndexedPasses
from tensorkeep.loader.lightning import Turn, turn_of
from tensorkeep.loader.position import Passes, Position
from tensorkeep.loader.replayed import ReplayedPasses
from tensorkeep.loader.streamed import StreamedPasses


def _passes_for(loader: DataLoader[Any], seed: int, replay: bool | None) -> dict[str, Passes]:
    """The ways to make a pass over this loader, by the `kind` that is saved with a position.

    A new epoch uses the first. Any other is there to finish an epoch that an earlier version has saved.
    """
    if is_prepared_map_style(loader):
        return prepared_passes(loader, seed)
    if type(loader).__iter__ is not DataLoader.__iter__:
        return {"replayed": ReplayedPasses(loader, replay)}
    if isinstance(loader.dataset, IterableDataset):
        return {"streamed": StreamedPasses(loader, replay)}
    return {"indexed": IndexedPasses(loader, seed)}


class ResumableLoader:
    """Wraps a `DataLoader` so that, once tracked, it resumes at the very next batch, with the same augmentation.

    `for batch in data` gives the rest of the current epoch, and `next(data)` gives the next batch, across epochs.
    `len(data)` is the length of a whole epoch. Other attributes, such as `dataset`, are the loader's.

    Args:
        loader: A `DataLoader`, or Fabric's or Accelerate's wrapper of one. It stays available as `.loader`.
        prefetched: How many batches a prefetcher has taken, and the training has not had yet, when a step ends.
        replay: Whether iterable data, or a loader, that has a state dict is instead read again from the start of the
            epoch. By default a loader is, and of data only a finite, shuffled stream of Hugging Face's `datasets`.

    Example:
        data = tensorkeep.ResumableLoader(DataLoader(dataset, batch_size=32, shuffle=True))
        run.track(model=model, optimizer=optimizer, data=data)
        for step in run.steps(10_000):
            train_step(next(data))
    """

    def __init__(self, loader: DataLoader[Any], *, prefetched: int = 0, replay: bool | None = None) -> None:
        self.loader = loader
        loader = _without_fabric(loader)
        if not isinstance(loader, DataLoader):
            raise TypeError(f"ResumableLoader wraps a DataLoader, not a {type(loader).__name__}.")
        if operator.index(prefetched) < 0:
            raise ValueError(f"prefetched={prefetched} is a number of batches, and cannot be negative.")
        self._is_from_fabric = loader is not self.loader
        self._backlog = Backlog(operator.index(prefetched))
        # The seed is drawn rather than fixed, so that the script's seed decides the order and two loaders differ.
        device = getattr(loader.generator, "device", "cpu")
        seed = int(torch.randint(2**62, (), generator=loader.generator, device=device))
        self._position = Position(seed)
        self._passes_by_kind = _passes_for(loader, seed, replay)
        self._kind = next(iter(self._passes_by_kind))
        self._current_pass: Generator[Any, None, None] | None = None
        self._start, self._end = EpochStart(), EpochEnd()
        self._was_loaded = False
        """Whether no batch has been taken since a position was loaded."""

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0. It goes up when a pass over the data is exhausted.

        Example:
            run.log(step, loss=train_step(next(data)), epoch=data.epoch)
        """
        return self._position.epoch

    @property
    def position(self) -> int:
        """How many batches of this epoch the training has had, counting the one that it is working on.

        Example:
            for batch in tqdm(data, initial=data.position):
                train_step(batch)
        """
        return self._taken - self._backlog.held_in(self.epoch)

    def epochs(self, total: int) -> Iterator[int]:
        """Yield each epoch that is left. An epoch is finished when the loop over its batches ends, also by `break`.

        Args:
            total: The number of epochs in the whole training.

        Example:
            for epoch in data.epochs(10):
                for batch in data:
                    train_step(batch)
        """
        end = self._end
        while (epoch := self.epoch) < operator.index(total):
            self._go_to_epoch(epoch)
            end.go_on()
            position = self._position
            self._start.begin(is_repeated=self._was_loaded and self._taken > 0)
            try:
                with end.epoch(epoch):
                    yield epoch
            except GeneratorExit:
                # The training stops here, and a longer one goes on inside this epoch, unless a save has said otherwise.
                if end.was_saved:
                    self._go_to_epoch(epoch + 1)
                end.go_on()
                raise
            finally:
                self._start.forget()
            self._go_to_epoch(self.epoch + (self._position is position))

    def enumerate(self) -> Iterator[tuple[int, Any]]:
        """Like `enumerate(data)`, but each batch has its number in the epoch, also after a resume.

        Example:
            for index, batch in data.enumerate():
                if index >= 100:
                    break
                train_step(batch)
        """
        return _Enumeration(self)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Naming the current one changes nothing, so a resumed loop may call this.

        Args:
            epoch: The epoch, counted from 0.

        Example:
            for epoch in data.epochs(10):
                other_data.set_epoch(epoch)
                for batch, other in zip(data, other_data):
                    train_step(batch, other)
        """
        self._go_to_epoch(operator.index(epoch))
        self._end.is_named = True

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        """`dataset`, `batch_size` and the rest are the loader's."""
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[Any]:
        self._start.end()
        loop = self._loop()
        next(loop)
        return loop

    def _loop(self) -> Iterator[Any]:
        with self._end.loop():
            yield None  # Once begun, it notices being closed even before its first batch, as by `islice(data, 0)`.
        turn = turn_of(self)
        if turn:
            yield from self._loop_for_lightning(turn)
            return
        # After a resume on an epoch's last batch the pass is rightly empty. No pass is under way in that case.
        was_under_way = self._current_pass is not None
        wants_next_pass, is_late = self._end.wants_next_pass, self._end.is_outer_epoch_new
        count = yield from self._loop_over_rest()
        if not count and wants_next_pass:
            yield from self._loop_over_rest()
        elif was_under_way and (is_late or not count):
            warn(
                UsageWarning(
                    f"This pass has only the {count} batches that an earlier loop left, as zip() or islice() does. "
                    "Loop over data.epochs(total), or call set_epoch(epoch) at the start of each epoch."
                )
            )

    def _loop_for_lightning(self, turn: Turn) -> Iterator[Any]:
        """Each loop is a new pass, as with a bare loader, unless the Trainer has resumed inside its epoch."""
        if turn.first_pass is None:
            if self._taken and not self._was_loaded:
                self._begin_epoch(self.epoch + 1)
        elif self.epoch < turn.first_pass or (not turn.done and (self.epoch, self._taken) != (turn.first_pass, 0)):
            self._begin_epoch(turn.first_pass)
        if not turn.is_over(self.epoch):
            yield from self._loop_over_rest()

    def _loop_over_rest(self) -> Generator[Any, None, int]:
        """Returns the number of batches."""
        count = 0
        with self._end.loop():
            for batch in self._rest_of_epoch():
                count += 1
                try:
                    yield batch
                except GeneratorExit:
                    self._end.was_drawn = count == 1
                    raise
        return count

    def _rest_of_epoch(self) -> Iterator[Any]:
        # All iterators share one pass, so that a `break` loses no prefetched batch and restarts no worker.
        position = self._position
        while self._position is position:
            if self._current_pass is None:
                self._current_pass = self._passes.remaining(position)
            before = copy.deepcopy(self._live_state()) if self._backlog.size else None
            try:
                batch = next(self._current_pass)
            except StopIteration:
                self._end.last_cut = None
                self._move_to(Position(position.seed, position.epoch + 1))
                self._backlog.run_out(before)
                return
            except BaseException:
                self._current_pass = None
                raise
            if self._was_loaded:
                self._was_loaded = False
                warn_of_restarted_count(self.position)
            position.batches += 1
            self._start.forget()
            self._end.note_batch()
            if self._backlog.drops_batch():
                continue
            self._backlog.take(before)
            yield _moved_by_fabric(self.loader, batch) if self._is_from_fabric else batch

    def __next__(self) -> Any:
        for _ in range(2):  # The current epoch may have nothing left, but the next must have a batch.
            for batch in self._rest_of_epoch():
                return batch
        raise CheckpointError("The loader gives no batch in a whole epoch. Is the data set smaller than one batch?")

    def state_dict(self) -> dict[str, Any]:
        """The position in the data, before any prefetched batches. A `Run` that tracks the loader calls this itself.

        Example:
            tensorkeep.save(data.state_dict(), "position.safetensors")
        """
        if not self._end.is_reached(self._position.batches, is_scored=self._backlog.is_scored):
            return self._state_in_epoch()
        self._end.was_saved = True
        following = Position(self._position.seed, self.epoch + 1)
        cut = {"cut": self._position.batches} if self._position.batches else {}
        return self._completed(self._state_at(following, next(iter(self._passes_by_kind)))) | cut

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a saved position. A `Run` that tracks the loader calls this itself.

        Args:
            state: What `state_dict` returned, for a loader over the same kind of data.

        Example:
            data.load_state_dict(tensorkeep.load("position.safetensors"))
        """
        if state.get("kind") not in self._passes_by_kind:
            raise MismatchError(
                f"The saved state is not that of a ResumableLoader over this kind of data ({self._kind})."
            )
        position = self._position  # It is changed in place, so that a loop which is under way goes on from there.
        self._move_to(position)
        vars(position).update(vars(Position(state["seed"], state["epoch"], state["batches"], dict(state["detail"]))))
        self._kind = state["kind"]
        self._passes.adopt(position)
        self._backlog.restart(state.get("batches_per_step"), state.get("dropped"))
        self._end.load(state)
        self._was_loaded = True

    @property
    def _passes(self) -> Passes:
        return self._passes_by_kind[self._kind]

    @property
    def _taken(self) -> int:
        """The batches taken in this epoch. After a change of the batch size, they count as batches of the new size."""
        detail = self._position.detail
        before: int = detail["offset"] // detail["batch_size"] if detail.get("offset") and detail["batch_size"] else 0
        return before + self._position.batches

    def _state_in_epoch(self) -> dict[str, Any]:
        """The state to save, unless a `break` has ended the epoch."""
        return self._completed(self._backlog.state_to_save() or self._live_state()) | self._end.state()

    def _completed(self, state: dict[str, Any]) -> dict[str, Any]:
        return state | {"batches_per_step": self._backlog.batches_per_step} if self._backlog.size else state

    def _live_state(self) -> dict[str, Any]:
        """The position after the last batch that was taken, whether or not the training has had it."""
        return self._state_at(self._position, self._kind)

    def _state_at(self, position: Position, kind: str) -> dict[str, Any]:
        return {
            "seed": position.seed,
            "epoch": position.epoch,
            "batches": position.batches,
            "detail": self._passes_by_kind[kind].detail(position),
            "kind": kind,
            **({"dropped": self._backlog.dropped} if self._backlog.dropped else {}),
        }

    def _go_to_epoch(self, epoch: int) -> None:
        if epoch == self.epoch:
            self._backlog.stop_draining()
        else:
            self._begin_epoch(epoch)

    def _begin_epoch(self, epoch: int) -> None:
        self._end.last_cut = self._position.batches if epoch == self.epoch + 1 else None
        self._move_to(Position(self._position.seed, epoch))
        self._backlog.skip_to_next_pass()

    def _move_to(self, position: Position) -> None:
        if self._current_pass:
            self._current_pass.close()
        self._position, self._current_pass = position, None
        self._kind = next(iter(self._passes_by_kind))
        self._end.begin_epoch()


class _Enumeration:
    """Each loop over it has an iterator of its own, so a `break` is noticed even if a progress bar still holds this."""

    def __init__(self, data: ResumableLoader) -> None:
        self._data = data
        self._is_exhausted = False
        self._for_next: Iterator[tuple[int, Any]] | None = None
        self._first = data.position

    def __len__(self) -> int:
        """The batches that were left when it was made. Loggers and progress bars ask for this."""
        return max(0, len(self._data) - self._first)

    def __bool__(self) -> bool:
        return True  # A stream has no length.

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self._numbered(iter(() if self._is_exhausted else self._data))

    def __next__(self) -> tuple[int, Any]:
        self._for_next = self._for_next or iter(self)
        return next(self._for_next)

    def _numbered(self, batches: Iterator[Any]) -> Iterator[tuple[int, Any]]:
        for batch in batches:
            yield self._data._taken - 1, batch
        self._is_exhausted = True


def _without_fabric(loader: Any) -> Any:
    """The loader inside the wrapper that Lightning Fabric's `setup_dataloaders` makes, or else the argument itself.

    That wrapper only sets the sampler's epoch and moves batches to a device, so the loader resumes as any other does.
    """
    is_wrapper = any(cls.__name__ == "_FabricDataLoader" for cls in type(loader).__mro__)
    return getattr(loader, "_dataloader", loader) if is_wrapper else loader


def _moved_by_fabric(wrapper: Any, batch: Any) -> Any:
    """The batch as the wrapper would yield it. A copy of the wrapper does the moving, so Fabric is never imported."""
    around_batch = copy.copy(wrapper)
    around_batch._dataloader = [batch]
    return next(iter(around_batch))
