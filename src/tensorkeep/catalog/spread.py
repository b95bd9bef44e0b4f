"""A run whose folder lies on the own disks of several machines, as one place.

A file is written to the disk of the rank that makes it. `sync`, which makes a name durable in a folder, here makes it
outlast a machine: on rank 0 it gets each data file onto `copies` machines, and all else onto every machine. So the
commit, the prune and the mirror need to know nothing of machines. Rank 0 alone keeps the machines level, and knows
where each file is. The other ranks ask it.
"""

import contextlib
import errno
import itertools
import posixpath
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import xxhash

from tensorkeep.blocks.parallel import in_batches, in_parallel
from tensorkeep.format.names import DATA, DATA_NAME, FOLDERS, SAFETENSORS, number_of
from tensorkeep.format.seal import is_intact
from tensorkeep.format.share import SHARE, write_share
from tensorkeep.storage.failures import delete_if_possible
from tensorkeep.storage.interface import Chunk, Chunks, Stat, Storage, size_if_present
from tensorkeep.storage.peers import LostMachineError, Peers

Result = TypeVar("Result")
Holders = dict[int, int]
"""The size of a file, by each machine that has it."""

_PIECE = 4 << 20
_FILES_AT_ONCE = 4
_MACHINES_AT_ONCE = 256
_LARGEST_INDEX_EVERYWHERE = 16 << 20


class Pull(NamedTuple):
    name: str
    size: int
    holder: int


class SpreadFolder:
    """Until it has joined its peers, it is this machine's folder."""

    def __init__(self, disk: Storage) -> None:
        self.disk, self.location, self.identity, self.traits = disk, disk.location, disk.identity, disk.traits
        self.local_path, self.prepare, self.evict = disk.local_path, disk.prepare, disk.evict
        self.write, self.overwrite, self.discard_unfinished = disk.write, disk.overwrite, disk.discard_unfinished
        self.peers: Peers | None = None
        self._holders: dict[str, Holders] = {}
        """On rank 0, as of the last listing. On the others, the answers so far. Threads replace it at any time."""
        self._levelling = threading.RLock()

    def join(self, peers: Peers) -> None:
        self.peers, self._holders, peers.run = peers, {}, self

    # Reading

    def names(self, folder: str) -> list[str]:
        """What only a lost machine has is left out."""
        if self.peers and folder == DATA:
            with contextlib.suppress(LostMachineError):
                return list(self._on_leader(SpreadFolder.list_data))
        elif self.peers and self.peers.leads and folder in FOLDERS:
            with contextlib.suppress(OSError):  # The next sync insists.
                self._level(folder, durably=False)  # A command on another machine may have added a pin.
        return self.disk.names(folder)

    def stat(self, name: str) -> Stat | None:
        found = self.disk.stat(name)
        size = size_if_present(self, name) if found is None and self._is_spread(name) else None
        return found if size is None else Stat(size, 0, is_folder=False)

    def size(self, name: str) -> int:
        try:
            return self.disk.size(name)
        except FileNotFoundError:
            if not self._is_spread(name):
                raise
        return max(self._locate(name).values())

    def read(self, name: str) -> bytes:
        if self.peers and name == SHARE:  # No file is out of reach from here.
            raise _absent(name)
        if self._is_spread(name):
            data = bytearray(self.size(name))
            self.read_into(name, 0, [memoryview(data)])
            return bytes(data)
        own = self.disk.read(name)
        if not self.peers or posixpath.dirname(name) not in FOLDERS or is_intact(own):
            return own
        sound = next(filter(is_intact, self._on_machines(_read_if_present, name, tolerant=True).values()), None)
        if sound:
            with contextlib.suppress(OSError):
                self.disk.put(name, lambda: [sound], overwrite=True)
        return sound or own

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        try:
            self.disk.read_into(name, offset, buffers)
            return
        except FileNotFoundError:
            if not (self.peers and self._is_spread(name)):
                raise
        known = self._holders.get(posixpath.basename(name), {})
        for is_fresh in (False, True):
            for machine in self._in_turn(self._locate(name) if is_fresh else known):
                with contextlib.suppress(FileNotFoundError, LostMachineError):
                    self.peers.read_into(machine, name, offset, buffers)
                    return
        raise self._absence(name)

    def free_bytes(self) -> int | None:
        """On rank 0, the room for the whole run. The fullest machine takes its share of every copy."""
        if not (self.peers and self.peers.copies and self.peers.leads):
            return self.disk.free_bytes()
        known = [free for free in self._on_machines(_free_bytes, tolerant=True).values() if free is not None]
        count = len(self.peers.machines)
        return min(known) * count // min(self.peers.copies, count) if known else None

    # Writing

    def publish(self, name: str, data: bytes, temporary: str) -> bool:
        if not self.peers or posixpath.dirname(name) not in FOLDERS:
            return self.disk.publish(name, data, temporary)
        return self._on_leader(SpreadFolder._publish_everywhere, name, data, temporary)

    def put(self, name: str, chunks: Chunks, *, overwrite: bool) -> None:
        """For a repair, so the other copies are replaced too."""
        self.disk.put(name, chunks, overwrite=overwrite)
        if self.peers and self._is_spread(name):
            self._on_leader(SpreadFolder.copy_over, posixpath.basename(name), self.peers.own)

    def link(self, name: str, source: Storage, source_name: str) -> bool:
        disk = source.disk if isinstance(source, SpreadFolder) else source
        return disk.stat(source_name) is not None and self.disk.link(name, disk, source_name)

    def sync(self, folder: str) -> None:
        self.disk.sync(folder)
        if self.peers and folder == DATA:
            if self.peers.leads:  # The other ranks have written their files by now.
                self.replicate()
        elif self.peers and folder in FOLDERS:
            self._on_leader(SpreadFolder._level, folder, True)

    def delete(self, name: str) -> None:
        self.disk.delete(name)
        if self.peers and posixpath.dirname(name) in FOLDERS:
            self._on_leader(SpreadFolder._delete_everywhere, name)

    # On rank 0

    def list_data(self, *, tolerant: bool = True) -> dict[str, Holders]:
        holders: dict[str, Holders] = defaultdict(dict)
        for machine, sizes in self._on_machines(_data_sizes, tolerant=tolerant).items():
            for name, size in sizes.items():
                holders[name][machine] = size
        self._holders = dict(holders)
        return dict(holders)

    def replicate(self, up_to: int | None = None) -> None:
        """Get each data file onto enough machines. `up_to` is the highest number that is worth it."""
        assert self.peers and self.peers.copies
        count, listing, pulls = len(self.peers.machines), self.list_data(tolerant=False), defaultdict(list)
        numbers = {name: number_of(name, DATA_NAME) or 0 for name in listing}
        highest = max(numbers.values(), default=0) if up_to is None else up_to
        for name, holders in listing.items():
            if name.endswith(".tmp") or numbers[name] > highest:
                continue
            source = max(holders, key=holders.__getitem__)
            is_small = not name.endswith(SAFETENSORS) and holders[source] <= _LARGEST_INDEX_EVERYWHERE
            lacking = max(0, (count if is_small else self.peers.copies) - len(holders))
            # The next machines in a ring, so that each takes as much as it writes.
            ring = (machine % count for machine in range(source, source + count))
            for machine in itertools.islice((machine for machine in ring if machine not in holders), lacking):
                pulls[machine].append(Pull(name, holders[source], source))
        if count > 1:
            call = self.peers.call
            self._for_machines(lambda machine: call(machine, _pull, pulls.get(machine, []), highest))
        for machine, pulled in pulls.items():
            for pull in pulled:
                listing[pull.name] = listing[pull.name] | {machine: pull.size}
        self._holders = listing

    def require(self, names: Iterable[str]) -> None:
        """Raise unless these data files exist. A machine's folder may be emptied while its ranks live on."""
        for name in names:
            self._locate(f"{DATA}/{name}")

    def copy_over(self, name: str, source: int, targets: Collection[int] | None = None) -> None:
        """Replace the other copies of a data file, or those on `targets`, with that of one machine."""
        assert self.peers
        holders = self.list_data()[name]
        for machine in holders.keys() - {source} if targets is None else targets:
            self.peers.call(machine, _pull, [Pull(name, holders[source], source)], None)

    def on_every_machine(self, task: Callable[..., Result], *arguments: object) -> list[Result]:
        return list(self._on_machines(task, *arguments).values())

    def _holders_of(self, name: str) -> Holders:
        return self._holders.get(name) or self.list_data().get(name, {})

    def _publish_everywhere(self, name: str, data: bytes, temporary: str) -> bool:
        """On all machines or on none, since what a full one cannot take would stop the prune that frees it.

        This machine is last, so that its readers see nothing that is taken back.
        """
        assert self.peers
        others, is_made = range(1, len(self.peers.machines)), False
        with self._levelling:
            if self.disk.stat(name):
                return False
            try:
                # One refuses if a command there was first, as when it pins what a prune is about to remove.
                is_accepted = all(self._on_machines(_publish, name, data, temporary, among=others).values())
                is_made = is_accepted and self.disk.publish(name, data, temporary)
            finally:
                if data and not is_made:
                    self._on_machines(_withdraw, name, data, tolerant=True, among=others)
            return is_made

    def _delete_everywhere(self, name: str) -> None:
        folder, file = posixpath.split(name)
        if folder == DATA:
            self._on_machines(_delete, name, tolerant=True, among=self._holders_of(file))
            self._holders.pop(file, None)
        else:
            with self._levelling:
                self._on_machines(_delete, name, tolerant=True)

    def _level(self, folder: str, durably: bool) -> None:
        """Give every machine the records or notes that any has. Usually their listings have the same hash."""
        assert self.peers
        with self._levelling:
            own = numbered_files(self.disk, folder)
            listings = self._on_machines(_listing_unless, folder, _hash_of(own), durably, tolerant=not durably)
            held = {machine: own if listing is None else listing for machine, listing in listings.items()}
            wanted = own.union(*(listing for listing in listings.values() if listing))
            for machine, names in sorted(held.items()):  # Machine 0 is first, and then gives them to the others.
                paths = [f"{folder}/{name}" for name in sorted(wanted - names)]
                files = (self._small_file(path, held) for path in paths)
                for batch in in_batches(filter(None, files), lambda file: len(file[1]) + 100, _PIECE):
                    self.peers.call(machine, _put_small_files, batch)

    def _small_file(self, path: str, held: dict[int, set[str]]) -> tuple[str, bytes] | None:
        """From the first machine whose copy is sound. None if it has been deleted since the listing."""
        assert self.peers
        if path.endswith((".removed", ".unpinned")):
            return path, b""
        damaged = None
        for machine in (machine for machine, names in held.items() if posixpath.basename(path) in names):
            data = self.peers.call(machine, _read_if_present, path)
            if is_intact(data):
                return path, data
            damaged = damaged or data
        return (path, damaged) if damaged else None

    # Calls

    def _is_spread(self, name: str) -> bool:
        return self.peers is not None and posixpath.dirname(name) == DATA

    def _locate(self, name: str) -> Holders:
        file = posixpath.basename(name)
        holders = self._on_leader(SpreadFolder._holders_of, file)
        if not holders:
            raise self._absence(name)
        self._holders[file] = holders
        return holders

    def _absence(self, name: str) -> OSError:
        """A file that may be on a machine that does not answer is not lost."""
        assert self.peers
        return next(map(LostMachineError, self.peers.lost.values()), _absent(name))

    def _in_turn(self, holders: Iterable[int]) -> list[int]:
        """Each reader begins with another holder."""
        assert self.peers
        others = sorted(set(holders) - {self.peers.own})
        first = self.peers.own % max(len(others), 1)
        return others[first:] + others[:first]

    def _on_leader(self, method: Callable[..., Result], *arguments: object) -> Result:
        assert self.peers
        result: Result = self.peers.call(0, _on_run, method, arguments)
        return result

    def _on_machines(
        self,
        task: Callable[..., Result],
        *arguments: object,
        tolerant: bool = False,
        among: Iterable[int] | None = None,
    ) -> dict[int, Result]:
        """With `tolerant`, a machine that is lost is left out."""
        assert self.peers
        peers = self.peers
        return self._for_machines(lambda machine: peers.call(machine, task, *arguments), tolerant, among)

    def _for_machines(
        self, work: Callable[[int], Result], tolerant: bool = False, among: Iterable[int] | None = None
    ) -> dict[int, Result]:
        def attempt(machine: int) -> dict[int, Result]:
            with contextlib.suppress(*[LostMachineError] * tolerant):
                return {machine: work(machine)}
            return {}

        assert self.peers
        machines = list(range(len(self.peers.machines)) if among is None else among)
        return {
            key: value for found in in_parallel(attempt, machines, _MACHINES_AT_ONCE) for key, value in found.items()
        }


# What one machine does with its own disk


def _on_run(peers: Peers, method: Callable[..., Any], arguments: Sequence[object]) -> Any:
    return method(peers.run, *arguments)


def _data_sizes(peers: Peers) -> dict[str, int]:
    names = filter(DATA_NAME.fullmatch, peers.disk.names(DATA))
    sizes = {name: size_if_present(peers.disk, f"{DATA}/{name}") for name in names}
    return {name: size for name, size in sizes.items() if size is not None}


def _free_bytes(peers: Peers) -> int | None:
    return peers.disk.free_bytes()


def _pull(peers: Peers, pulls: list[Pull], highest: int | None) -> None:
    def pieces(pull: Pull) -> Iterator[Chunk]:
        for start in range(0, pull.size, _PIECE):
            piece = memoryview(bytearray(min(_PIECE, pull.size - start)))
            peers.read_into(pull.holder, f"{DATA}/{pull.name}", start, [piece])
            yield piece

    def put(pull: Pull) -> None:
        peers.disk.put(f"{DATA}/{pull.name}", partial(pieces, pull), overwrite=True)

    in_parallel(put, pulls, _FILES_AT_ONCE)
    if highest:
        write_share(peers.disk, highest, len(peers.machines))


def _publish(peers: Peers, name: str, data: bytes, temporary: str) -> bool:
    is_accepted = peers.disk.publish(name, data, temporary) or not data or peers.disk.read(name) == data
    if posixpath.dirname(name) == DATA:  # Rank 0's sync of this folder does not come here.
        peers.disk.sync(DATA)
    return is_accepted


def _withdraw(peers: Peers, name: str, data: bytes) -> None:
    if _read_if_present(peers, name) == data:
        _delete(peers, name)


def _delete(peers: Peers, name: str) -> None:
    delete_if_possible(peers.disk, name)


def _listing_unless(peers: Peers, folder: str, known_hash: bytes, durably: bool) -> set[str] | None:
    names = numbered_files(peers.disk, folder)
    if durably:
        peers.disk.sync(folder)
    return None if _hash_of(names) == known_hash else names


def _put_small_files(peers: Peers, files: list[tuple[str, bytes]]) -> None:
    for path, data in files:
        peers.disk.put(path, partial(list, [data]), overwrite=True)


def _read_if_present(peers: Peers, name: str) -> bytes:
    try:
        return peers.disk.read(name)
    except FileNotFoundError:
        return b""


def numbered_files(disk: Storage, folder: str) -> set[str]:
    """Others may keep files in folders of these names too."""
    return {name for name in disk.names(folder) if name[:8].isdecimal()}


def _hash_of(names: Iterable[str]) -> bytes:
    return xxhash.xxh3_128_digest("/".join(sorted(names)).encode(errors="surrogateescape"))


def _absent(name: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No machine has this file", name)
