"""Write large files past the page cache.

A checkpoint is synced at once and rarely read back, so caching it only evicts the data set and takes processor time
from training: a direct write needs about a third of a buffered one's.
"""

import errno
import io
import itertools
import os
import sys
from collections.abc import Iterable

from tensorkeep.storage.interface import Chunk
from tensorkeep.storage.pages import allocate_pages

STRETCH = 4 << 20
SECTOR = 4096
"""A direct write's memory, offset and length are multiples of this."""


def write_chunks(file: io.FileIO, chunks: Iterable[Chunk]) -> None:
    chunks, first, size = iter(chunks), [], 0
    for chunk in chunks:
        first.append(chunk)
        size += len(chunk)
        if size > STRETCH:
            _write_stretches(file, itertools.chain(first, chunks))
            return
    write_all(file, memoryview(b"".join(first)))


def _write_stretches(file: io.FileIO, chunks: Iterable[Chunk]) -> None:
    """Write directly, out of an aligned buffer unless a chunk is aligned itself, and the tail through the cache."""
    import numpy as np  # its copies release the GIL; imported late so that `ls` starts quickly

    buffer = np.frombuffer(allocate_pages(STRETCH), np.uint8)
    view, filled, direct = buffer.data, 0, _set_direct(file, True)
    for chunk in chunks:
        if len(chunk) < min(STRETCH - filled, 1 << 16):
            view[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
            continue
        rest = np.frombuffer(chunk, np.uint8)
        if rest.size >= STRETCH // 4 and filled % SECTOR == rest.ctypes.data % SECTOR == 0:
            whole = rest.size - rest.size % SECTOR
            for data in (view[:filled], rest[:whole].data):
                direct = write_all(file, data, direct=direct)
            rest, filled = rest[whole:], 0
        while rest.size:
            taken = min(rest.size, STRETCH - filled)
            buffer[filled : filled + taken] = rest[:taken]
            rest, filled = rest[taken:], filled + taken
            if filled == STRETCH:
                direct = write_all(file, view, direct=direct)
                filled = 0
    if direct:
        _set_direct(file, False)
    write_all(file, view[:filled])


def write_all(file: io.FileIO, data: Chunk, *, direct: bool = False) -> bool:
    """Write every byte. Returns whether the file is still written directly."""
    while data:
        try:
            data = data[file.write(data) :]
        except OSError as error:
            # Some file systems accept the flag and refuse the write; a short write also loses the alignment.
            if not direct or error.errno not in (errno.EINVAL, errno.EFAULT):
                raise
            direct = _set_direct(file, False)
    return direct


def _set_direct(file: io.FileIO, direct: bool) -> bool:
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT if direct else 0)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return direct
