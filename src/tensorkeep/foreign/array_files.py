"""safetensors files, and NumPy's `.npz`."""

import io
import math
from typing import Any

import msgspec
import numpy as np

from tensorkeep.blocks.datafile import MAX_HEADER_BYTES, SAFETENSORS_DTYPES, HeaderEntry
from tensorkeep.blocks.payload import Bytes
from tensorkeep.blocks.seal import parse_json
from tensorkeep.errors import CheckpointError, DamagedError
from tensorkeep.foreign.archive import Archive
from tensorkeep.foreign.lazy import Lazy, Materialized, checked_shape, strided
from tensorkeep.foreign.regions import Window
from tensorkeep.foreign.unpickle import unpickle
from tensorkeep.values import atoms, ndarrays

_DTYPES = {name: dtype for dtype, name in SAFETENSORS_DTYPES.items()} | {
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}


def read_safetensors(data: Bytes, place: str) -> dict[str, Lazy]:
    length = int.from_bytes(data[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"its header declares {length:,} bytes, past the limit of 100 MB")
    entries = parse_json(Window(data, 8, length)[:], dict[str, msgspec.Raw], f"the header of {place}")
    if b'"tensorkeep.' in bytes(entries.pop("__metadata__", b"")).replace(b'"tensorkeep.file"', b""):
        raise DamagedError(
            f"{place} has tensorkeep's index, but another tool has rewritten it. Save it without that metadata."
        )
    body, tensors, end = Window(data, 8 + length, len(data) - 8 - length), {}, 0
    for name, text in entries.items():
        entry: HeaderEntry = parse_json(text, HeaderEntry, f"{name} of {place}")
        if entry.dtype not in _DTYPES:
            raise CheckpointError(f"{name} of {place} has the dtype {entry.dtype}, which torch lacks.")
        shape, (start, stop) = checked_shape(entry.shape), entry.data_offsets
        shape = (*shape[:-1], shape[-1] // 2) if entry.dtype == "F4" else shape  # torch counts pairs
        if stop - start != math.prod(shape) * atoms.torch_dtype(_DTYPES[entry.dtype]).itemsize:
            raise ValueError(f"{stop - start} bytes are not {name}, of shape {shape}")
        tensors[name], end = Lazy(_DTYPES[entry.dtype], shape, Window(body, start, stop - start)), end + stop - start
    if end != len(body):
        raise ValueError(f"its tensors take {end:,} bytes, and it has {len(body):,}")
    return tensors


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
        data = strided(data, dtype.itemsize, 0, shape, [math.prod(shape[:at]) for at in range(len(shape))])
    if dtype.names:
        return np.frombuffer(data[:], dtype).reshape(shape)
    return Lazy(ndarrays.dtype_name(dtype), shape, data, "ndarray")


def as_tensors(state: Any) -> Any:
    """For a state dict that was saved through NumPy."""
    return {name: _as_tensor(value) for name, value in state.items()} if type(state) is dict else state


def _as_tensor(value: Any) -> Any:
    if not isinstance(value, Lazy) or value.kind != "ndarray":
        return value
    dtype = np.dtype(value.dtype)
    if dtype.name not in SAFETENSORS_DTYPES and dtype.name != "complex128":
        return value
    swapped = Materialized(len(value.data), lambda: ndarrays.memory_of(np.frombuffer(value.data[:], dtype).byteswap()))
    return Lazy(dtype.name, value.shape, value.data if dtype.isnative else swapped)
