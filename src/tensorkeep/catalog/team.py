"""The processes that write one checkpoint together."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

Offer = TypeVar("Offer")
Answer = TypeVar("Answer")


class Team(Protocol):
    rank: int
    size: int

    def exchange(self, offer: Callable[[], Offer], decide: Callable[[list[Offer]], Sequence[Answer]]) -> Answer:
        """Every rank makes an offer, and rank 0 decides an answer for each. If one of them fails, all raise."""


class Solo:
    rank, size = 0, 1

    def exchange(self, offer: Callable[[], Offer], decide: Callable[[list[Offer]], Sequence[Answer]]) -> Answer:
        return decide([offer()])[0]


def agree(team: Team, offer: Callable[[], Offer], decide: Callable[[list[Offer]], Answer]) -> Answer:
    """An exchange with one answer for all."""
    return team.exchange(offer, lambda offers: [decide(offers)] * team.size)


def from_leader(team: Team, decide: Callable[[], Answer]) -> Answer:
    return agree(team, lambda: None, lambda _: decide())
