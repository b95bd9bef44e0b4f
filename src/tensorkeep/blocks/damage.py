"""What can be wrong with a checkpoint's files."""

import enum
from collections.abc import Iterable, Mapping

import msgspec

from tensorkeep.errors import DamagedError
from tensorkeep.format.index import Block
from tensorkeep.messages import bullet_lines


class Fault(enum.Enum):
    MISSING = "missing"
    WRONG_SIZE = "wrong size"
    BAD_HEADER = "bad header"
    BAD_CONTENT = "bad content"
    UNREADABLE = "unreadable"


class Damage(msgspec.Struct, frozen=True):
    fault: Fault
    file: str
    """Its name in the storage, such as `data/00000001-189aeee8.index`."""
    description: str
    block: Block | None = None
    """None if the fault is not that of one block."""


class DamagedFilesError(DamagedError):
    """Damage that is known by file, so that a caller can act on it."""

    def __init__(self, message: str, damage: Iterable[Damage] = ()) -> None:
        super().__init__(message)
        self.damage = list(damage)


def damage_error(place: str, by_tensor: Mapping[str, Damage]) -> DamagedFilesError:
    lines = [f"{tensor}: {damage.description}" for tensor, damage in by_tensor.items()]
    return DamagedFilesError(f"{place} is damaged:{bullet_lines(lines)}", by_tensor.values())


def has_missing_file(error: DamagedError) -> bool:
    return isinstance(error, DamagedFilesError) and any(damage.fault is Fault.MISSING for damage in error.damage)
