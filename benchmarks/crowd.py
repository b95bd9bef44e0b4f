"""Thousands of ranks in one process, which run the real writer and count what each spends.

They take turns as greenlets, so a rank's CPU time is its own, whatever else the machine does. The tests use this too.
"""

import gc
import itertools
import math
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import greenlet

from tensorkeep.blocks.payload import Draft, Payload
from tensorkeep.format.record import HISTORY_PART, RNG_PART, Record
from tensorkeep.format.tree import Array, dict_node
from tensorkeep.storage.local import LocalFolder
from tensorkeep.team.relay import Relay
from tensorkeep.writing.writer import Writer

PARTS, SHAPES = 4, 10
_NOISE = memoryview(random.Random(0).randbytes(1 << 20))


@dataclass
class Spent:
    seconds: float = 0
    messages: int = 0
    nbytes: int = 0
    """Sent and received, as the messages are."""


class Member(Relay):
    def __init__(self, rank: int, size: int, inboxes: dict[tuple[int, int], deque[bytes]], ready: deque[int]) -> None:
        super().__init__(rank, size)
        self._inboxes, self._ready, self.spent = inboxes, ready, Spent()

    def _send(self, data: bytes, rank: int) -> None:
        self._inboxes[rank, self.rank].append(bytearray(data))  # The gloo channel makes this copy too.
        self._ready.append(rank)
        self._count(data)

    def _receive(self, rank: int) -> bytes:
        while not self._inboxes[self.rank, rank]:
            greenlet.getcurrent().parent.switch()
        self._count(data := self._inboxes[self.rank, rank].popleft())
        return data

    def _count(self, data: bytes) -> None:
        self.spent.messages += 1
        self.spent.nbytes += len(data)


def together(size: int, action: Callable[[Member], object]) -> list[Spent]:
    """Do the action on every rank."""
    inboxes, ready = defaultdict(deque), deque(range(size))
    members = [Member(rank, size, inboxes, ready) for rank in range(size)]
    tasks = [greenlet.greenlet(lambda member=member: action(member)) for member in members]
    gc.disable()  # A collection would charge one rank for the objects of all.
    try:
        while ready:
            rank, start = ready.popleft(), time.process_time()
            if not tasks[rank].dead:
                tasks[rank].switch()
                members[rank].spent.seconds += time.process_time() - start
    finally:
        gc.enable()
    assert all(task.dead for task in tasks), "some ranks wait for ever"
    return [member.spent for member in members]


class Crowd:
    """The writers of one run."""

    def __init__(self, folder: Path, size: int) -> None:
        self.writers = [Writer(LocalFolder(str(folder))) for _ in range(size)]
        self.records: list[Record | None] = [None] * size

    def save(self, step: int, draft_of: Callable[[int, int], Draft]) -> list[Spent]:
        """`draft_of` takes the step and the rank."""
        drafts = [draft_of(step, rank) for rank in range(len(self.writers))]

        def save(team: Member) -> None:
            writer, parent = self.writers[team.rank], self.records[team.rank]
            self.records[team.rank] = writer.write(drafts[team.rank], Record(step=step, time=0), parent, team)

        return together(len(self.writers), save)


@dataclass(frozen=True)
class Training:
    """Each rank has a row of each of its stage's tensors, except that every 20th tensor is replicated.

    A row is a few bytes. It is one block, like a shard of 1 MiB, so it costs as much to coordinate.
    """

    ranks: int
    tensors: int
    stages: int = 1

    @property
    def width(self) -> int:
        return self.ranks // self.stages

    def name(self, rank: int, number: int) -> tuple[str, str]:
        return f"part{number % PARTS}", f"stage{rank // self.width}.layer{number}.weight"

    def is_sharded(self, number: int) -> bool:
        return number % 20 != 19

    def row(self, step: int, rank: int, number: int) -> memoryview:
        """The first part is frozen."""
        holder = rank if self.is_sharded(number) else rank // self.width
        start = hash((step if number % PARTS else 0, holder, number)) % (len(_NOISE) - 64)
        return _NOISE[start : start + 16 + number % SHAPES]

    def draft(self, step: int, rank: int) -> Draft:
        parts, payloads, shards = defaultdict(dict), {}, itertools.count()

        def add(data: memoryview, rows: int = 1, **facts) -> Array:
            shape = rows, len(data)
            array = Array("uint8", shape, math.prod(shape), shard=next(shards) if "boxes" in facts else None)
            payloads[array] = Payload(data, "uint8", private=True, **facts)
            return array

        for number in range(self.tensors):
            (part, key), data = self.name(rank, number), self.row(step, rank, number)
            facts = {"is_parameter": True, "stable": number % PARTS == 0}
            if self.is_sharded(number):
                parts[part][key] = add(data, self.width, boxes=(((rank % self.width, 0), (1, len(data))),), **facts)
            else:
                parts[part][key] = add(data, replicated_in=rank // self.width, **facts)
        parts["progress"] = {"step": step, "tokens": step * rank}
        parts[RNG_PART] = {"torch": add(self.row(step, rank, 1)[1:])}
        parts[HISTORY_PART] = {str(at): add(self.row(at, 0, 1)[2:]) for at in range(step if rank == 0 else 0)}
        return Draft(dict_node({part: dict_node(entries) for part, entries in parts.items()}), payloads)
