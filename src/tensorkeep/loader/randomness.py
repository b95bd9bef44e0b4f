"""Make a loader's randomness depend only on its position in the data, so that a resumed run draws the same numbers."""

import contextlib
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from tensorkeep.state import graph
from tensorkeep.state.kinds.generators import GENERATORS, HOST_GENERATORS, reseed, set_state, state_of
from tensorkeep.tensors.device_generators import devices_with_memory
from tensorkeep.values.classes import is_plain_class

_LONGEST_CONTAINER = 64
"""A longer list or dict is taken to hold samples, and is not searched for generators."""


def derive(*position: object) -> int:
    """A 63-bit seed that depends on all the arguments."""
    return xxhash.xxh3_64_intdigest(repr(position).encode()) >> 1


def seed_all(seed: int, own: Sequence[Any] = ()) -> None:
    """Seed the global generators on the host, and those in `own`."""
    for number, generator in enumerate([*HOST_GENERATORS.values(), *own]):
        reseed(generator, derive(seed, number))  # With equal seeds, some of them would give equal numbers.


def move_on(own: Iterable[Any]) -> None:
    """Give the global generators, and those in `own`, other streams. Those that were alike stay alike."""
    devices = [torch.cuda.default_generators[device.index] for device in devices_with_memory() if device.type == "cuda"]
    for generator in [*HOST_GENERATORS.values(), *devices, *own]:
        if isinstance(generator, torch.Generator):
            draw = float(torch.rand((), dtype=torch.float32, generator=generator, device=generator.device))
        else:
            draw = generator.random()
        reseed(generator, derive(draw))


def _global_states() -> tuple[Any, ...]:
    """This runs for every batch, so it skips the conversion to a storable form that `generators.global_state` does."""
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()


def _set_global_states(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


class PrivateRandomness:
    """Inside `use()`, the global generators continue a separate stream. The training's stream is not disturbed."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: tuple[Any, ...] | None = None

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        outer = _global_states()
        try:
            if self._states is None:
                seed_all(self._seed)
            else:
                _set_global_states(self._states)
            yield
        finally:
            self._states = _global_states()
            _set_global_states(outer)


@contextlib.contextmanager
def seeded(seed: int, own: Sequence[Any]) -> Iterator[None]:
    """Seed all generators for one batch. In the training's process, the global ones are put back afterwards."""
    in_worker = torch.utils.data.get_worker_info() is not None
    outer = None if in_worker else _global_states()
    try:
        seed_all(seed, own)
        yield
    finally:
        if outer is not None:
            _set_global_states(outer)


@contextlib.contextmanager
def continued_from(generators: Sequence[Any], states: list[Any]) -> Iterator[None]:
    """Inside the block, the generators go on from `states`.

    Afterwards `states` holds where they got to, and the generators are put back for whoever else draws from them.
    """
    outer = states_of(generators)
    set_states(generators, states)
    try:
        yield
    finally:
        states[:] = states_of(generators)
        set_states(generators, outer)


def states_of(generators: Sequence[Any]) -> list[Any]:
    return [state_of(generator) for generator in generators]


def set_states(generators: Sequence[Any], states: Sequence[Any]) -> None:
    if len(generators) != len(states):
        return  # Some generators are created on first use, so there is no telling which state belongs to which.
    for generator, state in zip(generators, states, strict=True):
        set_state(generator, state)


def reseed_for_epoch(epoch: int, generators: Sequence[Any]) -> None:
    """Give each generator a new stream for this epoch. Those that are equal across workers or ranks stay equal."""
    for generator in generators:
        if isinstance(generator, torch.Generator):
            draw = torch.randint(2**62, (), generator=generator, device=generator.device).item()
        else:
            draw = generator.random()
        reseed(generator, derive(draw, epoch))


def _may_hold_generators(value: Any) -> bool:
    if isinstance(value, GENERATORS):
        return False
    if isinstance(value, (list, tuple, dict)):
        return len(value) <= _LONGEST_CONTAINER
    return is_plain_class(type(value))


_GENERATOR_SEARCH = graph.Search(_may_hold_generators, max_depth=8, once=True, raw=True)


def generators_in(*roots: object) -> list[Any]:
    """The generators that a data set, its transforms or a sampler hold, apart from the global ones.

    Checkpoints store their states by position in this list, and their seeds depend on it. So neither which generators
    are found nor their order may ever change.
    """
    global_generators = torch.default_generator, np.random.mtrand._rand
    return [
        value
        for value, _, _ in graph.walk(roots, _GENERATOR_SEARCH, avoid=global_generators)
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)
    ]
