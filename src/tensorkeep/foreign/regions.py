"""Byte ranges of a file, read on demand."""

import errno
import io
from typing import Any

from tensorkeep.blocks.payload import Bytes
from tensorkeep.errors import CheckpointError
from tensorkeep.foreign.failures import reading
from tensorkeep.storage.interface import Storage, read_range


class FileBytes:
    """A file in a storage, of which each slice is read when it is asked for."""

    def __init__(self, storage: Storage, name: str, place: str) -> None:
        self._storage, self._name, self._place = storage, name, place
        self._stat = storage.stat(name)
        self._size = storage.size(name)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice, /) -> memoryview:
        start, stop, _ = span.indices(self._size)
        with reading(self._place):
            data = read_range(self._storage, self._name, start, max(0, stop - start))
            # Most of these formats have no checksum that would show a mix of two files.
            if not self._storage.traits.slow_requests and self._storage.stat(self._name) != self._stat:
                raise CheckpointError(f"{self._place} has changed since it was opened. Open it again.")
        return memoryview(data)


def check_range(data: Bytes, offset: int, size: int) -> None:
    if not 0 <= offset <= offset + size <= len(data):
        raise EOFError(f"it declares {size:,} bytes at {offset:,}, and has {len(data):,}")


class Window:
    """A range of other bytes. Making one reads nothing."""

    def __init__(self, data: Bytes, offset: int, size: int) -> None:
        check_range(data, offset, size)
        self._data, self._offset, self._size = data, offset, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice, /) -> memoryview:
        start, stop, _ = span.indices(self._size)
        return self._data[self._offset + start : self._offset + stop]


class _RawStream(io.RawIOBase):
    def __init__(self, data: Bytes) -> None:
        self._data, self._position = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: len(self._data)}
        position = origins[whence] + offset
        if position < 0:  # zipfile expects the error that a real file would raise.
            raise OSError(errno.EINVAL, "it is shorter than its own structure")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._data[self._position : self._position + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class Stream(io.BufferedReader):
    """Bytes as a file object, for libraries that want one.

    A read never allocates more than the file holds, whatever length a damaged file declares.
    """

    def __init__(self, data: Bytes) -> None:
        super().__init__(_RawStream(data), 1 << 14)
        self._length = len(data)

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(-1 if size is None else min(size, self._length))
