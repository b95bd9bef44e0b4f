"""Find out which ranks see the same folder, and connect the machines if there is work for them."""

import contextlib
import logging
import os
import socket
import sys
import time
from functools import partial
from typing import NamedTuple

from tensorkeep.at_exit import await_at_exit
from tensorkeep.errors import CheckpointError
from tensorkeep.job.options import Options
from tensorkeep.storage.failures import attempting, delete_if_possible
from tensorkeep.storage.interface import Storage
from tensorkeep.storage.peers import TOKEN_BYTES, Address, ConnectedPeers, Machine, Peers, listen
from tensorkeep.team.team import Team, agree, from_leader, on_all_ranks

logger = logging.getLogger("tensorkeep")

_TO_APPEAR, _PAUSE = 5.0, 0.1
"""The seconds that a network file system gets to show a new file."""
_GRACE = 2.0


class _Seat(NamedTuple):
    folder: int
    """The same for the ranks that see the same folder. That of rank 0 is 0."""
    host: str
    node: str
    """As the launcher counts them."""


def find_peers(disk: Storage, team: Team, options: Options) -> Peers | None:
    """None if the ranks share the folder, and have no mirror's work to share. Collective."""
    copies = options.copies
    if team.size == 1 and not copies:
        return None
    folder = _folder_number(disk, team, options) if team.size > 1 and disk.traits.has_folders else 0
    seat = _Seat(folder, socket.gethostname(), os.environ.get("GROUP_RANK", ""))
    own, machines = team.exchange(seat, partial(_group_into_machines, disk.location, options))
    if not copies and (len(machines) == 1 or options.mirror is None):
        return None
    if copies and len(machines) < copies and team.rank == 0:
        logger.warning("copies=%d, but only %d of the machines have a folder of their own.", copies, len(machines))

    def address() -> Address | None:
        with attempting("open a port for the other machines"):
            return listen() if team.size > 1 and machines[own].rank == team.rank else None

    offer = on_all_ranks(team, address), os.urandom(TOKEN_BYTES)
    addresses, token = agree(team, offer, lambda offers: ([offers[one.rank][0] for one in machines], offers[0][1]))
    machines = [machine._replace(address=found) for machine, found in zip(machines, addresses, strict=True)]
    peers = ConnectedPeers(machines, own, team.rank, disk, copies)
    peers.connect(token, options.timeout)
    if peers.answers and not peers.leads:
        await_at_exit(partial(stay_for_leader, peers, options.timeout, until_exit=bool(copies)))
    return peers


def stay_for_leader(peers: Peers, timeout: float, *, until_exit: bool = False) -> None:
    """Keep this machine's files within reach, until rank 0 has closed its job, or until its process ends.

    After an exception, rank 0 may be waiting for this rank in the training, and so must be seen to close soon.
    """
    has_failed = peers.has_left or sys.exc_info()[1] is not None or (until_exit and hasattr(sys, "last_value"))
    with contextlib.suppress(OSError):
        peers.has_left = not peers.call(0, _wait_for_job, timeout, has_failed, until_exit, patient=True)


def _wait_for_job(peers: Peers, timeout: float, has_failed: bool, until_exit: bool) -> bool:
    if has_failed and not peers.is_closing.wait(_GRACE):
        return False
    if until_exit and not has_failed:
        time.sleep(timeout)  # The end of this process closes the connection.
    else:
        peers.is_closed.wait(timeout)
    return True


def _folder_number(disk: Storage, team: Team, options: Options) -> int:
    """Host names say nothing of mounts, so the ranks look for a file that one of them has just made."""

    def leave_probe() -> str | None:
        name = f".tensorkeep-probe-{os.urandom(8).hex()}"
        try:
            disk.publish(name, b"0", f"{name}-0")
        except OSError:  # It may be only for reading, or full. A save would say so.
            return None
        return name

    def look() -> int:
        assert probe
        if options.copies:
            with attempting(f"write into {disk.location}"):
                disk.publish(probe, b"%d" % team.rank, f"{probe}-{team.rank}")
        deadline = time.monotonic() + min(_TO_APPEAR, options.timeout / 2)
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError, ValueError):
                return int(disk.read(probe))
            time.sleep(_PAUSE)
            with contextlib.suppress(OSError):  # The system may remember that the folder did not exist.
                disk.prepare(())
        return team.rank

    probe = from_leader(team, leave_probe)
    if probe is None and options.copies:
        raise CheckpointError(f"Rank 0 cannot write into {disk.location}, which copies= needs. Is it full?")
    if probe is None:
        return 0
    try:
        return on_all_ranks(team, look)
    finally:
        delete_if_possible(disk, probe)


def _group_into_machines(place: str, options: Options, seats: list[_Seat]) -> list[tuple[int, list[Machine]]]:
    """For each rank, the number of its machine, and all machines."""
    apart = [rank for rank, seat in enumerate(seats) if seat.folder]
    if apart and not options.copies:
        raise CheckpointError(
            f"The ranks do not share a disk: rank {apart[0]}, on {seats[apart[0]].host}, sees another folder at "
            f"{place} than rank 0. Pass copies=2 to keep each file on two of the machines' own disks, or use a shared "
            "folder or an object store."
        )
    numbers: dict[object, int] = {}
    machines: list[Machine] = []
    keys = [seat.folder if options.copies else seat for seat in seats]
    for rank, key in enumerate(keys):
        if key not in numbers:
            numbers[key] = len(machines)
            machines.append(Machine(seats[rank].host, rank))
    return [(numbers[key], machines) for key in keys]
