"""A block as its difference from another, without loss.

Elements are subtracted as integers, so a float that has moved to a neighbouring value differs by 1. Where few have
changed, only those are stored, each with the gap from the one before.
"""

import struct

import numpy as np
import zstandard

from tensorkeep.format.planes import coders, interleave, plane_of, usable_width

_HEAD = struct.Struct("<IBI")
"""The block's size, the width of an element, and the number of gaps, which is 0 if every element is stored."""
_LONGEST_GAP = 255


def encode(block: memoryview, base: memoryview, width: int) -> bytes:
    """The stored form of `block` as its difference from `base`, which has the same length."""
    width = usable_width(block, width)
    new, old = np.frombuffer(block, f"<u{width}"), np.frombuffer(base, f"<u{width}")
    changed = new != old
    if 0 < np.count_nonzero(changed) < len(new) // 2:
        positions = np.flatnonzero(changed)
        gaps, differences = _with_short_gaps(positions, new[positions] - old[positions])
    else:
        gaps, differences = np.empty(0, np.uint8), new - old
    signed = differences.view(f"<i{width}")
    # This turns 0, -1, 1, -2 into 0, 1, 2, 3, so that the high bytes of a small difference are zero for either sign.
    zigzag = ((signed << 1) ^ (signed >> (8 * width - 1))).view(np.uint8).data
    compressor, _ = coders()
    frame = compressor.compressobj(len(gaps) + len(zigzag))
    pieces = [_HEAD.pack(len(block), width, len(gaps))]
    for plane in (gaps, *(plane_of(zigzag, width, byte) for byte in range(width))):
        # A zstd block of its own gives each plane its own Huffman table.
        pieces += [frame.compress(plane.data), frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return b"".join([*pieces, frame.flush()])


def apply(stored: memoryview, block: memoryview) -> bool:
    """Turn the base's bytes into the block's, in place. False if that is impossible. The caller checks the hash."""
    try:
        size, width, gap_count = _HEAD.unpack_from(stored)
        if size != len(block) or width not in (1, 2, 4, 8) or gap_count > size:
            return False
        elements, frame = np.frombuffer(block, f"<u{width}"), stored[_HEAD.size :]
        count = gap_count or len(elements)
        if zstandard.frame_content_size(frame) != gap_count + count * width:
            return False
        planes = np.frombuffer(coders()[1].decompress(frame), np.uint8)
        zigzag = np.empty(count, elements.dtype)
        interleave(list(planes[gap_count:].reshape(width, count)), zigzag)
        differences = (zigzag >> 1) ^ -(zigzag & 1)
        if gap_count:
            positions = np.cumsum(planes[:gap_count], dtype=np.intp)
            elements[positions] += differences
        else:
            elements += differences
    except (struct.error, zstandard.ZstdError, ValueError, IndexError):
        return False
    return True


def _with_short_gaps(positions: np.ndarray, differences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A gap that does not fit a byte is bridged by unchanged elements, whose difference is 0."""
    gaps = np.diff(positions, prepend=0)
    bridges = np.maximum(gaps - 1, 0) // _LONGEST_GAP
    places = np.cumsum(bridges + 1) - 1
    short_gaps = np.full(places[-1] + 1, _LONGEST_GAP, np.uint8)
    short_gaps[places] = gaps - bridges * _LONGEST_GAP
    padded = np.zeros(len(short_gaps), differences.dtype)
    padded[places] = differences
    return short_gaps, padded
