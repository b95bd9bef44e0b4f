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
from tensorkeep.team.absence import PATIENCE
from tensorkeep.team.meeting import Meeting, store_of, tell_host
from tensorkeep.team.roll_call import RollCall, Wait
from tensorkeep.team.team import Answer, Offer, SilentRankError, Solo, Team
from tensorkeep.tensors.memory import memory_of


class Ranks(NamedTuple):
    training: Team
    """For the training thread."""
    saving: Team
    """For whichever thread is saving."""


def introduce(group: Any) -> None:
    """Let the other ranks name this one's host, should it hang before it connects. This is not collective."""
    if _has_process_group():
        group = dist.group.WORLD if group is None else group
        if isinstance(group, dist.ProcessGroup) and group.size() > 1:
            tell_host(group)


def connect(group: Any, timeout: float) -> Ranks:
    """Collective, unless the run is one process's."""
    if group is False:
        return Ranks(Solo(), Solo())
    if not _has_process_group():
        if int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise CheckpointError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group yet, so every rank "
                "would write as if alone. Call torch.distributed.init_process_group first, or pass group=False to Run."
            )
        return Ranks(Solo(), Solo())
    group = group or dist.group.WORLD
    if group.size() == 1:
        return Ranks(Solo(), Solo())
    meeting = Meeting(group, timeout)
    name, members = meeting.attend(timeout)
    training, saving, spare = (
        _open_gloo(group, f"{name}/{purpose}", meeting, timeout) for purpose in ("training", "saving", "roll call")
    )
    roll_call = RollCall(spare, group.rank(), members, timeout)
    return Ranks(Channel(training, roll_call, Wait.TRAINING), Channel(saving, roll_call, Wait.SAVING))


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _open_gloo(group: Any, name: str, meeting: Meeting, timeout: float) -> Any:
    """Not by `new_group`: a last save must outlive `destroy_process_group`, and other groups' ranks need not join."""
    store, began = PrefixStore(name, store_of(group)), time.monotonic()
    try:
        return dist.ProcessGroupGloo(store, group.rank(), group.size(), datetime.timedelta(seconds=timeout))
    except RuntimeError as error:
        reason = (
            "All ranks have arrived, but they cannot connect to each other through gloo, which checkpoints use "
            "even if the training does not. A host name that resolves to a loopback address has that effect. Set "
            f"GLOO_SOCKET_IFNAME to a network interface that all machines share, such as eth0. The cause: {error}"
        )
        if time.monotonic() - began < timeout:
            meeting.excuse(reason)
        else:  # A rank may have been lost since it arrived. All others have then run out of time just now.
            Meeting(group, timeout).attend(PATIENCE)
        raise CheckpointError(reason) from error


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

    def __init__(self, gloo: Any, roll_call: RollCall, wait: Wait) -> None:
        self.rank: int = gloo.rank()
        self.size: int = gloo.size()
        self._gloo, self._roll_call, self._wait = gloo, roll_call, wait

    def maximum(self, values: list[int]) -> list[int]:
        tensor = torch.tensor(values, device="cpu")
        self._complete("allreduce", tensor, dist.ReduceOp.MAX)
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
        for tensor in (torch.tensor([len(data)], device="cpu"), data):
            self._complete("send", [tensor], rank, 0)

    def _receive(self, rank: int) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._complete("recv", [length], rank, 0)
        data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        self._complete("recv", [data], rank, 0)
        return pickle.loads(memory_of(data))

    def _complete(self, operation: str, *arguments: Any) -> None:
        """The operation comes by name, since a bound method in an error's traceback would keep the connections open."""
        roll_call = self._roll_call
        if self._gloo is None:
            raise SilentRankError(roll_call.finding())
        roll_call.waiting_since[self._wait] = time.monotonic()
        try:
            getattr(self._gloo, operation)(*arguments).wait()
        except RuntimeError as error:
            roll_call.reply()
            self._gloo = None  # This closes the connections, so that no rank goes on waiting for this one.
            raise SilentRankError(roll_call.finding()) from error
        finally:
            if self._gloo is not None:
                del roll_call.waiting_since[self._wait]
