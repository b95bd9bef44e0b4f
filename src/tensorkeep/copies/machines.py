"""Make one run of what the machines of a job hold, and mend a damaged copy from another machine's. For rank 0.

A machine may be new, or back from an earlier job. It may even have saves that the others never had, under numbers that
they have used since.
"""

import contextlib
import logging
import math
import posixpath
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from tensorkeep.catalog.by_name import id_at
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.garbage import collect_garbage
from tensorkeep.catalog.spread import SpreadFolder
from tensorkeep.catalog.stored import run_fetcher
from tensorkeep.copies.carrying import read_in_ranges
from tensorkeep.copies.repair.donors import used_blocks
from tensorkeep.errors import DamagedError
from tensorkeep.format.names import DATA, DATA_NAME, FOLDERS, NOTES, RECORD_NAME, RECORDS, number_of
from tensorkeep.format.notes import Entry
from tensorkeep.format.record import read_record
from tensorkeep.storage.interface import Storage
from tensorkeep.storage.local import final_name
from tensorkeep.storage.peers import Peers

logger = logging.getLogger("tensorkeep")


class _Head(NamedTuple):
    """A machine's highest record that can be read."""

    number: int
    id: str
    step: int
    training: str


def unite(run: SpreadFolder) -> None:
    """Afterwards all machines have the same records and notes, and each file that is left is on enough of them."""
    peers = run.peers
    assert peers
    machines_at: dict[_Head, list[int]] = defaultdict(list)
    for machine, head in enumerate(run.on_every_machine(_survey)):
        if head:
            machines_at[head].append(machine)
    if not machines_at:
        return
    if len(machines_at) > 1:
        _choose_history(run, peers, machines_at)
    run.sync(RECORDS)
    run.sync(NOTES)
    catalog = Catalog(run)
    collect_garbage(catalog)
    holders = run.list_data()
    for name, size in {name: size for entry in catalog.entries() for name, size in entry.sizes().items()}.items():
        whole = [machine for machine, found in holders.get(name, {}).items() if found == size]
        if whole and len(whole) < len(holders[name]):
            run.copy_over(name, whole[0], holders[name].keys() - whole)
    run.replicate(up_to=catalog.highest)


def mend_from_peers(run: SpreadFolder, entry: Entry) -> tuple[bool, set[str]]:
    """Have each machine check its copies of a checkpoint's files.

    Returns whether any was replaced, and the files of which no machine has a sound copy.
    """
    assert entry.record.index
    is_mended = False
    for _ in range(2):  # A machine whose index is damaged can check its other files only after that is mended.
        damaged, holders = run.on_every_machine(_damaged_here, entry), run.list_data()
        sound = {name: [one for one in holders.get(name, ()) if name not in damaged[one]] for name in entry.sizes()}
        for name, machines in sound.items():
            if machines and len(machines) < len(holders[name]):
                run.copy_over(name, machines[0], holders[name].keys() - machines)
                is_mended = True
        if not any(entry.record.index.name in names for names in damaged):
            break
    lost = {name for name, machines in sound.items() if not machines}
    return is_mended, set(sound) if entry.record.index.name in lost else lost


def _choose_history(run: SpreadFolder, peers: Peers, machines_at: dict[_Head, list[int]]) -> None:
    """Of the histories that no other goes on from, that with the newest checkpoint whose files are all here wins."""

    def goes_on_from(later: _Head, head: _Head) -> bool:
        if later.number <= head.number:
            return False
        return any(peers.call(machine, _id_at, head.number) == head.id for machine in machines_at[later])

    ends = [head for head in machines_at if not any(goes_on_from(other, head) for other in machines_at)]
    sizes = {name: set(holders.values()) for name, holders in run.list_data().items()}
    winner = max(ends, key=lambda head: (peers.call(machines_at[head][0], _newest_whole, sizes), head.number))
    needed, removals = peers.call(machines_at[winner][0], _needs)
    for head, machines in machines_at.items():
        if goes_on_from(winner, head):
            for machine in machines:
                peers.call(machine, _forget_removals, removals)
        elif head != winner:
            # Like any line that is left behind, it stays only if it got further.
            is_kept = head.step > winner.step or head.training != winner.training
            aside = f"left-behind-{head.id[:8]}" if is_kept else None
            for machine in machines:
                peers.call(machine, _leave_history, needed, aside)
                if aside:
                    logger.warning(
                        "%s on %s held another training, or another line of it, up to step %d. That is now in %s.",
                        *(run.location, peers.machines[machine], head.step, posixpath.join(run.location, aside)),
                    )


# What one machine does with its own disk


def _survey(peers: Peers) -> _Head | None:
    """This also deletes the copies that a killed job had begun."""
    disk, numbers = peers.disk, []
    for folder in FOLDERS:
        names = disk.names(folder)
        numbers += [number_of(name, RECORD_NAME) or 0 for name in names] if folder == RECORDS else []
        for name in names:
            if final_name(name) != name:
                disk.discard_unfinished(f"{folder}/{final_name(name)}")
    for number in sorted(filter(None, numbers), reverse=True):
        with contextlib.suppress(DamagedError):
            record = read_record(disk, number)
            return _Head(number, record.id, record.step, record.training_id)
    return None


def _id_at(peers: Peers, number: int) -> str | None:
    return id_at(peers.disk, number)


def _newest_whole(peers: Peers, sizes: dict[str, set[int]]) -> float:
    """Its time. Nothing else orders the saves of two histories."""
    entries = [entry for entry in Catalog(peers.disk).refresh().entries() if not entry.thinned]
    whole = [entry for entry in entries if all(size in sizes.get(name, ()) for name, size in entry.sizes().items())]
    return max((entry.record.time for entry in whole), default=-math.inf)


def _needs(peers: Peers) -> tuple[set[str], set[str]]:
    """The data files of its checkpoints, and its markers of removals."""
    needed = {name for entry in Catalog(peers.disk).refresh().entries() for name in entry.record.sizes()}
    return needed, {name for name in peers.disk.names(NOTES) if name.endswith(".removed")}


def _forget_removals(peers: Peers, known: Collection[str]) -> None:
    """What someone removed on a machine while it was away is not removed from the run."""
    for name in peers.disk.names(NOTES):
        if name.endswith(".removed") and name not in known:
            peers.disk.delete(f"{NOTES}/{name}")
    peers.disk.sync(NOTES)


def _leave_history(peers: Peers, needed: Collection[str], aside: str | None) -> None:
    """The records go last and the highest of them very last, so that after a kill the next job does this again."""
    disk = peers.disk
    ours = {folder: sorted(name for name in disk.names(folder) if name[:8].isdigit()) for folder in FOLDERS}
    for folder in FOLDERS if aside else ():
        for name in ours[folder]:
            _keep_as(disk, f"{folder}/{name}", f"{aside}/{folder}/{name}")
        disk.sync(f"{aside}/{folder}")
    ours[DATA] = [name for name in ours[DATA] if DATA_NAME.fullmatch(name) and name not in needed]
    ours[RECORDS].sort(key=lambda name: number_of(name, RECORD_NAME) or 0)
    for folder in (DATA, NOTES, RECORDS):
        for name in ours[folder]:
            disk.delete(f"{folder}/{name}")
        disk.sync(folder)


def _keep_as(disk: Storage, name: str, new_name: str) -> None:
    if disk.stat(new_name) is None and not disk.link(new_name, disk, name):
        disk.put(new_name, partial(read_in_ranges, disk, name, disk.size(name)), overwrite=True)


def _damaged_here(peers: Peers, entry: Entry) -> set[str]:
    assert entry.record.index
    here = set(peers.disk.names(DATA))
    blocks = used_blocks(peers.run, entry.record, entry.parts)
    if blocks is None:
        return here & {entry.record.index.name}
    fetcher = run_fetcher(peers.run, unreadable_is_damage=True)
    damage = fetcher.check(block for block in blocks if block.file.name in here)
    return here & {posixpath.basename(found.file) for found in damage.values()}
