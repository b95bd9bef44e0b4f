"""The processes that write or restore one checkpoint together."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from tensorkeep.errors import CheckpointError, DamagedError

Offer = TypeVar("Offer")
Answer = TypeVar("Answer")
Result = TypeVar("Result")


class SilentRankError(CheckpointError):
    """A rank has died, or is doing something else. No further exchange can succeed."""


class Team(Protocol):
    rank: int
    size: int

    def exchange(self, offer: Offer, decide: Callable[[list[Offer]], Sequence[Answer]]) -> Answer:
        """Every rank makes an offer, and rank 0 decides an answer for each. If that fails, all ranks raise."""

    def maximum(self, values: list[int]) -> list[int]:
        """Of each value over all ranks, in one round."""

    def failing_together(self) -> AbstractContextManager[None]:
        """A rank that raises in this block makes the others raise at their next exchange, so it must end with one."""


class Solo:
    """A team of one process."""

    rank, size = 0, 1

    def exchange(self, offer: Offer, decide: Callable[[list[Offer]], Sequence[Answer]]) -> Answer:
        return decide([offer])[0]

    def maximum(self, values: list[int]) -> list[int]:
        return values

    def failing_together(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()


def agree(team: Team, offer: Offer, decide: Callable[[list[Offer]], Answer]) -> Answer:
    """An exchange with one answer for all ranks."""

    def answer_all(offers: list[Offer]) -> list[Answer]:
        return [decide(offers)] * team.size

    return team.exchange(offer, answer_all)


def from_leader(team: Team, decide: Callable[[], Answer]) -> Answer:
    """Rank 0 calls the function once all ranks are here, and all get its result."""
    return agree(team, None, lambda _: decide())


def on_all_ranks(team: Team, action: Callable[[], Result]) -> Result:
    """Do the action on every rank. If it raises on any of them, it raises on all.

    If some ranks meet damage and others another error, that error is raised, since no other checkpoint would cure it.
    """
    damage = None
    with team.failing_together():
        try:
            result = action()
        except DamagedError as error:
            damage = error
        damage = agree(team, damage, lambda reports: next(filter(None, reports), None))
    if damage:
        raise damage
    return result


def from_all_ranks(team: Team, names: list[str]) -> list[str]:
    """The names that any rank has, each once and in the order of the ranks. Collective."""
    return agree(team, names, lambda lists: list(dict.fromkeys(itertools.chain(*lists))))
