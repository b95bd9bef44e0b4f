"""The machines of one job, and how a process has one of them do something with its own folder.

One rank of each machine answers on a socket, from threads of its own, so that neither the mirror nor a reader needs
the other ranks to make the same call. Tasks are pickled, as in torch's collectives, and are read only after the job's
random token has come.
"""

import abc
import contextlib
import errno
import os
import pickle
import socket
import struct
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import xxhash

from tensorkeep.errors import CheckpointError
from tensorkeep.storage.failures import UnreachableError
from tensorkeep.storage.interface import Storage, read_range

Result = TypeVar("Result")
Address = tuple[str, int]

TOKEN_BYTES = 16
_LENGTH = struct.Struct("<Q")
_TO_CONNECT = 20.0
_TRANSFERS = 3
_SIOCGIFADDR = 0x8915


class Machine(NamedTuple):
    host: str
    rank: int
    """The one that answers for it."""
    address: Address | None = None

    def __str__(self) -> str:
        return f"the machine of rank {self.rank} ({self.host})"


class LostMachineError(UnreachableError):
    """It will not come back within this job."""


class Peers(abc.ABC):
    """Machine 0 is that of rank 0. A task is a function of a module, whose first argument is the `Peers` over there."""

    def __init__(self, machines: Sequence[Machine], own: int, rank: int, disk: Storage, copies: int | None) -> None:
        self.machines, self.own, self.disk = machines, own, disk
        self.copies = copies
        """None if all machines see one folder, and only share the work for the mirror."""
        self.leads, self.answers = rank == 0, rank == machines[own].rank
        self.run = disk
        """The whole run, wherever its files lie."""
        self.lost: dict[int, str] = {}
        """The machines that have failed to answer, each with a sentence that says so."""

    def call(self, machine: int, task: Callable[..., Result], *arguments: object, patient: bool = False) -> Result:
        """A `patient` call may take any time."""
        if machine == self.own and self.answers:
            return task(self, *arguments)
        result: Result = self._ask(machine, task, arguments, patient=patient)
        return result

    def read_into(self, machine: int, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        """The bytes are checked against a hash that the other machine has made of what it read."""
        for _ in range(_TRANSFERS):
            expected = self._ask(machine, _read, (name, offset, sum(map(len, buffers))), buffers)
            arrived = xxhash.xxh3_128()
            for buffer in buffers:
                arrived.update(buffer)
            if arrived.digest() == expected:
                return
        raise OSError(errno.EIO, f"{name} arrives damaged from {self.machines[machine]}")

    @abc.abstractmethod
    def _ask(
        self, machine: int, task: Any, arguments: Any, into: Sequence[memoryview] = (), patient: bool = False
    ) -> Any:
        """Have the task run over there. If it gives `WithBytes`, those fill `into`."""


class WithBytes(NamedTuple):
    """A task's result that is followed by bytes, which are not pickled."""

    result: object
    data: bytearray


def _read(peers: Peers, name: str, offset: int, length: int) -> WithBytes:
    data = read_range(peers.disk, name, offset, length)
    return WithBytes(xxhash.xxh3_128_digest(data), data)


class ConnectedPeers(Peers):
    def __init__(
        self,
        machines: Sequence[Machine],
        own: int,
        rank: int,
        disk: Storage,
        copies: int | None,
        token: bytes,
        timeout: float,
    ) -> None:
        super().__init__(machines, own, rank, disk, copies)
        self._token, self._timeout = token, timeout
        if self.answers:
            _hosted[token] = self

    def _ask(
        self, machine: int, task: Any, arguments: Any, into: Sequence[memoryview] = (), patient: bool = False
    ) -> Any:
        target = self.machines[machine]
        assert target.address
        if machine not in self.lost:
            try:
                with _connection(target.address, min(self._timeout, _TO_CONNECT)) as connection:
                    connection.settimeout(None if patient else self._timeout)
                    _send(connection, (task, arguments), self._token)
                    error, result = _receive(connection)
                    for buffer in () if error else into:
                        _fill(connection, buffer)
            except OSError as failure:
                self.lost[machine] = f"{target} does not answer: {str(failure) or type(failure).__name__}"
            else:
                if error:
                    raise error
                return result
        raise LostMachineError(self.lost[machine])


# One server and one set of connections serve all jobs of a process, and last until its end.

_hosted: dict[bytes, Peers] = {}
_idle: dict[Address, list[socket.socket]] = defaultdict(list)
_listeners: list[socket.socket] = []


def listen() -> Address:
    if not _listeners:
        host = _own_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        _listeners.append(socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN))
        threading.Thread(target=_accept, args=_listeners[:1], name="tensorkeep-peers", daemon=True).start()
    host, port = _listeners[0].getsockname()[:2]
    return host, port


def _own_address() -> str:
    """The one that gloo takes too."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if interface and sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError), socket.socket() as probe:
            return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))[20:24])
    try:
        return str(socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        return "127.0.0.1"


def _accept(listener: socket.socket) -> None:
    while True:
        try:
            connection, _ = listener.accept()
            threading.Thread(target=_answer, args=[_tuned(connection)], name="tensorkeep-peer", daemon=True).start()
        except (OSError, RuntimeError):  # Descriptors or threads have run out, which must not make this spin.
            time.sleep(0.1)


def _answer(connection: socket.socket) -> None:
    with connection, contextlib.suppress(OSError):
        while peers := _hosted.get(bytes(_fill(connection, bytearray(TOKEN_BYTES)))):
            task, arguments = _receive(connection)
            try:
                result = task(peers, *arguments)
            except Exception as error:
                _send(connection, (_portable(error, peers.machines[peers.own]), None))
                continue
            _send(connection, (None, result.result if isinstance(result, WithBytes) else result))
            if isinstance(result, WithBytes):
                connection.sendall(result.data)


def _portable(error: Exception, machine: Machine) -> Exception:
    if isinstance(error, OSError) and error.errno and not isinstance(error, CheckpointError):
        return OSError(error.errno, f"{error.strerror}, on {machine}", error.filename)
    is_ours = isinstance(error, (CheckpointError, OSError, EOFError))
    return error if is_ours else CheckpointError(f"On {machine}: {error!r}")


@contextlib.contextmanager
def _connection(address: Address, timeout: float) -> Iterator[socket.socket]:
    try:
        connection = _idle[address].pop()
    except IndexError:
        connection = _tuned(socket.create_connection(address, timeout))
    try:
        yield connection
    except BaseException:
        connection.close()
        raise
    _idle[address].append(connection)


def _tuned(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":  # A patient call then notices a cut link within minutes, and not hours.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 30)
    return connection


def _send(connection: socket.socket, message: object, token: bytes = b"") -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    connection.sendall(token + _LENGTH.pack(len(data)) + data)


def _receive(connection: socket.socket) -> Any:
    (length,) = _LENGTH.unpack(_fill(connection, bytearray(_LENGTH.size)))
    return pickle.loads(_fill(connection, bytearray(length)))


def _fill(connection: socket.socket, buffer: bytearray | memoryview) -> bytearray | memoryview:
    rest = memoryview(buffer)
    while rest:
        count = connection.recv_into(rest)
        if not count:
            raise ConnectionResetError(errno.ECONNRESET, "its process has ended")
        rest = rest[count:]
    return buffer


def _after_fork_in_child() -> None:
    """A loader's worker must neither talk over its parent's connections, nor keep them open when that dies."""
    for connection in [*_listeners, *(connection for idle in _idle.values() for connection in idle)]:
        connection.close()
    _listeners.clear()
    _idle.clear()
    _hosted.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
