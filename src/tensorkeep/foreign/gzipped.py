"""Files that gzip has packed."""

import gzip
import mmap
import tempfile

from tensorkeep.blocks.payload import WINDOW, Bytes
from tensorkeep.foreign.limits import check_inflation
from tensorkeep.foreign.regions import Stream

_MAX_ALLOWANCE = 1 << 28
"""Only inflating shows how large the content is, and a larger allowance would make a refusal slow."""


def is_gzipped(data: Bytes) -> bool:
    return bytes(data[:2]) == b"\x1f\x8b"


def inflate_start(data: Bytes, size: int) -> bytes:
    with gzip.GzipFile(fileobj=Stream(data)) as packed:
        return packed.read(size)


def inflate(data: Bytes, allowance: int) -> memoryview:
    """Inflate into a temporary file, because readers jump about and gzip can only be read from its start.

    The limit applies to every beginning of the file, so the rest of a large bomb does not put off its refusal.
    """
    stream = Stream(data)
    with gzip.GzipFile(fileobj=stream) as packed, tempfile.TemporaryFile() as spool:
        while chunk := packed.read(WINDOW):
            check_inflation(spool.tell() + len(chunk), stream.tell(), min(allowance, _MAX_ALLOWANCE))
            spool.write(chunk)
        spool.flush()
        return memoryview(mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ))
