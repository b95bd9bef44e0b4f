"""Rectangular regions of a row-major array."""

import math
from collections.abc import Iterator, Sequence

Box = tuple[tuple[int, ...], tuple[int, ...]]
"""Offsets and sizes, one of each per dimension."""


def whole(shape: Sequence[int]) -> Box:
    return (0,) * len(shape), tuple(shape)


def volume(box: Box) -> int:
    return math.prod(box[1])


def with_last_dimension(box: Box, size: int) -> Box:
    """The box with one more dimension, of which it holds all: the bytes of an element, for example."""
    return (*box[0], 0), (*box[1], size)


def overlap(first: Box, second: Box) -> Box | None:
    starts = tuple(map(max, first[0], second[0]))
    sizes = tuple(min(a + m, b + n) - start for a, m, b, n, start in zip(*first, *second, starts, strict=True))
    return (starts, sizes) if all(size > 0 for size in sizes) else None


def slices(box: Box, within: Box) -> tuple[slice, ...]:
    """The index that picks `box` out of an array that holds `within`."""
    return tuple(slice(at - origin, at - origin + size) for at, size, origin in zip(*box, within[0], strict=True))


def extent(box: Box, within: Box) -> tuple[int, int]:
    """The flat range of `within` from the first element of `box` to its last."""
    first = last = 0
    for at, size, origin, width in zip(*box, *within, strict=True):
        first, last = first * width + at - origin, last * width + at - origin + size - 1
    return first, last + 1


def cover(box: Box, start: int, stop: int) -> Iterator[Box]:
    """Boxes that hold exactly the flat elements `start:stop` of `box`, in order."""
    offsets, sizes = box
    if start == 0 and stop == volume(box):
        yield box
        return
    row = math.prod(sizes[1:])
    while start < stop:
        index, inside = divmod(start, row)
        rows = 0 if inside else (stop - start) // row
        if rows:
            yield (offsets[0] + index, *offsets[1:]), (rows, *sizes[1:])
            start += rows * row
        else:
            end = min(row, inside + stop - start)
            for inner_offsets, inner_sizes in cover((offsets[1:], sizes[1:]), inside, end):
                yield (offsets[0] + index, *inner_offsets), (1, *inner_sizes)
            start += end - inside
