"""Builders for the NumPy arrays, scalars and dtypes that a pickle may name."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkeep.foreign.lazy import checked_shape
from tensorkeep.foreign.pickling.parse import EvaluatedCall
from tensorkeep.foreign.pickling.python_builders import as_bytes
from tensorkeep.values.classes import Opaque


def _dtype(call: EvaluatedCall) -> np.dtype[Any]:
    code = call.arguments[0]
    _version, byte_order, subarray, names, fields, itemsize, *rest = call.state
    if names:
        formats = [fields[name][0] for name in names]
        offsets = [fields[name][1] for name in names]
        return np.dtype({"names": list(names), "formats": formats, "offsets": offsets, "itemsize": itemsize})
    if subarray:
        return np.dtype(tuple(subarray))
    if code in ("M8", "m8"):  # datetime64 and timedelta64 keep their unit in the dtype's metadata.
        metadata = rest[2]
        unit, count = metadata[1][:2]
        if as_bytes(unit) != b"generic":
            code = f"{code}[{count}{as_bytes(unit).decode()}]"
    return np.dtype(str(code)).newbyteorder(byte_order)


def _ndarray(data: Any, dtype: np.dtype[Any], shape: Any, order: Any) -> Any:
    """`order` is "C" or "F", or a flag that is true for Fortran order."""
    shape = checked_shape(shape)
    if dtype.kind == "O":
        return np.fromiter(data, object, len(data)).reshape(shape)
    if dtype.hasobject or not dtype.itemsize:
        return Opaque("numpy.ndarray", {"shape": shape, "items": data})
    return np.frombuffer(as_bytes(data), dtype).reshape(shape, order="F" if order in (True, "F") else "C")


def _reconstruct(call: EvaluatedCall) -> Any:
    class_name = call.arguments[0].name
    if class_name not in ("numpy.ndarray", "numpy.memmap"):
        return Opaque(class_name, {"__state__": call.state})
    shape, dtype, fortran, data = call.state[-4:]
    return _ndarray(data, dtype, shape, fortran)


def _scalar(dtype: np.dtype[Any], data: Any) -> Any:
    if dtype.hasobject:
        return data
    if not dtype.itemsize:  # An empty string has no bytes to read.
        return dtype.type()
    return np.frombuffer(as_bytes(data), dtype)[0]


FROM_ARGUMENTS: dict[str, Callable[..., Any]] = {
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _ndarray,
}

FROM_CALL: dict[str, Callable[[EvaluatedCall], Any]] = {
    "numpy.dtype": _dtype,
    "numpy._core.multiarray._reconstruct": _reconstruct,
}
