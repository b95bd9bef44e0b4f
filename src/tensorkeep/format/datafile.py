"""The header of a data file, which makes it a valid safetensors file."""

import msgspec

from tensorkeep.format.tree import Array

MAX_HEADER_BYTES = 100_000_000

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


def header_entry(array: Array, offset: int) -> HeaderEntry:
    dtype = SAFETENSORS_DTYPES.get(array.dtype)
    return HeaderEntry(dtype or "U8", array.shape if dtype else (array.nbytes,), (offset, offset + array.nbytes))


def add_entry(entries: dict[str, HeaderEntry], name: str, entry: HeaderEntry) -> None:
    """Keys such as `1` and `"1"` give the same name, so the later entry gets a suffix."""
    while name in entries or name == "__metadata__":
        name = f"{name}~{len(entries)}"
    entries[name] = entry


def alignment(array: Array) -> int:
    """Sorting by this, widest first, leaves every tensor aligned without gaps."""
    return min(array.nbytes & -array.nbytes, 8)


def frame_header(text: bytes, width: int = 0) -> bytes:
    text = text.ljust(max(width, len(text) + -len(text) % 8))
    return len(text).to_bytes(8, "little") + text
