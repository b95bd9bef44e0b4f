"""Why another tool's file was not read: it is damaged, or it is beyond our readers. An error's type tells which."""

import contextlib
import gzip
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from tokenize import TokenError

from tensorkeep.errors import DamagedError, UnsupportedFileError
from tensorkeep.storage.failures import attempting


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
