"""Join blocks that lie close together into one read."""

from collections.abc import Callable

import msgspec

from tensorkeep.format.index import RAW, Block, DataFile

Target = memoryview | Callable[[memoryview], None] | None
"""Memory of the block's size, a function that takes its bytes, or None if it is only to be checked."""
Piece = tuple[Block, Target]

_GAP = 1 << 14  # Reading so many bytes that nobody wants is cheaper than another request.


class Span(msgspec.Struct):
    """Blocks that one read fetches."""

    file: DataFile
    start: int
    stop: int
    pieces: list[Piece]


def join_into_spans(pieces: list[Piece], longest: int) -> list[Span]:
    """Join the blocks of one file that lie close together. They are given in order."""
    spans: list[Span] = []
    span = None
    for piece in pieces:
        block = piece[0]
        stop = block.offset + block.length
        # A block that ends where the span does is its last block, wanted a second time.
        if span and (stop == span.stop or (0 <= block.offset - span.stop <= _GAP and stop - span.start <= longest)):
            span.pieces.append(piece)
            span.stop = stop
        else:
            span = Span(block.file, block.offset, stop, [piece])
            spans.append(span)
    return spans


def buffers_for(span: Span) -> tuple[list[memoryview], list[memoryview]]:
    """The buffers that take the span's bytes in order, and for each piece the buffer that takes its block."""
    buffers: list[memoryview] = []
    by_piece: list[memoryview] = []
    end = span.start
    for block, target in span.pieces:
        if block.offset > end:
            buffers.append(memoryview(bytearray(block.offset - end)))
        if block.offset >= end:  # Otherwise this is the block before, wanted a second time.
            if isinstance(target, memoryview) and len(target) == block.length and block.codec == RAW:
                buffers.append(target)
            else:
                buffers.append(memoryview(bytearray(block.length)))
            end = block.offset + block.length
        by_piece.append(buffers[-1])
    return buffers, by_piece
