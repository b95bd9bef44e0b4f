"""Hash blocks and write the new ones in one reading, for bytes that are costly to read."""

from collections.abc import Iterator, Sequence

from tensorkeep.blocks.hashing import Hasher
from tensorkeep.blocks.payload import blocks_in, windows
from tensorkeep.blocks.write import (
    BlockRange,
    Written,
    add_block,
    alignment_order,
    compress_block,
    header_for,
    locate_written,
)
from tensorkeep.format.datafile import compressed_header, plain_header, widened
from tensorkeep.format.index import RAW, Block
from tensorkeep.storage.interface import Chunk, Storage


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
