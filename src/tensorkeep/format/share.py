"""Which data files one machine's folder holds of a run that lies on several. The others are elsewhere, not lost."""

import contextlib

import msgspec

from tensorkeep.errors import DamagedError
from tensorkeep.format.names import DATA, DATA_NAME, number_of
from tensorkeep.format.seal import FORMAT, seal_json, unseal_json
from tensorkeep.storage.interface import Storage

SHARE = ".tensorkeep-share"


class Share(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    requires: list[str] = []
    up_to: int = 0
    """The number of the last save that it speaks of."""
    machines: int = 1
    here: frozenset[str] = frozenset()

    def is_elsewhere(self, name: str) -> bool:
        return 0 < (number_of(name, DATA_NAME) or 0) <= self.up_to and name not in self.here


def write_share(disk: Storage, up_to: int, machines: int) -> None:
    share = Share(up_to=up_to, machines=machines, here=frozenset(filter(DATA_NAME.fullmatch, disk.names(DATA))))
    with contextlib.suppress(OSError):  # It only changes what the commands call a file that is absent.
        disk.overwrite(SHARE, seal_json(share))


def read_share(storage: Storage) -> Share:
    """In any other run, nothing is elsewhere."""
    try:
        return unseal_json(storage.read(SHARE), Share, f"{storage.location}/{SHARE}")
    except (FileNotFoundError, NotADirectoryError, DamagedError):
        return Share()
