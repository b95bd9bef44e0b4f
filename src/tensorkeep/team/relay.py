"""Pass offers up to rank 0 and answers down again, on any connection.

Consecutive ranks form squads. The first of each combines its squad's offers, so rank 0 talks to its own squad and to
one rank of every other, and no other rank talks to more than a squad.
"""

import abc
import contextlib
import copy
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tensorkeep.errors import CheckpointError
from tensorkeep.team.team import Answer, Combine, Divide, Offer, Team, concatenated

SQUAD = 64
"""At 10,000 ranks, rank 0 then talks to 219. No size would make that fewer than 198."""


class _Failure(NamedTuple):
    """Sent in place of an offer or an answer."""

    rank: int
    error: CheckpointError

    def seen_from(self, rank: int) -> CheckpointError:
        if rank == self.rank:
            return self.error
        error = copy.copy(self.error)
        error.args = (f"On rank {self.rank}: {self.error}",)
        return error


class Relay(Team):
    """Messages are pickled, as in torch's collectives, and pass only between one job's ranks."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._above = rank - rank % SQUAD if rank % SQUAD else 0
        self._below = [] if rank % SQUAD else list(range(rank + 1, min(rank + SQUAD, size)))
        if rank == 0:
            self._below += range(SQUAD, size, SQUAD)
        self._others_know = False
        """Whether the error that is on its way up came out of an exchange, so that the other ranks have it too."""

    @abc.abstractmethod
    def _send(self, data: bytes, rank: int) -> None:
        """Raises `CheckpointError` if that rank is out of reach, as `_receive` does."""

    @abc.abstractmethod
    def _receive(self, rank: int) -> bytes | memoryview: ...

    def reduce(
        self,
        offer: Offer,
        combine: Combine[Offer],
        decide: Callable[[Offer], Answer],
        divide: Divide[Answer, Offer] | None = None,
    ) -> Answer:
        self._others_know = True
        offers = [offer, *map(self._offer_of, self._below)]
        try:
            if self.rank == 0:
                answer: Any = _first_failure(offers) or decide(combine(offers))
            else:
                answer = self._ask_above(offers, combine)
            if divide and not isinstance(answer, _Failure):
                own, *others = divide(answer, offers)
            else:
                own, *others = [answer] * len(offers)
        except Exception as error:
            self._answer([self._failure(error)] * len(self._below))
            raise
        self._answer(others)
        if isinstance(own, _Failure):
            raise own.seen_from(self.rank)
        self._others_know = False
        return own

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        self._others_know = False
        try:
            yield
        except Exception as error:
            if not self._others_know:
                failure: Any = self._failure(error)
                with contextlib.suppress(CheckpointError):
                    self.reduce(failure, concatenated, list)
            raise

    def _offer_of(self, rank: int) -> Any:
        try:
            return pickle.loads(self._receive(rank))
        except CheckpointError as error:
            return self._failure(error)

    def _ask_above(self, offers: list[Any], combine: Combine[Any]) -> Any:
        try:
            data = _pickled(_first_failure(offers) or (combine(offers) if self._below else offers[0]))
        except Exception as error:
            data = _pickled(self._failure(error))
        self._send(data, self._above)
        return pickle.loads(self._receive(self._above))

    def _answer(self, answers: Sequence[Any]) -> None:
        """Other squads come first, since they have further to go. An answer that several get is pickled once."""
        pickled: dict[int, bytes] = {}
        for rank, answer in zip(reversed(self._below), reversed(answers), strict=True):
            if id(answer) not in pickled:
                pickled = {id(answer): _pickled(answer)}
            with contextlib.suppress(CheckpointError):  # If that rank is gone, the next exchange finds out.
                self._send(pickled[id(answer)], rank)

    def _failure(self, error: Exception) -> _Failure:
        """Only our own errors are sure to survive pickling."""
        return _Failure(self.rank, error if isinstance(error, CheckpointError) else CheckpointError(repr(error)))


def _first_failure(offers: list[Any]) -> _Failure | None:
    return next((offer for offer in offers if isinstance(offer, _Failure)), None)


def _pickled(message: object) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
