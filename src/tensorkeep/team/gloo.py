"""The ranks of a distributed run, on gloo channels of their own that never meet the training's collectives."""

import contextlib
import copy
import datetime
import os
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import PrefixStore

from tensorkeep.errors import CheckpointError
from tensorkeep.team.team import Answer, Offer, SilentRankError, Solo, Team
from tensorkeep.tensors import private_torch
from tensorkeep.tensors.memory import memory_of

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1


def silent_rank(who: str, timeout: float) -> SilentRankError:
    return SilentRankError(
        f"{who} has died, or did not make the same call within {timeout:g} s. Every rank must call resume, save and "
        "end_step; for a run that one rank uses alone, pass group=False."
    )


def meet(store: Any, rank: int, size: int, timeout: float) -> str:
    """Rank 0 chooses the name. It answers each rank's latest token with it, until that rank has confirmed it."""
    token, backoff = os.urandom(8).hex(), _Backoff(timeout)
    if rank > 0:
        store.set(f"token/{rank}", token)
        while not store.check([f"answer/{token}"]):
            backoff.wait_for("Rank 0")
        name: str = store.get(f"answer/{token}").decode()
        store.set(f"{name}/confirmed/{rank}", "")
        return name
    waiting = list(range(1, size))
    while waiting:
        for other in waiting:
            if store.check([f"token/{other}"]):
                other_token = store.get(f"token/{other}").decode()
                store.set(f"answer/{other_token}", token)
        backoff.wait_for(f"Rank {waiting[0]}")
        waiting = [other for other in waiting if not store.check([f"{token}/confirmed/{other}"])]
    return token


class _Backoff:
    def __init__(self, timeout: float) -> None:
        self._timeout, self._deadline, self._pause = timeout, time.monotonic() + timeout, _FIRST_PAUSE

    def wait_for(self, who: str) -> None:
        if time.monotonic() > self._deadline:
            raise silent_rank(who, self._timeout)
        time.sleep(self._pause)
        self._pause = min(1.5 * self._pause, _LONGEST_PAUSE)


class Ranks(NamedTuple):
    training: Team
    """For the training thread."""
    saving: Team
    """For whichever thread is saving."""


def connect(group: Any, timeout: float) -> Ranks:
    """Collective, unless the run is one process's."""
    if group is False:
        return Ranks(Solo(), Solo())
    if not (dist.is_available() and dist.is_initialized()):
        if int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise CheckpointError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group yet, so every rank "
                "would write as if alone. Call torch.distributed.init_process_group first, or pass group=False to Run."
            )
        return Ranks(Solo(), Solo())
    group = group or dist.group.WORLD
    if group.size() == 1:
        return Ranks(Solo(), Solo())
    # Not `new_group`: a last save must outlive `destroy_process_group`, and other groups' ranks need not join in.
    store = PrefixStore("tensorkeep", private_torch.store_of(group))
    meeting = meet(store, group.rank(), group.size(), timeout)
    training = Channel(PrefixStore(f"{meeting}/training", store), group, timeout)
    saving = Channel(PrefixStore(f"{meeting}/saving", store), group, timeout)
    return Ranks(training, saving)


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


class Channel:
    """A `Team` on gloo. Messages are pickled, as in torch's collectives, and pass only between one job's ranks."""

    _others_know = False
    """Whether the error that is on its way up came out of an exchange, so that the other ranks have it too."""

    def __init__(self, store: Any, group: Any, timeout: float) -> None:
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._timeout = timeout
        try:
            self._gloo: Any = dist.ProcessGroupGloo(store, self.rank, self.size, datetime.timedelta(seconds=timeout))
        except RuntimeError as error:
            raise CheckpointError(
                "All ranks have arrived, but they cannot connect to each other through gloo, which checkpoints use "
                "even if the training does not. A host name that resolves to a loopback address has that effect. Set "
                f"GLOO_SOCKET_IFNAME to a network interface that all machines share, such as eth0. The cause: {error}"
            ) from error

    def maximum(self, values: list[int]) -> list[int]:
        tensor = torch.tensor(values, device="cpu")
        with self._answering("Another rank"):
            self._gloo.allreduce(tensor, dist.ReduceOp.MAX).wait()
        return tensor.tolist()

    def exchange(self, offer: Offer, decide: Callable[[list[Offer]], Sequence[Answer]]) -> Answer:
        self._others_know = True
        answer: Answer = self._lead(offer, decide) if self.rank == 0 else self._follow(offer)
        self._others_know = False
        return answer

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        self._others_know = False
        try:
            yield
        except Exception as error:
            if not self._others_know:
                with contextlib.suppress(CheckpointError):
                    self.exchange(self._failure(error), list)
            raise

    def _follow(self, offer: Any) -> Any:
        self._send(offer, 0)
        answer = self._receive(0)
        if isinstance(answer, _Failure):
            raise answer.seen_from(self.rank)
        return answer

    def _lead(self, own_offer: Any, decide: Callable[[list[Any]], Sequence[Any]]) -> Any:
        offers = [own_offer, *map(self._offer_of, range(1, self.size))]
        for offer in offers:
            if isinstance(offer, _Failure):
                self._answer([offer] * self.size)
                raise offer.seen_from(self.rank)
        try:
            answers = decide(offers)
        except Exception as error:
            self._answer([self._failure(error)] * self.size)
            raise
        self._answer(answers)
        return answers[0]

    def _offer_of(self, rank: int) -> Any:
        try:
            return self._receive(rank)
        except CheckpointError as error:
            return self._failure(error)

    def _answer(self, answers: Sequence[Any]) -> None:
        for rank in range(1, self.size):
            with contextlib.suppress(CheckpointError):  # If that rank is gone, the next exchange finds out.
                self._send(answers[rank], rank)

    def _failure(self, error: Exception) -> _Failure:
        """Only our own errors are sure to survive pickling."""
        return _Failure(self.rank, error if isinstance(error, CheckpointError) else CheckpointError(repr(error)))

    def _send(self, message: Any, rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(message, pickle.HIGHEST_PROTOCOL)), dtype=torch.uint8)
        with self._answering(f"Rank {rank}"):
            for tensor in (torch.tensor([len(data)], device="cpu"), data):
                self._gloo.send([tensor], rank, 0).wait()

    def _receive(self, rank: int) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        with self._answering(f"Rank {rank}"):
            self._gloo.recv([length], rank, 0).wait()
            data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
            self._gloo.recv([data], rank, 0).wait()
        return pickle.loads(memory_of(data))

    @contextlib.contextmanager
    def _answering(self, who: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise silent_rank(who, self._timeout) from error
