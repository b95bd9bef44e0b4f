"""The ranks find each other through their process group's store, before they have connections of their own.

The store outlives meetings and even restarts, so what belongs to one meeting is stored under a random token.
"""

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, NoReturn

import torch.distributed as dist
from torch.distributed.distributed_c10d import PrefixStore

from tensorkeep.team.absence import PATIENCE, Absence, Member, describe
from tensorkeep.team.team import SilentRankError
from tensorkeep.tensors import private_torch

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1
_ROLL_CALL = 2.0
"""The seconds within which every rank that is at the meeting shows a pulse."""


def store_of(group: Any) -> Any:
    return PrefixStore("tensorkeep", private_torch.store_of(group))


def tell_host(group: Any) -> None:
    """Leave this rank's host in the store, in case it never comes to the meeting. This waits for no other rank."""
    with contextlib.suppress(RuntimeError):
        store_of(group).set(f"host/{group.rank()}", socket.gethostname())


class Meeting:
    def __init__(self, group: Any, timeout: float) -> None:
        self._store, self._rank, self._timeout = store_of(group), group.rank(), timeout
        self._job_ranks: list[int] = dist.get_process_group_ranks(group)
        self._others = [other for other in range(group.size()) if other != self._rank]
        self._token = os.urandom(8).hex()
        self._is_abandoned = False
        self._leaders_host: str | None = None

    def attend(self, seconds: float) -> tuple[str, list[Member]]:
        """Wait so long for all ranks. Returns the name that rank 0 has chosen, and who has come. Collective."""
        outcome: Future[tuple[str, list[Member]]] = Future()

        def attend() -> None:
            try:
                outcome.set_result(self._attend(time.monotonic() + seconds))
            except Exception as error:
                outcome.set_exception(error)

        # A call to the store never returns while the process that serves it is stopped.
        threading.Thread(target=attend, name="tensorkeep-meeting", daemon=True).start()
        try:
            if not wait([outcome], seconds + _ROLL_CALL + PATIENCE).done:
                raise self._without_store(Absence.FROZEN)
            return outcome.result()
        except RuntimeError as error:
            raise self._without_store(Absence.GONE) from error
        finally:
            self._is_abandoned = True

    def excuse(self, reason: str) -> None:
        """Say why this rank leaves, so that the others do not blame it."""
        with contextlib.suppress(RuntimeError):
            self._store.set(f"finding/{self._token}", reason)

    def _attend(self, deadline: float) -> tuple[str, list[Member]]:
        store, host = self._store, socket.gethostname()
        store.set(f"token/{self._rank}", self._token)
        store.set(f"host/{self._rank}", host)
        for neighbour in self._on_this_machine():
            store.compare_set(f"host/{neighbour}", "", host)
        if self._rank == 0:
            name, awaited = self._token, set(self._others)
            self._wait_until(lambda: self._invite(awaited), deadline)
            store.set(f"{name}/members", json.dumps(self._members()))
        else:
            self._wait_until(self._is_invited, deadline)
            name = self._read(f"answer/{self._token}")
            store.set(f"{name}/confirmed/{self._rank}", "")
            self._wait_until(lambda: store.check([f"{name}/members"]), deadline)
        return name, [Member(*member) for member in json.loads(self._read(f"{name}/members"))]

    def _invite(self, awaited: set[int]) -> bool:
        """Rank 0 answers each rank's latest token, until that rank has confirmed. Returns whether all have."""
        for other in list(awaited):
            if self._store.check([f"{self._token}/confirmed/{other}"]):
                awaited.remove(other)
            elif token := self._read(f"token/{other}"):
                self._store.set(f"answer/{token}", self._token)
        return not awaited

    def _is_invited(self) -> bool:
        self._leaders_host = self._leaders_host or self._read("host/0")
        return bool(self._read(f"answer/{self._token}"))

    def _wait_until(self, is_done: Callable[[], bool], deadline: float) -> None:
        """Whoever runs out of time first finds out who is missing, and tells the others."""
        if self._poll(is_done, deadline):
            return
        before = self._pulses()
        if not self._poll(is_done, time.monotonic() + _ROLL_CALL):
            self._give_up([other for other, pulse in self._pulses().items() if pulse == before[other]])

    def _poll(self, is_done: Callable[[], bool], deadline: float) -> bool:
        pause = _FIRST_PAUSE
        while not is_done():
            self._store.add(f"pulse/{self._rank}", 1)
            if finding := self._read(f"finding/{self._token}"):
                self._leave(finding)
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
            if self._is_abandoned:
                raise SilentRankError("This rank has stopped waiting for the others.")
        return True

    def _pulses(self) -> dict[int, int]:
        return {other: self._store.add(f"pulse/{other}", 0) for other in self._others}

    def _give_up(self, without_pulse: list[int]) -> NoReturn:
        tokens = {rank: self._read(f"token/{rank}") for rank in range(len(self._job_ranks))}
        excuses = {other: self._read(f"finding/{tokens[other]}") for other in without_pulse}
        absent = {other: Absence.NEVER_CAME for other, excuse in excuses.items() if not excuse}
        if excuses and not absent:
            finding = f"Other ranks had given up already. {next(iter(excuses.values()))}"
        else:
            finding = describe(absent, self._members(), self._timeout)
        for rank, token in tokens.items():
            if rank not in excuses:
                self._store.set(f"finding/{token}", finding)
        self._leave(finding)

    def _leave(self, finding: str) -> NoReturn:
        if self._rank == 0:  # The store may end with this process, and the others have yet to read the finding.
            time.sleep(10 * _LONGEST_PAUSE)
        raise SilentRankError(finding)

    def _without_store(self, absence: Absence) -> SilentRankError:
        leader = Member(0, (self._job_ranks[0] == 0 and self._leaders_host) or os.environ.get("MASTER_ADDR"))
        return SilentRankError(
            "The ranks cannot meet, since their process group's store is out of reach. Unless a launcher serves it, "
            f"it went with the first rank, whose own log may say why. {describe({0: absence}, [leader], self._timeout)}"
        )

    def _members(self) -> list[Member]:
        return [Member(rank, self._read(f"host/{position}") or None) for position, rank in enumerate(self._job_ranks)]

    def _on_this_machine(self) -> list[int]:
        """The other ranks that torchrun has started here. They may be too stuck to tell their host themselves."""
        try:
            first = self._job_ranks[self._rank] - int(os.environ["LOCAL_RANK"])
            here = range(first, first + int(os.environ["LOCAL_WORLD_SIZE"]))
        except (KeyError, ValueError):
            return []
        return [other for other in self._others if self._job_ranks[other] in here]

    def _read(self, key: str) -> str:
        """Empty if there is no such key, for which the store's own `get` would wait."""
        return str(self._store.get(key).decode()) if self._store.check([key]) else ""
