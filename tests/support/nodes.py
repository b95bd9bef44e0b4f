"""Hosts on one machine, each with a network namespace and a tmpfs of its own, and `torchrun` on each.

Where the system does not allow that, they are plain folders that talk over loopback.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import uuid
from pathlib import Path
from subprocess import PIPE, STDOUT

from support.processes import start_python

_TORCHRUN = """
    import ctypes, os, sys

    holder, folder, *arguments = sys.argv[1:]
    for kind in ("net", "mnt") if holder else ():
        assert ctypes.CDLL(None).setns(os.open(f"/proc/{holder}/ns/{kind}", os.O_RDONLY), 0) == 0
    os.chdir(folder)
    import torch.distributed.run

    torch.distributed.run.main(arguments)
"""


class Node:
    """A folder on loopback."""

    interface, address, holder = "lo", "127.0.0.1", None

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(exist_ok=True)

    @property
    def disk(self):
        """Its folder, as the test sees it."""
        return self.folder

    def replace(self):
        shutil.rmtree(self.folder)
        self.folder.mkdir()

    def mend_link(self):
        pass

    def torchrun(self, *arguments, log, fresh):
        """Unless it is `fresh`, it forks its worker too, so that nothing imports torch again."""
        forking = [] if fresh else ["--start-method=fork", "--run-path"]
        place = self.holder.pid if self.holder else "", self.folder
        options = {"stdout": log.fileno(), "stderr": STDOUT, "env": {"GLOO_SOCKET_IFNAME": self.interface}}
        return start_python(_TORCHRUN, *place, *forking, *arguments, fresh=fresh, **options)


class IsolatedNode(Node):
    """All have the same path, and another tmpfs there. That lasts as long as a process that does nothing else."""

    interface = "eth0"

    def __init__(self, folder, switch, number, undo):
        super().__init__(folder)
        self.namespace, self.address = _add_namespace(undo), f"10.0.0.{number + 1}"
        _ip(switch, f"link add name port{number} type veth peer name eth0 netns {self.namespace}")
        _ip(switch, f"link set dev port{number} master switch up")
        _ip(self.namespace, f"address add {self.address}/24 dev eth0")
        _ip(self.namespace, "link set dev lo up")
        self.mend_link()
        undo.callback(self._unmount)
        self._mount()

    @property
    def disk(self):
        return Path(f"/proc/{self.holder.pid}/root{self.folder}")

    def replace(self):
        self._unmount()
        self._mount()

    def mend_link(self):
        _ip(self.namespace, "link set dev eth0 up")

    def _mount(self):
        holding = ["sh", "-c", 'mount -t tmpfs -o size=64m tmpfs "$0" && echo mounted && exec cat', self.folder]
        command = ["nsenter", f"--net={self.namespace}", "unshare", "--mount", *holding]
        self.holder = subprocess.Popen(command, stdin=PIPE, stdout=PIPE)
        if not self.holder.stdout.readline():
            raise PermissionError("cannot mount a tmpfs")

    def _unmount(self):
        if self.holder:
            with self.holder:
                self.holder.kill()


@contextlib.contextmanager
def nodes(home, count, *, isolated=True):
    with contextlib.ExitStack() as undo:
        found = None
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            found = _isolated_nodes(home / "memory", count, undo) if isolated and os.geteuid() == 0 else None
        yield found or [Node(home / f"node-{number}") for number in range(count)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _isolated_nodes(folder, count, undo):
    """The switch has a namespace too, so that this machine's own network stays as it is."""
    switch = _add_namespace(undo)
    _ip(switch, "link add name switch up type bridge")
    return [IsolatedNode(folder, switch, number, undo) for number in range(count)]


def _add_namespace(undo):
    """Returns its path. It loses its name at once, so that it goes with this process even if that is killed."""
    name = f"tensorkeep-{uuid.uuid4().hex[:8]}"
    subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
    try:
        descriptor = os.open(f"/var/run/netns/{name}", os.O_RDONLY)
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)
    undo.callback(os.close, descriptor)
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _ip(namespace, command):
    subprocess.run(["nsenter", f"--net={namespace}", "ip", *command.split()], check=True, capture_output=True)
