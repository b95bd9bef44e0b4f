"""The processes that write or restore one checkpoint together."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

Offer = TypeVar("Offer")
Answer = TypeVar("Answer")


class Team(Protocol):
    rank: int
    size: int

    def exchange(self, offer: Offer, decide: Callable[[list[Offer]], Sequence[Answer]]) -> Answer:
        """Every rank makes an offer, and rank 0 decides an answer for each. If that fails, all ranks raise."""

    def failing_together(self) -> AbstractContextManager[None]:
        """A rank that raises in this block makes the others raise at their next exchange, so it must end with one."""


class Solo:
    """A team of one process."""

    rank, size = 0, 1

    def exchange(self, offer: Offer, decide: Callable[[list[Offer]], Sequence[Answer]]) -> Answer:
        return decide([offer])[0]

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
