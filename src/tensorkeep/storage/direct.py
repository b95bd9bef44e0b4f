"""Write large files past the page cache.

A checkpoint is synced at once and rarely read back, so caching it only evicts the data set and takes processor time
from training: a direct write needs about a third of a buffered one's.
"""

import errno
import io
import os
import sys
from collections.abc import Iterable

from tensorkeep.storage.interface import Chunk, joined_if_small
from tensorkeep.storage.pages import allocate_pages

DIRECT_BUFFER = 4 << 20
"""The size of the buffer that gathers chunks for one direct write. A file up to this size goes through the cache."""
SECTOR = 4096
"""A direct write's memory, offset and length are multiples of this."""

_SMALL_CHUNK = 1 << 16
"""Below this size, a chunk is copied sooner than NumPy could be set to copy it."""


def write_chunks(file: io.FileIO, chunks: Iterable[Chunk]) -> None:
    data = joined_if_small(chunks, DIRECT_BUFFER)
    if isinstance(data, bytes):
        write_all(file, memoryview(data))
    else:
        _write_directly(file, data)


def _write_directly(file: io.FileIO, chunks: Iterable[Chunk]) -> None:
    """Gather the chunks in an aligned buffer, and write it each time that it is full.

    A large chunk that is aligned already is written from where it lies. The end of the file need not fill a sector, so
    it goes through the cache.
    """
    import numpy as np  # Its copies release the GIL. It is imported late so that `ls` starts quickly.

    buffer = np.frombuffer(allocate_pages(DIRECT_BUFFER), np.uint8)
    view = buffer.data
    filled = 0
    direct = _set_direct(file, True)
    for chunk in chunks:
        if len(chunk) < min(DIRECT_BUFFER - filled, _SMALL_CHUNK):
            view[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
            continue
        rest = np.frombuffer(chunk, np.uint8)
        if rest.size >= DIRECT_BUFFER // 4 and filled % SECTOR == 0 and rest.ctypes.data % SECTOR == 0:
            aligned_size = rest.size - rest.size % SECTOR
            direct = write_all(file, view[:filled], direct=direct)
            direct = write_all(file, rest[:aligned_size].data, direct=direct)
            rest = rest[aligned_size:]
            filled = 0
        while rest.size:
            taken = min(rest.size, DIRECT_BUFFER - filled)
            buffer[filled : filled + taken] = rest[:taken]
            rest = rest[taken:]
            filled += taken
            if filled == DIRECT_BUFFER:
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
    """Returns whether the file is now written directly, which not every system allows."""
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
