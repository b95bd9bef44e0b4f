"""safetensors files, and NumPy's `.npz`."""

import io
import math
from typing import Any

import msgspec
import numpy as np

from tensorkeep.blocks.payload import Bytes
from tensorkeep.errors import CheckpointError, DamagedError
from tensorkeep.foreign.archive import Archive
from tensorkeep.foreign.lazy import Lazy, Materialized, checked_shape, strided
from tensorkeep.foreign.regions import Window
from tensorkeep.foreign.unpickle import unpickle
from tensorkeep.format.datafile import MAX_HEADER_BYTES, SAFETENSORS_DTYPES, HeaderEntry
from tensorkeep.format.seal import parse_json
from tensorkeep.values import atoms, ndarrays

_DTYPES = {name: dtype for dtype, name in SAFETENSORS_DTYPES.items()} | {
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}


def read_safetensors(data: Bytes, place: str) -> dict[str, Lazy]:
    header_length = int.from_bytes(data[:8], "little")
    if header_length > MAX_HEADER_BYTES:
        raise ValueError(f"its header declares {header_length:,} bytes, past the limit of 100 MB")
    entries = parse_json(Window(data, 8, header_length)[:], dict[str, msgspec.Raw], f"the header of {place}")
    if _has_our_index(bytes(entries.pop("__metadata__", b""))):
        raise DamagedError(
            f"{place} has tensorkeep's index, but another tool has rewritten it. Save it without that metadata."
        )
    body_start = 8 + header_length
    body = Window(data, body_start, len(data) - body_start)
    tensors = {}
    for name, text in entries.items():
        entry = parse_json(text, HeaderEntry, f"{name} of {place}")
        tensors[name] = _safetensors_tensor(name, entry, body, place)
    nbytes = sum(len(tensor.data) for tensor in tensors.values())
    if nbytes != len(body):
        raise ValueError(f"its tensors take {nbytes:,} bytes, and it has {len(body):,}")
    return tensors


def _has_our_index(metadata: bytes) -> bool:
    """Any key of ours counts, except `tensorkeep.file`, which only names a data file of a run."""
    return b'"tensorkeep.' in metadata.replace(b'"tensorkeep.file"', b"")


def _safetensors_tensor(name: str, entry: HeaderEntry, body: Bytes, place: str) -> Lazy:
    if entry.dtype not in _DTYPES:
        raise CheckpointError(f"{name} of {place} has the dtype {entry.dtype}, which torch lacks.")
    dtype = _DTYPES[entry.dtype]
    shape = checked_shape(entry.shape)
    if entry.dtype == "F4":  # safetensors counts 4-bit values, and torch counts pairs of them.
        shape = (*shape[:-1], shape[-1] // 2)
    start, stop = entry.data_offsets
    if stop - start != math.prod(shape) * atoms.torch_dtype(dtype).itemsize:
        raise ValueError(f"{stop - start} bytes are not {name}, of shape {shape}")
    return Lazy(dtype, shape, Window(body, start, stop - start))


def read_npz(archive: Archive) -> dict[str, Any]:
    return {name.removesuffix(".npy"): _read_npy(archive, name) for name in archive.names}


def _read_npy(archive: Archive, name: str) -> Any:
    with archive.stream(name) as file:
        npy = np.lib.format
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
        start = file.tell()
    if dtype.hasobject:
        return unpickle(io.BytesIO(archive.read(name)[start:]))
    shape = checked_shape(shape)
    data: Bytes = Window(archive.member(name), start, math.prod(shape) * dtype.itemsize)
    if fortran:
        strides = [math.prod(shape[:axis]) for axis in range(len(shape))]
        data = strided(data, dtype.itemsize, 0, shape, strides)
    if dtype.names:
        return np.frombuffer(data[:], dtype).reshape(shape)
    return Lazy(ndarrays.dtype_name(dtype), shape, data, "ndarray")


def as_tensors(state: Any) -> Any:
    """Turn the arrays of a state dict that was saved through NumPy back into tensors."""
    if type(state) is not dict:
        return state
    return {name: _as_tensor(value) for name, value in state.items()}


def _as_tensor(value: Any) -> Any:
    if not isinstance(value, Lazy) or value.kind != "ndarray":
        return value
    dtype = np.dtype(value.dtype)
    if dtype.name not in SAFETENSORS_DTYPES and dtype.name != "complex128":
        return value
    if dtype.isnative:
        return Lazy(dtype.name, value.shape, value.data)

    def swap_bytes() -> memoryview:
        return ndarrays.memory_of(np.frombuffer(value.data[:], dtype).byteswap())

    return Lazy(dtype.name, value.shape, Materialized(len(value.data), swap_bytes))
