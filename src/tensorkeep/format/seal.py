"""Hashes, and the checksum frame that records, notes and single files share in every format version."""

from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
import xxhash

from tensorkeep.errors import CheckpointError, DamagedError

Body = TypeVar("Body")

FORMAT = 1
COMPRESSION = "planes"
UNION = "union"
DELTAS = "delta"
LINES = "lines"
FEATURES = frozenset({COMPRESSION, UNION, DELTAS, LINES})
MAX_JSON_BYTES = 1 << 30

digest = xxhash.xxh3_128_digest
hexdigest = xxhash.xxh3_128_hexdigest

_OPENING = b'{"checksum":"'


class _Version(msgspec.Struct):
    format: int
    requires: list[str]


def seal(rest: bytes, opening: bytes = _OPENING) -> bytes:
    """Put a checksum of all that follows it between `opening` and the rest of a JSON object."""
    rest = b'",' + rest
    return opening + hexdigest(rest).encode() + rest


def is_sealed(first_bytes: bytes | memoryview) -> bool:
    return first_bytes[: len(_OPENING)] == _OPENING


def is_intact(data: bytes | bytearray, opening: bytes = _OPENING) -> bool:
    end = len(opening) + 32
    return data[:end] == opening + hexdigest(memoryview(data)[end:]).encode()


def seal_json(body: msgspec.Struct) -> bytes:
    return seal(msgspec.json.encode(body)[1:] + b"\n")


def unseal_json(data: bytes, kind: type[Body], place: str) -> Body:
    if not is_intact(data):
        raise DamagedError(f"{place} {'does not match its checksum' if data else 'is empty'}")
    return parse_versioned(data, kind, place)


def parse_versioned(data: bytes | str, kind: type[Body], place: str) -> Body:
    version = parse_json(data, _Version, place)
    require_supported(version.format, version.requires, place)
    body: Body = parse_json(data, kind, place)
    return body


def require_supported(version: int, requires: Iterable[str], place: str) -> None:
    lacking = [f"format {version}"] if version > FORMAT else sorted(set(requires) - FEATURES)
    if lacking:
        raise CheckpointError(
            f"{place} was written by a newer tensorkeep: it needs {', '.join(lacking)}. Upgrade tensorkeep to use it."
        )


def parse_json(data: bytes | bytearray | memoryview | str, kind: Any, place: str) -> Any:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise DamagedError(f"{place} is malformed: {error}") from None
