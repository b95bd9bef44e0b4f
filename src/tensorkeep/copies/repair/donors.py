"""Find undamaged blocks and indexes for a repair, in the run itself or in others."""

import errno
from collections import defaultdict
from collections.abc import Collection, Sequence

from tensorkeep.blocks.fetch import decoded
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.stored import open_record, run_fetcher
from tensorkeep.errors import DamagedError
from tensorkeep.format.index import RAW, Block, DataFile
from tensorkeep.format.names import DATA
from tensorkeep.format.record import IndexFile, Record
from tensorkeep.storage.interface import Chunk, Storage, read_range

Donor = tuple[Storage, Block]
"""A stored block that has the same hash as a damaged one."""


def read_if_possible(storage: Storage, name: str, offset: int, length: int) -> bytearray | None:
    """None if the file is missing or too short, or the disk cannot read that part of it."""
    try:
        return read_range(storage, f"{DATA}/{name}", offset, length)
    except (FileNotFoundError, EOFError):
        return None
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return None


def used_blocks(storage: Storage, record: Record, parts: Collection[str] | None = None) -> set[Block] | None:
    """None if the index is damaged."""
    try:
        return {block for _, blocks in open_record(record, run_fetcher(storage)).used_blocks(parts) for block in blocks}
    except DamagedError:
        return None


def find_donors(catalogs: Sequence[Catalog], hashes: Collection[bytes]) -> dict[bytes, list[Donor]]:
    """Every place where a block with one of these hashes should lie. None of them has been read yet."""
    donors: dict[bytes, dict[Donor, None]] = defaultdict(dict)
    for catalog in catalogs:
        for entry in reversed(catalog.entries()):
            for block in used_blocks(catalog.storage, entry.record, entry.parts) or ():
                if block.hash in hashes:
                    donors[block.hash][catalog.storage, block] = None
    return {block_hash: list(places) for block_hash, places in donors.items()}


def sound_bytes(donor: Donor) -> memoryview | None:
    """The donor's decoded bytes, unless they are damaged."""
    storage, block = donor
    stored = {}
    for link in block.chain():
        data = _stored_bytes(storage, link)
        if data is None:
            return None
        stored[link] = data
    return decoded(block.chain(), stored)


def stored_form(block: Block, donor: Donor, base: memoryview | None) -> Chunk | None:
    """The bytes that belong in the place of `block`, made from the donor's. None if those are damaged too.

    A delta needs the sound bytes of its `base`.
    """
    storage, other = donor
    if block.base and base is None:
        return None
    if (other.codec, other.length) == (block.codec, block.length):
        stored = _stored_bytes(storage, other)
        memory = None if base is None else memoryview(bytearray(base))
        if stored is not None and decoded([block], {block: stored}, memory) is not None:
            return stored
    data = sound_bytes(donor)
    return data if data is None or block.codec == RAW else _encoded_to(block.length, data, base)


def _stored_bytes(storage: Storage, block: Block) -> memoryview | None:
    stored = read_if_possible(storage, block.file.name, block.file.header + block.offset, block.length)
    return None if stored is None else memoryview(stored)


def _encoded_to(length: int, data: memoryview, base: memoryview | None) -> bytes | None:
    """Encode the data as its writer did. The width of its elements is not known, so the stored length decides."""
    # Imported late, since they bring in NumPy and zstd.
    from tensorkeep.format.delta import encode
    from tensorkeep.format.planes import compress

    for width in (4, 2, 1, 8):
        stored = b"".join(compress(data, width) or ()) if base is None else encode(data, base, width)
        if len(stored) == length:
            return stored
    return None


def find_index(catalogs: Sequence[Catalog], index: IndexFile) -> bytes | None:
    """Copies of a checkpoint have the same index, since it names files by their positions."""
    for catalog in catalogs:
        for entry in catalog.entries():
            other = entry.record.index
            if other is None or (other.hash, other.size) != (index.hash, index.size):
                continue
            if used_blocks(catalog.storage, entry.record) is not None:
                return catalog.storage.read(f"{DATA}/{other.name}")
    return None


def copies_of(catalogs: Sequence[Catalog], file: DataFile) -> list[tuple[Storage, str]]:
    """The copies of a file and the hard links to it, by storage and name."""
    found: dict[tuple[Storage, str], None] = {}
    for catalog in catalogs:
        for entry in catalog.entries():
            for other in entry.record.files:
                if other.hash == file.hash:
                    found[catalog.storage, other.name] = None
    return list(found)
