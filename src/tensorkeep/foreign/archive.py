"""Zip archives, with their members read lazily and checked."""

import re
import struct
import threading
import zipfile
import zlib
from typing import IO, NamedTuple

from tensorkeep.blocks.payload import Bytes, windows
from tensorkeep.errors import DamagedError
from tensorkeep.foreign.failures import STRUCTURE_ALLOWANCE, TENSOR_ALLOWANCE, Unsupported, check_inflation, reading
from tensorkeep.foreign.lazy import Materialized
from tensorkeep.foreign.regions import Stream, Window, check_range

_LOCAL_HEADER = struct.Struct("<4s22xHH")
"""What precedes each member: a signature, fields that we skip, and the lengths of its name and its extra field."""
_SMALL_BYTES = 1 << 20
_SMALL_FRACTION = 16
_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31
"""A CRC is a polynomial over bits, and its highest bit is the constant term."""


class Archive:
    def __init__(self, data: Bytes, place: str, size_on_disk: int, in_ranges: bool = False) -> None:
        """`size_on_disk` is that of the outermost file, so that packing an archive again does not raise its limits."""
        self._data, self.place, self._in_ranges = data, place, in_ranges
        self._packed_size = min(len(data), size_on_disk)
        try:
            self._zip = zipfile.ZipFile(Stream(data))
        except zipfile.BadZipFile:
            raise DamagedError(f"{place} is a zip archive without its end: it is cut short or damaged.") from None
        self._members = {info.filename: info for info in self._zip.infolist() if not info.is_dir()}
        members = self._members.values()
        check_inflation(sum(info.file_size for info in members), self._packed_size, TENSOR_ALLOWANCE)
        if any(info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for info in members):
            raise Unsupported("is compressed by a method that torch and NumPy do not write. Unpack it first")
        # Torch can be told to write zeros for all CRCs. zipfile skips its check for a member without the attribute.
        if not any(info.CRC for info in members):
            for info in members:
                del info.CRC

    @property
    def names(self) -> list[str]:
        return list(self._members)

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def folder_with(self, file_name: str) -> str | None:
        """Torch puts everything in one folder, named for the file as it was first saved. Find it by a file in it."""
        for name in self._members:
            if re.fullmatch(rf"([^/]*/)?{re.escape(file_name)}", name):
                return name.removesuffix(file_name)
        return None

    def read(self, name: str) -> bytes:
        """Read a member that will be parsed."""
        member = self.member(name)
        check_inflation(len(member), min(self._members[name].compress_size, self._packed_size), STRUCTURE_ALLOWANCE)
        return bytes(member[:])

    def inner_file(self, name: str) -> Bytes:
        """Return a member that is a file of tensors itself. It is inflated once, and not again for each of those."""
        member = self.member(name)
        return member[:] if isinstance(member, Materialized) else member

    def stream(self, name: str) -> IO[bytes]:
        return self._zip.open(name)

    def member(self, name: str) -> Bytes:
        """Return a member's bytes without reading them yet."""
        if name not in self._members:
            raise DamagedError(f"{self.place} is damaged: it lacks its member {name}")
        info = self._members[name]
        if info.compress_type == zipfile.ZIP_STORED:
            return _UncompressedMember(self._data, info, self.place, self._in_ranges)
        return Materialized(info.file_size, lambda: self._inflate(info))

    def _inflate(self, info: zipfile.ZipInfo) -> memoryview:
        with reading(self.place), self._zip.open(info) as member:
            data = member.read(info.file_size + 1)
            if len(data) != info.file_size:
                raise EOFError(f"{info.filename} has {len(data)} bytes of {info.file_size}")
            return memoryview(data)


class _UncompressedMember:
    """No byte is handed out before the whole member has matched its CRC, unless it is read in ranges."""

    def __init__(self, data: Bytes, info: zipfile.ZipInfo, place: str, in_ranges: bool) -> None:
        check_range(data, info.header_offset, info.file_size)
        self._data, self._info, self._place, self._in_ranges = data, info, place, in_ranges
        self._window: Window | None = None
        self._ranged_crc: RangedCrc | None = None
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._info.file_size

    def __getitem__(self, span: slice, /) -> memoryview:
        with self._lock:
            if self._window is None:
                self._window = self._open()
        piece = self._window[span]
        if self._ranged_crc:
            start, _, _ = span.indices(len(self))
            crc = self._ranged_crc.add(start, piece)
            if crc is not None and crc != self._info.CRC:
                raise self._damage()
        return piece

    def _open(self) -> Window:
        info = self._info
        with reading(self._place):
            header = Window(self._data, info.header_offset, _LOCAL_HEADER.size)
            signature, name_length, extra_length = _LOCAL_HEADER.unpack(header[:])
            start = info.header_offset + _LOCAL_HEADER.size + name_length + extra_length
            window = Window(self._data, start, info.file_size)
        if signature != b"PK\x03\x04":
            raise self._damage()
        if not hasattr(info, "CRC"):
            return window
        if self._in_ranges:
            self._ranged_crc = RangedCrc(window)
        elif crc_of(window, 0, len(window)) != info.CRC:
            raise self._damage()
        return window

    def _damage(self) -> DamagedError:
        return DamagedError(f"{self._place} is damaged: its member {self._info.filename} does not match its CRC")


class _Range(NamedTuple):
    start: int
    stop: int
    crc: int


class RangedCrc:
    """Collects the CRCs of ranges in any order. Once little of the data is unread, it reads that too."""

    def __init__(self, data: Bytes) -> None:
        self._data = data
        self._lock = threading.Lock()
        self._ranges: list[_Range] = []
        self._unread = len(data)
        self._crc: int | None = None

    def add(self, start: int, piece: memoryview) -> int | None:
        """Note a range that was read. Returns the CRC of all the data, as soon as that is known."""
        if self._crc is not None:
            return self._crc
        added = _Range(start, start + len(piece), zlib.crc32(piece))
        with self._lock:
            self._ranges.append(added)
            self._unread -= len(piece)
            if self._crc is None and self._unread <= max(_SMALL_BYTES, len(self._data) // _SMALL_FRACTION):
                self._crc = self._complete()
                self._ranges.clear()
        return self._crc

    def _complete(self) -> int:
        crc = position = 0
        for known in sorted(self._ranges):
            if known.start >= position:  # Otherwise it overlaps the range before it.
                crc = crc_of(self._data, position, known.start, crc)
                crc = _shifted(crc, known.stop - known.start) ^ known.crc
                position = known.stop
        return crc_of(self._data, position, len(self._data), crc)


def crc_of(data: Bytes, start: int, stop: int, crc: int = 0) -> int:
    """Return the CRC of a range, continued from that of the bytes before it."""
    for window in windows(data, start, stop):
        crc = zlib.crc32(window, crc)
    return crc


def _shifted(crc: int, nbytes: int) -> int:
    """Return what a CRC contributes to that of data which goes on for `nbytes` more: itself times x^(8 * nbytes)."""
    power = _ONE >> 8
    while nbytes and crc:
        if nbytes & 1:
            crc = _product(crc, power)
        power = _product(power, power)
        nbytes >>= 1
    return crc


def _product(first: int, second: int) -> int:
    product = 0
    for degree in range(32):
        if first & (_ONE >> degree):
            product ^= second
        second = (second >> 1) ^ (_POLYNOMIAL if second & 1 else 0)
    return product
