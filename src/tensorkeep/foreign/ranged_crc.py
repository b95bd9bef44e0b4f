"""Check a CRC from the ranges that are read anyway, so that reading a small share of the data costs only that share."""

import threading
import zlib
from typing import NamedTuple

from tensorkeep.blocks.payload import Bytes, windows

_SMALL_BYTES = 1 << 20
_SMALL_FRACTION = 16
_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31
"""A CRC is a polynomial over bits, and its highest bit is the constant term."""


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
