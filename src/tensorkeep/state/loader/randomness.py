"""Randomness that depends on the position in the data, and on nothing else."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from tensorkeep.state.generators import HOST_GENERATORS, reseed, set_state, state_of
from tensorkeep.state.kinds import GENERATORS
from tensorkeep.values.classes import attributes_of, is_plain_class

_DEPTH, _WIDTH = 8, 64


def derive(*position: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(position).encode()) >> 1


def seed_all(seed: int, own: Sequence[Any] = ()) -> None:
    for number, generator in enumerate([*HOST_GENERATORS.values(), *own]):
        reseed(generator, derive(seed, number))  # equal seeds would give some of them equal streams


def _swap(states: tuple[Any, ...] | None) -> tuple[Any, ...]:
    before = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    if states:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
    return before


class PrivateRandomness:
    """Inside `use()`, the global generators continue a stream of their own, and the training's is untouched."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: tuple[Any, ...] | None = None

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        outer = _swap(self._states)
        try:
            if self._states is None:
                seed_all(self._seed)
            yield
        finally:
            self._states = _swap(outer)


@contextlib.contextmanager
def seeded(seed: int, own: Sequence[Any]) -> Iterator[None]:
    """For one batch. A worker has no training whose generators it must spare."""
    outer = None if torch.utils.data.get_worker_info() else _swap(None)
    try:
        seed_all(seed, own)
        yield
    finally:
        if outer:
            _swap(outer)


@contextlib.contextmanager
def continued(own: Sequence[Any], states: list[Any]) -> Iterator[None]:
    """Inside, the generators go on from `states`, which follows them. Whoever else draws from them notices nothing."""
    outer = list(map(state_of, own))
    rewind(own, states)
    try:
        yield
    finally:
        states[:] = map(state_of, own)
        rewind(own, outer)


def rewind(own: Sequence[Any], states: Sequence[Any]) -> None:
    if len(own) == len(states):  # else some are made on first use, and there is no telling which is which
        for generator, state in zip(own, states, strict=True):
            set_state(generator, state)


def turn_to(epoch: int, own: Sequence[Any]) -> None:
    """Give each generator a stream for this epoch. Those that workers or ranks seeded alike stay alike."""
    for generator in own:
        if isinstance(generator, torch.Generator):
            draw = torch.randint(2**62, (), generator=generator, device=generator.device).item()
        else:
            draw = generator.random()
        reseed(generator, derive(draw, epoch))


def generators_in(*roots: object) -> list[Any]:
    """The generators that a data set, its transforms or a sampler hold in their attributes."""
    found, seen = [], {id(torch.default_generator), id(np.random.mtrand._rand)}

    def visit(value: Any, depth: int) -> None:
        if id(value) in seen or depth > _DEPTH or isinstance(value, random.SystemRandom):
            return
        seen.add(id(value))
        inside: Any = ()
        if isinstance(value, GENERATORS):
            found.append(value)
        elif isinstance(value, (list, tuple, dict)):
            inside = () if len(value) > _WIDTH else value.values() if isinstance(value, dict) else value
        elif is_plain_class(type(value)):
            inside = attributes_of(value).values()
        for item in inside:
            visit(item, depth + 1)

    for root in roots:
        visit(root, 0)
    return found
