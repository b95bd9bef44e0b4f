"""Find out whom the ranks are waiting for, once a wait has failed.

Gloo's error cannot tell: it names a neighbour, which may only have given up first. Nor can the store, which usually
lives and dies with rank 0. So each rank has an inbox, on connections that nothing else uses, and every rank sends one
reply to all: when its own wait fails, or when it finds another's reply. Gloo fills the inbox without Python's help, so
a reply is there to be read long after its sender has left.
"""

import contextlib
import enum
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tensorkeep.team.absence import PATIENCE, Absence, Member, describe

_LOOK_EVERY = 0.25
_REPLY_TAG, _PROBE_TAG = 0, 1
_GLOO_ROUNDING = 0.002


class Wait(enum.IntEnum):
    """A training may be held up by its own save, so a wait also excuses a rank from those below it."""

    NONE = 1
    TRAINING = 2
    SAVING = 3


class _Reply(NamedTuple):
    """A byte for each field. None is 0, so a 0 shows that the reply has not arrived."""

    waiting: int
    """The highest `Wait` that the rank is in."""
    overdue: int
    """The highest that has lasted for the whole timeout."""


_REPLY_SIZE = len(_Reply._fields)


class RollCall:
    def __init__(self, gloo: Any, rank: int, members: Sequence[Member], timeout: float) -> None:
        self._gloo, self._rank, self._members, self._timeout = gloo, rank, members, timeout
        self.waiting_since: dict[Wait, float] = {}
        """The channels enter their waits here. One that has failed stays."""
        self._others = [other for other in range(len(members)) if other != rank]
        self._inbox = bytearray(_REPLY_SIZE * len(members))
        self._slots = torch.frombuffer(self._inbox, dtype=torch.uint8).split(_REPLY_SIZE)
        self._transfers: list[Any] = []
        """Never waited for, since gloo closes all of a group's connections when a wait times out."""
        self._replying = threading.Lock()
        self._finding: str | None = None
        for other in self._others:
            self._begin(gloo.recv, self._slots[other], other, _REPLY_TAG)
        is_over = threading.Event()
        weakref.finalize(self, is_over.set)
        watch = (self._inbox, weakref.WeakMethod(self.reply), is_over)
        threading.Thread(target=_reply_when_called, args=watch, name="tensorkeep-roll-call", daemon=True).start()

    def reply(self) -> None:
        """Tell all ranks what this one is waiting in, unless it has."""
        with self._replying:
            if self._reply_of(self._rank):
                return
            waits, long_ago = dict(self.waiting_since), time.monotonic() - self._timeout + _GLOO_ROUNDING
            overdue = [wait for wait, since in waits.items() if since <= long_ago]
            reply = _Reply(max(waits, default=Wait.NONE), max(overdue, default=Wait.NONE))
            self._inbox[_span(self._rank)] = bytes(reply)
            for other in self._others:
                self._begin(self._gloo.send, self._slots[self._rank], other, _REPLY_TAG)

    def finding(self) -> str:
        """Sentences that name the missing ranks. Call `reply` first."""
        if self._finding is None:
            self._finding = describe(self._find_absent(), self._members, self._timeout)
        return self._finding

    def _find_absent(self) -> dict[int, Absence]:
        deadline = time.monotonic() + PATIENCE
        silent, gone = set(self._others), set[int]()
        while silent and time.monotonic() < deadline:
            time.sleep(_LOOK_EVERY)
            gone.update(other for other in silent if not self._is_connected(other))
            silent = {other for other in silent - gone if not self._reply_of(other)}
        replies = {rank: reply for rank in range(len(self._members)) if (reply := self._reply_of(rank))}
        unheard = {other: Absence.GONE if other in gone else Absence.FROZEN for other in self._others}
        return {other: why for other, why in unheard.items() if other not in replies} | _late(replies)

    def _reply_of(self, rank: int) -> _Reply | None:
        fields = self._inbox[_span(rank)]
        return _Reply(*fields) if all(fields) else None

    def _is_connected(self, other: int) -> bool:
        return self._begin(self._gloo.recv, self._slots[other], other, _PROBE_TAG)

    def _begin(self, transfer: Callable[..., Any], slot: torch.Tensor, other: int, tag: int) -> bool:
        """Returns False if the other end has closed the connection."""
        with contextlib.suppress(RuntimeError):
            self._transfers.append(transfer([slot], other, tag))
            return True
        return False


def _span(rank: int) -> slice:
    return slice(rank * _REPLY_SIZE, (rank + 1) * _REPLY_SIZE)


def _late(replies: Mapping[int, _Reply]) -> dict[int, Absence]:
    """Nobody is late before the timeout: when a death ends a wait, healthy ranks may still be in their step."""
    overdue = max(reply.overdue for reply in replies.values())
    return {rank: Absence.LATE for rank, reply in replies.items() if reply.waiting < overdue}


def _reply_when_called(
    inbox: bytearray, reply: Callable[[], Callable[[], None] | None], is_over: threading.Event
) -> None:
    """It polls, since a thread that waits inside gloo can abort the process when Python exits."""
    empty = bytes(len(inbox))
    while inbox == empty:
        if is_over.wait(_LOOK_EVERY):
            return
    if send := reply():
        send()
