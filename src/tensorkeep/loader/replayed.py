"""Passes over a loader that has its own `__iter__`.

Nothing can be assumed about such a loader. So an epoch is run again from its start with the same randomness, and the
batches that the training has already had are thrown away.
"""

import itertools
import sys
from collections.abc import Generator, Iterable
from typing import Any

from torch.utils.data import DataLoader

from tensorkeep.errors import StateWarning, warn
from tensorkeep.loader.position import Position
from tensorkeep.loader.randomness import PrivateRandomness, derive, generators_in, set_states, states_of
from tensorkeep.state.libraries.private import require_names
from tensorkeep.tensors import private_torch

_END = object()


class ReplayedPasses:
    """The detail of a position holds the states of the loader's `generators` and its `length` at the epoch's start."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = loader
        self._warned_of_workers = False
        stateful = getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", ())
        for inner in self._loaders():
            if isinstance(inner, stateful):
                require_names("torchdata", inner, "_initial_iter_for_state_dict")

    def remaining(self, position: Position) -> Generator[Any, None, None]:
        position.detail = self.detail(position)
        set_states(self._generators(), position.detail["generators"])
        self._drop_prepared_iterators()
        self._drop_persistent_workers()
        for target in (self._loader, getattr(self._loader, "sampler", None)):
            if target is not None and hasattr(target, "set_epoch"):
                target.set_epoch(position.epoch)
        randomness = PrivateRandomness(derive(position.seed, position.epoch))
        with randomness.use():
            batches = itertools.islice(self._loader, position.batches, None)
        while True:
            with randomness.use():
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch

    def detail(self, position: Position) -> dict[str, Any]:
        if position.detail:
            return position.detail
        return {"generators": states_of(self._generators()), "length": self._length()}

    def adopt(self, position: Position) -> None:
        saved, now = position.detail["length"], self._length()
        if saved and now and saved != now:
            position.batches = position.batches * now // saved
            position.detail["length"] = now
            warn(StateWarning(f"An epoch had {saved} batches and now has {now}, so it goes on from the same fraction."))

    def _drop_prepared_iterators(self) -> None:
        """Asked for its state, as Accelerate does, torchdata's loader makes an iterator and keeps it for the next pass.

        That iterator has drawn its order with other randomness than ours. Loading an empty state discards it.
        """
        for loader in self._loaders():
            if vars(loader).get("_initial_iter_for_state_dict"):
                loader.load_state_dict({})

    def _drop_persistent_workers(self) -> None:
        """They would carry their generators over from the epoch before, which a resumed run could not repeat."""
        try:
            for loader in self._loaders():
                private_torch.drop_persistent_workers(loader)
        except private_torch.MissingFromTorch as error:
            if not self._warned_of_workers:
                self._warned_of_workers = True
                warn(StateWarning(f"{error} Persistent workers may draw other random numbers after a resume."))

    def _length(self) -> int | None:
        try:
            return len(self._loader)  # type: ignore[arg-type]
        except TypeError:
            return None

    def _generators(self) -> list[Any]:
        attributes = [value for loader in self._loaders() for value in private_torch.loader_attributes(loader)]
        return generators_in(*(value for value in attributes if not isinstance(value, DataLoader)))

    def _loaders(self) -> list[Any]:
        """The loader and any that it wraps, as Accelerate's does."""
        wrapped = [value for value in vars(self._loader).values() if isinstance(value, DataLoader)]
        return [self._loader, *wrapped]
