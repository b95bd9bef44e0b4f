"""Why another tool's file is not read: it is damaged, it is beyond our readers, or it would take too much.

An error's type tells which. The limits keep a small file from taking much time or memory.
"""

import contextlib
import gzip
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from tokenize import TokenError

from tensorkeep.errors import DamagedError, UnsupportedFileError
from tensorkeep.messages import format_size
from tensorkeep.storage.failures import attempting

TENSOR_ALLOWANCE = 1 << 30
STRUCTURE_ALLOWANCE = 1 << 22
"""The bytes that data may inflate to beyond its ratio. Parsing is slow, so what will be parsed is allowed fewer."""

_MAX_INFLATION = 100
_MAX_REPETITION = 20
_REPETITION_ALLOWANCE = 1_000_000


class Malformed(Exception):
    """The bytes break a rule of their format. `reading` adds the place."""


class Unsupported(Exception):
    """The file may be healthy, but we do not read it. `reading` puts the place before the message, as its subject."""


_DAMAGE = (Malformed, EOFError, struct.error, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, tarfile.TarError)
_UNEXPECTED = (
    ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, SyntaxError, MemoryError,
    TokenError,
)  # fmt: skip
"""A reader raises these when it meets something that it did not foresee, which proves nothing about the file."""


@contextlib.contextmanager
def reading(place: str) -> Iterator[None]:
    """Turn whatever a reader raises into one of our errors."""
    with attempting(f"read {place}"):
        try:
            yield
        except _DAMAGE as error:
            raise DamagedError(f"{place} is damaged or cut short: {str(error)[:200]}") from error
        except Unsupported as error:
            raise UnsupportedFileError(f"{place} {error}.") from None
        except _UNEXPECTED as error:
            raise UnsupportedFileError(
                f"{place} holds something that tensorkeep does not understand ({type(error).__name__}: "
                f"{str(error)[:200]}). If the tool that wrote it can load it, save its state dict from there."
            ) from error


def check_inflation(inflated: int, packed: int, allowance: int) -> None:
    if inflated > _MAX_INFLATION * packed + allowance:
        raise Unsupported(
            f"would inflate from {format_size(packed)} to at least {format_size(inflated)}, past the limit of "
            f"{_MAX_INFLATION} times its size. If you trust it, store it without compression"
        )


class RepetitionBudget:
    """Bounds how much larger than a file's pickles their shared references make its value."""

    def __init__(self) -> None:
        self.spent = 0
        self._allowed = _REPETITION_ALLOWANCE

    def add_pickle(self, size: int) -> None:
        self._allowed += _MAX_REPETITION * size

    def spend(self, size: int) -> None:
        self.spent += size
        if self.spent > self._allowed:
            raise Unsupported(f"has shared references that expand past the limit of {_MAX_REPETITION} times its size")
