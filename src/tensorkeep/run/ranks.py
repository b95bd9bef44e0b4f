"""The ranks of a distributed run, on gloo channels of their own that never meet the training's collectives."""

import contextlib
import datetime
import functools
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import PrefixStore, _get_process_group_store

from tensorkeep.catalog.team import Answer, Offer, Solo, Team
from tensorkeep.errors import CheckpointError
from tensorkeep.values.memory import memory_of


class Ranks(NamedTuple):
    training: Team
    """For the training thread."""
    saving: Team
    """For whichever thread is saving."""

    def maximum(self, values: list[int]) -> list[int]:
        """Over all ranks, in one round."""
        return self.training.maximum(values) if isinstance(self.training, Channel) else values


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
    store = _get_process_group_store(group)
    number = store.add(f"tensorkeep/connections/{group.rank()}", 1)
    return Ranks(*(Channel(PrefixStore(f"tensorkeep/{number}/{use}", store), group, timeout) for use in Ranks._fields))


class _Failure(NamedTuple):
    error: BaseException


class Channel:
    """Messages are pickled, as in torch's collectives. They pass between one job's ranks, never through a file."""

    def __init__(self, store: Any, group: Any, timeout: float) -> None:
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._timeout = timeout
        with self._answering("Another rank"):
            self._gloo: Any = dist.ProcessGroupGloo(store, self.rank, self.size, datetime.timedelta(seconds=timeout))

    def maximum(self, values: list[int]) -> list[int]:
        tensor = torch.tensor(values, device="cpu")
        with self._answering("Another rank"):
            self._gloo.allreduce(tensor, dist.ReduceOp.MAX).wait()
        return tensor.tolist()

    def exchange(self, offer: Callable[[], Offer], decide: Callable[[list[Offer]], Sequence[Answer]]) -> Answer:
        own = self._attempt(offer)
        if self.rank:
            self._send(self._portable(own), 0)
            answer = self._receive(0)
        else:
            offers = [own, *(self._attempt(functools.partial(self._receive, rank)) for rank in range(1, self.size))]
            answers = next((offer for offer in offers if isinstance(offer, _Failure)), None) or self._attempt(
                lambda: decide(offers)
            )
            for rank in range(1, self.size):
                # If it is gone, the next exchange finds that out.
                with contextlib.suppress(CheckpointError):
                    self._send(self._portable(answers) if isinstance(answers, _Failure) else answers[rank], rank)
            answer = answers if isinstance(answers, _Failure) else answers[0]
        if isinstance(answer, _Failure):
            raise (own if isinstance(own, _Failure) else answer).error
        return answer  # type: ignore[no-any-return]

    def _attempt(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Exception as error:
            return _Failure(error)

    def _portable(self, message: Any) -> Any:
        if not isinstance(message, _Failure) or str(message.error).startswith("On rank "):
            return message
        error = message.error
        cls, text = (type(error), str(error)) if isinstance(error, CheckpointError) else (CheckpointError, repr(error))
        return _Failure(cls(f"On rank {self.rank}: {text}"))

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
            raise CheckpointError(
                f"{who} has died, or did not make the same call within {self._timeout:g} s. Every rank must call "
                "resume, save and end_step; for a run that one rank uses alone, pass group=False."
            ) from error
