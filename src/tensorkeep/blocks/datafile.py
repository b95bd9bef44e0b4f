"""Data files, each a valid safetensors file."""

import itertools
import math
from collections.abc import Iterator, Sequence

import msgspec

from tensorkeep.blocks.index import PLANES, RAW, Block, DataFile
from tensorkeep.blocks.payload import BLOCK_SIZE, Payload, block_count, windows_to_write
from tensorkeep.blocks.seal import hexdigest
from tensorkeep.blocks.tree import Array, Path
from tensorkeep.storage.direct import SECTOR, STRETCH
from tensorkeep.storage.interface import Chunk, Storage

MAX_HEADER_BYTES = 100_000_000
_MAX_NAMED_TINY = 1000
_TINY = 1 << 16

SAFETENSORS_DTYPES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64", "bool": "BOOL",
    "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8",
    "uint64": "U64", "uint32": "U32", "uint16": "U16", "uint8": "U8",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ",
}  # fmt: skip


class HeaderEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class Stretch(msgspec.Struct, gc=False):
    """Consecutive blocks of one array that are to be written."""

    array: Array
    path: Path
    payload: Payload
    first: int
    count: int
    nbytes: int

    @property
    def start(self) -> int:
        return self.first * BLOCK_SIZE


def header_entry(array: Array, offset: int) -> HeaderEntry:
    dtype = SAFETENSORS_DTYPES.get(array.dtype)
    return HeaderEntry(dtype or "U8", array.shape if dtype else (array.nbytes,), (offset, offset + array.nbytes))


def add_entry(entries: dict[str, HeaderEntry], name: str, entry: HeaderEntry) -> None:
    """Keys such as `1` and `"1"` have one name, so the later gets a suffix."""
    while name in entries or name == "__metadata__":
        name = f"{name}~{len(entries)}"
    entries[name] = entry


def alignment(array: Array) -> int:
    """Sorting by this, widest first, leaves every tensor aligned without gaps."""
    return min(array.nbytes & -array.nbytes, 8)


def frame_header(text: bytes, width: int = 0) -> bytes:
    text = text.ljust(max(width, len(text) + -len(text) % 8))
    return len(text).to_bytes(8, "little") + text


def write_data_file(storage: Storage, folder: str, name: str, stretches: Sequence[Stretch]) -> list[Block]:
    # Widest first again, but up to a sector: what lies on one can go to the disk straight from a snapshot.
    stretches = sorted(stretches, key=lambda s: (-min(s.nbytes & -s.nbytes, SECTOR), s.nbytes < BLOCK_SIZE))
    header = _header(name, _entries(stretches))
    if sum(stretch.nbytes for stretch in stretches) > STRETCH:
        header = frame_header(header[8:], len(header) + -len(header) % SECTOR - 8)

    def chunks() -> Iterator[Chunk]:
        yield header
        for stretch in stretches:
            yield from windows_to_write(stretch.payload, stretch.path, stretch.start, stretch.start + stretch.nbytes)

    storage.write(f"{folder}/{name}", chunks)
    file = DataFile(name, len(header) + sum(stretch.nbytes for stretch in stretches), len(header), hexdigest(header))
    return lay_out(stretches, file)


def write_compressed_file(storage: Storage, folder: str, name: str, stretches: Sequence[Stretch]) -> list[Block]:
    """One `U8` entry. Its length is known last, so the header is given room and written again."""
    from tensorkeep.blocks.planes import compress  # brings in NumPy and zstd

    rows: list[tuple[bytes, int, int]] = []

    def header() -> bytes:
        size = sum(length for _, length, _ in rows)
        return _header(name, {"blocks@0": HeaderEntry("U8", (size,), (0, size))}, width=248)

    def chunks() -> Iterator[Chunk]:
        yield header()
        for stretch in stretches:
            hashes = iter((stretch.payload.hashes or [])[stretch.first :])
            width = stretch.array.nbytes // math.prod(stretch.array.shape)
            for window in windows_to_write(
                stretch.payload, stretch.path, stretch.start, stretch.start + stretch.nbytes
            ):
                for at in range(0, len(window), BLOCK_SIZE):
                    block = window[at : at + BLOCK_SIZE]
                    pieces = compress(block, width)
                    rows.append((next(hashes), sum(map(len, pieces or [block])), PLANES if pieces else RAW))
                    yield from pieces or [block]

    storage.write(f"{folder}/{name}", chunks, header)
    offsets = list(itertools.accumulate((length for _, length, _ in rows), initial=0))
    file = DataFile(name, len(header()) + offsets[-1], len(header()), hexdigest(header()))
    return [
        Block(block_hash, file, at, length, codec)
        for (block_hash, length, codec), at in zip(rows, offsets, strict=False)
    ]


def lay_out(stretches: Sequence[Stretch], file: DataFile) -> list[Block]:
    blocks, offset = [], 0
    for stretch in stretches:
        hashes, left = stretch.payload.hashes, stretch.nbytes
        assert hashes is not None
        for block_hash in hashes[stretch.first : stretch.first + stretch.count]:
            length = min(left, BLOCK_SIZE)
            blocks.append(Block(block_hash, file, offset, length))
            offset, left = offset + length, left - length
    return blocks


def _header(name: str, entries: dict[str, HeaderEntry], width: int = 0) -> bytes:
    return frame_header(msgspec.json.encode({"__metadata__": {"tensorkeep.file": name}, **entries}), width)


def _entries(stretches: Sequence[Stretch]) -> dict[str, HeaderEntry]:
    """Whole tensors go under their paths. What lies between them is one `U8` entry."""
    name_tiny = len(stretches) <= _MAX_NAMED_TINY
    entries: dict[str, HeaderEntry] = {}
    offset = named_until = 0

    def add_unnamed() -> None:
        if named_until < offset:
            add_entry(
                entries, f"blocks@{named_until}", HeaderEntry("U8", (offset - named_until,), (named_until, offset))
            )

    for stretch in stretches:
        array = stretch.array
        is_whole = stretch.count == block_count(array.nbytes) and array.shard is None
        if is_whole and (name_tiny or array.nbytes > _TINY) and len(entries) < 50_000:
            add_unnamed()
            add_entry(entries, "/".join(stretch.path)[-250:], header_entry(array, offset))
            named_until = offset + array.nbytes
        offset += stretch.nbytes
    add_unnamed()
    return entries
