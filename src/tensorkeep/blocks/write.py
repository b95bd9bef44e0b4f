"""Write blocks into a data file, as they are or compressed."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec

from tensorkeep.blocks.hashing import HashedArray, Hasher
from tensorkeep.blocks.payload import blocks_in, neighbours, windows
from tensorkeep.format.datafile import WholeTensor, compressed_header, group_header, plain_header, widened
from tensorkeep.format.index import BLOCK_SIZE, PLANES, RAW, Block, DataFile
from tensorkeep.format.seal import hexdigest
from tensorkeep.format.tree import Array
from tensorkeep.storage.direct import SECTOR
from tensorkeep.storage.interface import Chunk, Storage

_MAX_NAMED_TINY = 1000

Written = tuple[bytes, int, int]
"""A block's hash, stored length and codec."""
Encoded = tuple[bytes, int, Sequence[Chunk]]
"""A block's hash, codec and stored bytes."""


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


def add_block(ranges: list[BlockRange], item: HashedArray, number: int) -> None:
    """Lengthen the last range if the block follows it."""
    length = item.block_size(number)
    last = ranges[-1] if ranges else None
    if last and last.source is item and last.first + last.count == number:
        ranges[-1] = BlockRange(item, last.first, last.count + 1, last.nbytes + length)
    else:
        ranges.append(BlockRange(item, number, 1, length))


def alignment_order(blocks: BlockRange) -> tuple[int, bool]:
    """Ranges that fill whole sectors come first, since they can go to the disk straight from a snapshot.

    The others follow by their alignment, widest first, which leaves every tensor aligned without gaps.
    """
    alignment = blocks.nbytes & -blocks.nbytes
    return -min(alignment, SECTOR), blocks.nbytes < BLOCK_SIZE


def header_for(name: str, ranges: Sequence[BlockRange]) -> bytes:
    """The header of a file that holds these ranges in this order, not compressed."""
    return plain_header(name, total_bytes(ranges), _whole_tensors(ranges), name_tiny=len(ranges) <= _MAX_NAMED_TINY)


def write_data_file(storage: Storage, folder: str, name: str, ranges: Sequence[BlockRange]) -> list[Block]:
    ranges = sorted(ranges, key=alignment_order)
    return _write(storage, folder, name, header_for(name, ranges), ranges)


def write_group_file(storage: Storage, folder: str, name: str, ranges: Sequence[BlockRange]) -> list[Block]:
    """Each range is a whole array of a file group, and they are in order already."""
    header = group_header(name, [(blocks.source.path[-1], blocks.source.array) for blocks in ranges])
    return _write(storage, folder, name, header, ranges)


def _write(storage: Storage, folder: str, name: str, header: bytes, ranges: Sequence[BlockRange]) -> list[Block]:
    def chunks() -> Iterator[Chunk]:
        yield header
        for is_in_snapshot, group in itertools.groupby(ranges, _is_whole_in_snapshot):
            if is_in_snapshot:  # Payloads that lie side by side there are written as one.
                for _, data in neighbours(blocks.source.payload for blocks in group):
                    yield from windows(data)
            else:
                for blocks in group:
                    yield from blocks.windows()

    storage.write(f"{folder}/{name}", chunks)
    return _locate(ranges, DataFile(name, len(header) + total_bytes(ranges), len(header), hexdigest(header)))


def _is_whole_in_snapshot(blocks: BlockRange) -> bool:
    payload = blocks.source.payload
    return payload.buffer is not None and blocks.nbytes == len(payload.data)


def write_compressed_file(storage: Storage, folder: str, name: str, ranges: Sequence[BlockRange]) -> list[Block]:
    def compressed() -> Iterator[Encoded]:
        for blocks in ranges:
            for block_hash, block in zip(blocks.hashes, blocks_in(blocks.windows()), strict=True):
                yield block_hash, *compress_block(blocks.source.array, block)

    return write_encoded_file(storage, folder, name, compressed)


def write_encoded_file(
    storage: Storage, folder: str, name: str, encoded: Callable[[], Iterable[Encoded]]
) -> list[Block]:
    """The file has one `U8` entry. Its length is known last, so the header is given room and written again."""
    written: list[Written] = []

    def header() -> bytes:
        return compressed_header(name, sum(length for _, length, _ in written))

    def chunks() -> Iterator[Chunk]:
        yield header()
        for block_hash, codec, pieces in encoded():
            written.append((block_hash, sum(map(len, pieces)), codec))
            yield from pieces

    storage.write(f"{folder}/{name}", chunks, header)
    return locate_written(name, header(), written)


def locate_written(name: str, header: bytes, written: Sequence[Written]) -> list[Block]:
    """Where each block lies in a file that has this header, and then these blocks."""
    file = DataFile(name, len(header) + sum(length for _, length, _ in written), len(header), hexdigest(header))
    located, offset = [], 0
    for block_hash, length, codec in written:
        located.append(Block(block_hash, file, offset, length, codec))
        offset += length
    return located


def element_width(array: Array) -> int:
    return array.nbytes // math.prod(array.shape)


def compress_block(array: Array, block: memoryview) -> tuple[int, Sequence[Chunk]]:
    """The codec and the stored bytes."""
    from tensorkeep.format.planes import compress  # Imported late, since it brings in NumPy and zstd.

    pieces = compress(block, element_width(array))
    return (PLANES, pieces) if pieces else (RAW, [block])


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


def hash_and_write(
    storage: Storage,
    folder: str,
    name: str,
    ranges: Sequence[BlockRange],
    hasher: Hasher,
    stored: set[bytes],
    *,
    compress: bool,
) -> list[Block]:
    """Each range is a whole array, whose hashes are filled in. `stored` has the blocks to skip, and gains the others.

    Which blocks the file holds is known last, so the header is given room and written again.
    """
    ranges = sorted(ranges, key=alignment_order)
    room = len(compressed_header(name, 0))  # That is enough for any small header that names no tensor.
    if not compress:
        room = max(room, len(header_for(name, ranges)))
    kept: list[BlockRange] = []
    written: list[Written] = []

    def header() -> bytes:
        nbytes = sum(length for _, length, _ in written)
        return compressed_header(name, nbytes) if compress else _fitting_header(name, kept, nbytes, room)

    def chunks() -> Iterator[Chunk]:
        yield bytes(room)
        for blocks in ranges:
            item = blocks.source
            for number, block in enumerate(blocks_in(windows(item.payload.data))):
                block_hash = hasher.hash_block(item.payload, block)
                item.hashes[number] = block_hash
                if block_hash in stored:
                    continue
                stored.add(block_hash)
                codec, pieces = compress_block(item.array, block) if compress else (RAW, [block])
                add_block(kept, item, number)
                written.append((block_hash, sum(map(len, pieces)), codec))
                yield from pieces

    storage.write(f"{folder}/{name}", chunks, header)
    return locate_written(name, header(), written)


def _fitting_header(name: str, kept: Sequence[BlockRange], nbytes: int, room: int) -> bytes:
    """Skipped blocks can lengthen a header, by leaving gaps to name. It then names no tensor."""
    header = header_for(name, kept)
    return widened(header if len(header) <= room else plain_header(name, nbytes, (), name_tiny=False), room)
