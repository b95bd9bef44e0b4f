"""The single file: one data file that carries its own index."""

from collections.abc import Iterator

import msgspec

from tensorkeep.blocks.fetch import Fetcher
from tensorkeep.blocks.hashing import Hasher, hash_draft
from tensorkeep.blocks.health import examine, summarize
from tensorkeep.blocks.payload import Draft
from tensorkeep.blocks.reader import BlockContents
from tensorkeep.errors import DamagedError, UnsupportedValueError
from tensorkeep.format.datafile import MAX_HEADER_BYTES, HeaderEntry, add_entry, alignment, frame_header, header_entry
from tensorkeep.format.index import BLOCK_SIZE, RAW, ROW, DataFile, Root, Table, pack_starts, seal_table
from tensorkeep.format.index_view import Index
from tensorkeep.format.record import Unhealthy
from tensorkeep.format.seal import FORMAT, is_intact, parse_json, parse_versioned, seal
from tensorkeep.format.tree import Count, Node, arrays, path_text
from tensorkeep.messages import format_size
from tensorkeep.storage.interface import Chunk, Chunks, Storage, read_range

_OPENING = b'{"__metadata__":{"tensorkeep.checksum":"'
_INDEX_KEY = "tensorkeep.index"
PROBE_BYTES = 128


class About(msgspec.Struct):
    """What a file says of itself, beside its value."""

    time: float
    config: Node = None
    metrics: dict[str, float | str] = {}
    finite: bool | None = None
    """Whether it is healthy. None if an earlier version saved it."""
    unhealthy: Unhealthy | None = None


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


def file_chunks(draft: Draft, about: About) -> tuple[int, Chunks, About]:
    """The size of the file, its bytes, and `about` with its health."""
    _make_unsharded(draft)
    hashed = hash_draft(draft, Hasher({}))
    unhealthy = summarize(examine(draft, hashed.non_finite, only_models=True).unhealthy)
    about = msgspec.structs.replace(about, finite=not unhealthy, unhealthy=unhealthy)
    in_tree_order = hashed.arrays
    in_file_order = sorted(in_tree_order, key=lambda item: -alignment(item.array))
    entries: dict[str, HeaderEntry] = {}
    rows: list[bytes] = []
    starts, offset = {}, 0
    for item in in_file_order:
        add_entry(entries, "/".join(item.path) or "value", header_entry(item.array, offset))
        starts[item] = 0, len(rows)
        end = offset + item.array.nbytes
        for block_hash in item.hashes:
            length = min(end - offset, BLOCK_SIZE)
            rows.append(ROW.pack(block_hash, 0, offset, length, RAW))
            offset += length
    table = Table(trees=b"", starts=pack_starts(starts[item] for item in in_tree_order), rows=b"".join(rows))
    extent, packed_table = seal_table(table)
    header = _header(_FileIndex(FORMAT, [], offset, about, Root(draft.tree, [extent]), packed_table), entries)

    def chunks() -> Iterator[Chunk]:
        yield header
        for item in in_file_order:
            yield from item.windows(0, item.array.nbytes)

    return len(header) + offset, chunks, about


def _make_unsharded(draft: Draft) -> None:
    """A sharded tensor fits into one file only if this rank holds all of it."""
    for array, payload in draft.payloads.items():
        if array.shard is not None and len(payload.data) < array.nbytes:
            raise UnsupportedValueError(
                f"Cannot save {path_text(arrays(draft.tree)[array])} to one file: this rank holds only a shard. "
                "Save into a Run, and export that."
            )
        array.shard = None


def _header(index: _FileIndex, entries: dict[str, HeaderEntry]) -> bytes:
    metadata = {_INDEX_KEY: msgspec.json.encode(index).decode(), "format": "pt"}
    rest = msgspec.json.encode({"__metadata__": metadata, **entries}).removeprefix(b'{"__metadata__":{')
    # The padding comes before the seal, so that the checksum covers it.
    padding = b" " * (-(len(seal(b"", _OPENING)) + len(rest)) % 8)
    header = frame_header(seal(rest + padding, _OPENING))
    if len(header) > MAX_HEADER_BYTES:
        raise UnsupportedValueError(
            f"The value's names and small values take {format_size(len(header))}, and a safetensors header holds "
            f"{format_size(MAX_HEADER_BYTES)}. Keep bulk data in tensors, or save it in a Run."
        )
    return header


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
