"""Write blocks into a data file, as they are or compressed."""

import math
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from tensorkeep.blocks.hashing import HashedArray
from tensorkeep.format.datafile import (
    WholeTensor,
    compressed_header,
    model_header,
    plain_header,
)
from tensorkeep.format.index import BLOCK_SIZE, PLANES, RAW, Block, DataFile
from tensorkeep.format.seal import hexdigest
from tensorkeep.storage.direct import SECTOR
from tensorkeep.storage.interface import Chunk, Storage

_MAX_NAMED_TINY = 1000


class BlockRange(msgspec.Struct, frozen=True, gc=False):
    """Consecutive blocks of one array."""

    source: HashedArray
    first: int
    count: int
    nbytes: int

    @property
    def hashes(self) -> list[bytes]:
        return self.source.hashes[self.first : self.first + self.count]

    def windows(self) -> Iterator[memoryview]:
        start = self.first * BLOCK_SIZE
        return self.source.windows(start, start + self.nbytes)


def total_bytes(ranges: Iterable[BlockRange]) -> int:
    return sum(blocks.nbytes for blocks in ranges)


def write_data_file(storage: Storage, folder: str, name: str, ranges: Sequence[BlockRange]) -> list[Block]:
    ranges = sorted(ranges, key=alignment_order)
    header = plain_header(name, total_bytes(ranges), _whole_tensors(ranges), name_tiny=len(ranges) <= _MAX_NAMED_TINY)
    return _write(storage, folder, name, header, ranges)


def write_model_file(storage: Storage, folder: str, name: str, ranges: Sequence[BlockRange]) -> list[Block]:
    """Each range is a whole tensor of a model folder, and they are in order already."""
    header = model_header(name, [(blocks.source.path[-1], blocks.source.array) for blocks in ranges])
    return _write(storage, folder, name, header, ranges)


def _write(storage: Storage, folder: str, name: str, header: bytes, ranges: Sequence[BlockRange]) -> list[Block]:
    def chunks() -> Iterator[Chunk]:
        yield header
        for blocks in ranges:
            yield from blocks.windows()

    storage.write(f"{folder}/{name}", chunks)
    return _locate(ranges, DataFile(name, len(header) + total_bytes(ranges), len(header), hexdigest(header)))


def write_compressed_file(storage: Storage, folder: str, name: str, ranges: Sequence[BlockRange]) -> list[Block]:
    """The file has one `U8` entry. Its length is known last, so the header is given room and written again."""
    written: list[tuple[bytes, int, int]] = []

    def header() -> bytes:
        return compressed_header(name, sum(length for _, length, _ in written))

    def chunks() -> Iterator[Chunk]:
        yield header()
        for blocks in ranges:
            for block_hash, (codec, pieces) in zip(blocks.hashes, _compressed(blocks), strict=True):
                written.append((block_hash, sum(map(len, pieces)), codec))
                yield from pieces

    storage.write(f"{folder}/{name}", chunks, header)
    final = header()
    file = DataFile(name, len(final) + sum(length for _, length, _ in written), len(final), hexdigest(final))
    located, offset = [], 0
    for block_hash, length, codec in written:
        located.append(Block(block_hash, file, offset, length, codec))
        offset += length
    return located


def _compressed(blocks: BlockRange) -> Iterator[tuple[int, Sequence[Chunk]]]:
    """The codec and the stored bytes of each block."""
    from tensorkeep.format.planes import compress  # Imported late, since it brings in NumPy and zstd.

    array = blocks.source.array
    width = array.nbytes // math.prod(array.shape)
    for window in blocks.windows():
        for at in range(0, len(window), BLOCK_SIZE):
            block = window[at : at + BLOCK_SIZE]
            pieces = compress(block, width)
            yield (PLANES, pieces) if pieces else (RAW, [block])


def alignment_order(blocks: BlockRange) -> tuple[int, bool]:
    """Ranges that fill whole sectors come first, since they can go to the disk straight from a snapshot.

    The others follow by their alignment, widest first, which leaves every tensor aligned without gaps.
    """
    alignment = blocks.nbytes & -blocks.nbytes
    return -min(alignment, SECTOR), blocks.nbytes < BLOCK_SIZE


def _locate(ranges: Sequence[BlockRange], file: DataFile) -> list[Block]:
    located, offset = [], 0
    for blocks in ranges:
        end = offset + blocks.nbytes
        for block_hash in blocks.hashes:
            length = min(end - offset, BLOCK_SIZE)
            located.append(Block(block_hash, file, offset, length))
            offset += length
    return located


def _whole_tensors(ranges: Sequence[BlockRange]) -> list[WholeTensor]:
    tensors, offset = [], 0
    for blocks in ranges:
        array = blocks.source.array
        if blocks.nbytes == array.nbytes and array.shard is None:
            tensors.append((offset, blocks.source.path, array))
        offset += blocks.nbytes
    return tensors
