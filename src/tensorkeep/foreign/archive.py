"""Zip archives, with their members read lazily and checked."""

import struct
import threading
import zipfile
import zlib
from typing import IO

from tensorkeep.blocks.payload import Bytes, windows
from tensorkeep.errors import CheckpointError, DamagedError, format_size
from tensorkeep.foreign.lazy import Materialized
from tensorkeep.foreign.regions import Stream, Window, reading

MAX_INFLATION = 100
"""An archive may inflate to this many times its size, plus the allowance."""
_ALLOWANCE = 1 << 30
_ALLOWANCE_FOR_STRUCTURE = 1 << 22


class Archive:
    def __init__(self, data: Bytes, place: str) -> None:
        self._data, self.place = data, place
        try:
            self._zip = zipfile.ZipFile(Stream(data))
        except zipfile.BadZipFile:
            raise DamagedError(f"{place} is a zip archive without its end: it is cut short or damaged.") from None
        self._members = {info.filename: info for info in self._zip.infolist() if not info.is_dir()}
        self._check_inflation(sum(info.file_size for info in self._members.values()), len(data), _ALLOWANCE)
        if any(info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for info in self._members.values()):
            raise CheckpointError(
                f"{place} is compressed by a method that torch and NumPy do not write. Unpack it first."
            )
        if not any(info.CRC for info in self._members.values()):  # torch can be told to leave them out
            for info in self._members.values():
                del info.CRC

    @property
    def names(self) -> list[str]:
        return list(self._members)

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def read(self, name: str) -> bytes:
        """For what is parsed, which takes far longer for each byte than a tensor does."""
        info = self._members[name]
        self._check_inflation(info.file_size, info.compress_size, _ALLOWANCE_FOR_STRUCTURE)
        return bytes(self.member(name)[:])

    def stream(self, name: str) -> IO[bytes]:
        return self._zip.open(name)

    def member(self, name: str) -> Bytes:
        if name not in self._members:
            raise DamagedError(f"{self.place} is damaged: it lacks its member {name}")
        info = self._members[name]
        if info.compress_type == zipfile.ZIP_STORED:
            return _Stored(self._data, info, self.place)
        return Materialized(info.file_size, lambda: self._inflate(info))

    def _inflate(self, info: zipfile.ZipInfo) -> memoryview:
        with reading(self.place), self._zip.open(info) as member:
            data = member.read(info.file_size + 1)
            if len(data) != info.file_size:
                raise EOFError(f"{info.filename} has {len(data)} bytes of {info.file_size}")
            return memoryview(data)

    def _check_inflation(self, inflated: int, packed: int, allowance: int) -> None:
        if inflated > MAX_INFLATION * packed + allowance:
            raise CheckpointError(
                f"{self.place} would inflate from {format_size(packed)} to {format_size(inflated)}, past the limit of "
                f"{MAX_INFLATION} times its size. If you trust it, pack it again without compression."
            )


class _Stored:
    """No byte is handed out before the whole member has matched its CRC."""

    def __init__(self, data: Bytes, info: zipfile.ZipInfo, place: str) -> None:
        Window(data, info.header_offset, info.file_size)
        self._data, self._info, self._place = data, info, place
        self._window: Window | None = None
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._info.file_size

    def __getitem__(self, span: slice, /) -> memoryview:
        with self._lock:
            self._window = self._window or self._check()
        return self._window[span]

    def _check(self) -> Window:
        info, crc = self._info, 0
        with reading(self._place):
            signature, name_length, extra_length = struct.unpack(
                "<4s22xHH", Window(self._data, info.header_offset, 30)[:]
            )
            window = Window(self._data, info.header_offset + 30 + name_length + extra_length, info.file_size)
        for chunk in windows(window) if hasattr(info, "CRC") else ():
            crc = zlib.crc32(chunk, crc)
        if signature != b"PK\x03\x04" or crc != getattr(info, "CRC", 0):
            raise DamagedError(f"{self._place} is damaged: its member {info.filename} does not match its CRC")
        return window
