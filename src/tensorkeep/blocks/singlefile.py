"""The single file: one data file that carries its own index."""

from collections.abc import Iterator

import msgspec

from tensorkeep.blocks.datafile import MAX_HEADER_BYTES, HeaderEntry, add_entry, alignment, frame_header, header_entry
from tensorkeep.blocks.fetch import Fetcher
from tensorkeep.blocks.index import RAW, ROW, DataFile, Index, Root, Table, join_tables, pack_starts
from tensorkeep.blocks.payload import BLOCK_SIZE, Draft, hash_payloads, windows_to_write
from tensorkeep.blocks.reader import BlockContents
from tensorkeep.blocks.seal import FORMAT, is_intact, parse_json, parse_versioned, seal
from tensorkeep.blocks.tree import Count, Node, arrays, path_text
from tensorkeep.errors import DamagedError, UnsupportedValueError, format_size
from tensorkeep.storage.interface import Chunk, Chunks, Storage, read_range

_OPENING = b'{"__metadata__":{"tensorkeep.checksum":"'
_INDEX_KEY = "tensorkeep.index"
PROBE_BYTES = 128


class About(msgspec.Struct):
    """What a file says of itself, beside its value."""

    time: float
    config: Node = None
    metrics: dict[str, float | str] = {}


class _FileIndex(msgspec.Struct):
    format: int
    requires: list[str]
    nbytes: Count
    about: About
    root: Root
    table: bytes


class _Header(msgspec.Struct):
    metadata: dict[str, str] = msgspec.field(name="__metadata__")


def is_single_file(first_bytes: bytes | bytearray) -> bool:
    """Either of two marks will do, so that damage to one cannot pass the file off as unchecked safetensors."""
    return b'"tensorkeep.checksum"' in first_bytes or f'"{_INDEX_KEY}"'.encode() in first_bytes


def file_chunks(draft: Draft, about: About) -> tuple[int, Chunks]:
    """The size of the file, and its bytes."""
    paths = arrays(draft.tree)
    for array, path in paths.items():
        if array.shard is not None and len(draft.payloads[array].data) < array.nbytes:
            raise UnsupportedValueError(
                f"Cannot save {path_text(path)} to one file: this rank holds only a shard. "
                "Save into a Run, and export that."
            )
        array.shard = None
    hash_payloads(list(draft.payloads.values()))
    order = sorted(paths, key=lambda array: -alignment(array))
    entries: dict[str, HeaderEntry] = {}
    rows: list[bytes] = []
    starts, offset = {}, 0
    for array in order:
        add_entry(entries, "/".join(paths[array]) or "value", header_entry(array, offset))
        starts[array], end = (0, len(rows)), offset + array.nbytes
        for block_hash in draft.payloads[array].hashes or ():
            length = min(end - offset, BLOCK_SIZE)
            rows.append(ROW.pack(block_hash, 0, offset, length, RAW))
            offset += length
    extents, (table,) = join_tables([Table(b"", pack_starts(map(starts.__getitem__, paths)), b"".join(rows))])
    index = msgspec.json.encode(_FileIndex(FORMAT, [], offset, about, Root(draft.tree, extents), table)).decode()
    text = msgspec.json.encode({"__metadata__": {_INDEX_KEY: index, "format": "pt"}, **entries})
    rest = text.removeprefix(b'{"__metadata__":{')
    header = frame_header(seal(rest + b" " * (-(len(_OPENING) + 34 + len(rest)) % 8), _OPENING))
    if len(header) > MAX_HEADER_BYTES:
        raise UnsupportedValueError(
            f"The value's names and small values take {format_size(len(header))}, and a safetensors header holds "
            f"{format_size(MAX_HEADER_BYTES)}. Keep bulk data in tensors, or save it in a Run."
        )

    def chunks() -> Iterator[Chunk]:
        yield header
        for array in order:
            yield from windows_to_write(draft.payloads[array], paths[array], 0, array.nbytes)

    return len(header) + offset, chunks


def open_single_file(storage: Storage, name: str, place: str) -> tuple[BlockContents, About]:
    size = storage.size(name)
    length = int.from_bytes(read_range(storage, name, 0, 8), "little")
    if length > min(size - 8, MAX_HEADER_BYTES):
        raise DamagedError(f"{place} is cut short or damaged: its header declares {length} bytes, and it has {size}")
    text = read_range(storage, name, 8, length)
    if not is_intact(text, _OPENING):
        raise DamagedError(f"{place} is damaged: its header does not match its checksum")
    metadata = parse_json(text, _Header, place).metadata
    stored = parse_versioned(metadata.get(_INDEX_KEY, ""), _FileIndex, place)
    file = DataFile(name, 8 + length + stored.nbytes, 8 + length, metadata["tensorkeep.checksum"])
    if size != file.size:
        cause = "cut short, as by a copy or download that stopped" if size < file.size else "damaged"
        raise DamagedError(f"{place} is {cause}: it has {size} bytes of {file.size}")
    fetcher = Fetcher(storage, "")
    fetcher.trust_header(file)
    index = Index(stored.root, [file], lambda offset, count: stored.table[offset : offset + count], place)
    return BlockContents(index, fetcher), stored.about
