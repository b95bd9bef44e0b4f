"""The names that a pickle may use, each with what we do instead of calling it."""

import argparse
import collections
import dataclasses
import datetime
import math
import pathlib
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorkeep.foreign.lazy import Composite, Lazy, Materialized, TorchStorage, checked_shape, loaded, strided
from tensorkeep.foreign.pickles import OldText
from tensorkeep.values.classes import Opaque
from tensorkeep.values.containers import DEFAULT_FACTORIES
from tensorkeep.values.memory import bytes_of, dtype_name


class Parts(NamedTuple):
    arguments: Any
    state: Any
    items: list[Any]
    pairs: list[tuple[Any, Any]]


_STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    "QInt8": torch.qint8,
    "QUInt8": torch.quint8,
    "QInt32": torch.qint32,
    "QUInt4x2": torch.quint4x2,
    "QUInt2x4": torch.quint2x4,
}
STORAGE_DTYPES = {
    f"{home}.{name}Storage": dtype for name, dtype in _STORAGES.items() for home in ("torch", "torch.cuda")
}
STORAGE_DTYPES |= dict.fromkeys(["torch.storage.UntypedStorage", "torch.UntypedStorage"], torch.uint8)

CONSTANTS: dict[str, Any] = {
    f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)
}


def _tensor(
    storage: TorchStorage,
    offset: int,
    shape: Any,
    strides: Any,
    grad: bool = False,
    dtype: Any = None,
    bits: Any = None,
) -> Lazy:
    dtype = dtype or storage.dtype
    data = view = strided(storage.data, dtype.itemsize, offset, shape, strides)
    flags = sorted(name for name, is_set in (bits or {}).items() if is_set)
    if flags and len(view):

        def resolve() -> memoryview:
            tensor = torch.frombuffer(bytearray(view[:]), dtype=dtype)
            tensor = tensor.conj() if "conj" in flags else tensor
            return bytes_of(-tensor if "neg" in flags else tensor)[:]

        data = Materialized(len(view), resolve)
    identity = (storage, offset, tuple(shape), tuple(strides), dtype, *flags) if len(view) else None
    return Lazy(dtype_name(dtype), tuple(shape), data, grad=grad is True, identity=identity)


def _parameter(tensor: Any, grad: Any, kind: str = "parameter") -> Any:
    if isinstance(tensor, Composite):
        return Composite(tensor.kind, tensor.fields | {"parameter": kind == "parameter", "grad": bool(grad)})
    return dataclasses.replace(tensor, kind=kind, grad=bool(grad)) if isinstance(tensor, Lazy) else tensor


def _variable(kind: str) -> Callable[[Parts], Any]:
    """Until 2018: made empty or from its data, and then given (data, grad, hooks, requires_grad, volatile)."""
    return lambda p: _parameter(p.state[0], p.state[3], kind) if p.state else _parameter(p.arguments[0], True, kind)


def _sparse(layout: str, data: tuple[Any, ...]) -> Composite:
    name = layout.removeprefix("torch.sparse_")
    fields = {"layout": name, "grad": False, "parameter": False}
    if name == "coo":
        coalesced = len(data) > 3 and bool(data[3])
        return Composite(
            "sparse",
            fields | {"indices": data[0], "values": data[1], "shape": checked_shape(data[2]), "coalesced": coalesced},
        )
    return Composite(
        "sparse",
        fields | {"compressed": data[0], "indices": data[1], "values": data[2], "shape": checked_shape(data[3])},
    )


def _quantized(
    storage: TorchStorage, offset: int, shape: Any, strides: Any, scheme: tuple[Any, ...], *_: Any
) -> Composite:
    if storage.dtype in (torch.quint4x2, torch.quint2x4):
        count = math.ceil(math.prod(checked_shape(shape)) / (2 if storage.dtype == torch.quint4x2 else 4))
        integers = _tensor(storage, offset, (count,), (1,), dtype=torch.uint8)
    else:
        integers = _tensor(storage, offset, shape, strides, dtype=getattr(torch, dtype_name(storage.dtype)[1:]))
    fields = {"dtype": storage.dtype, "shape": tuple(shape), "integers": integers, "parameter": False}
    if len(scheme) == 3:
        return Composite("quantized", fields | {"scale": scheme[1], "zero_point": scheme[2]})
    scales, zeros = (
        torch.tensor(v, dtype=d) if isinstance(v, list) else v
        for v, d in zip(scheme[1:3], (torch.double, torch.long), strict=True)
    )
    return Composite("quantized", fields | {"scales": scales, "zero_points": zeros, "axis": scheme[3]})


def _subclass(function: Opaque, _: Any, arguments: tuple[Any, ...], state: Any) -> Any:
    """A tensor with attributes, or of a class of its own, is its data."""
    if function.name.startswith("torch._utils._rebuild_") and function.name in BUILDERS:
        return BUILDERS[function.name](Parts(arguments, None, [], []))
    return Opaque(function.name, {"__args__": arguments, "__state__": state})


def _cast_copy(data: Any, dtype: torch.dtype, *_: Any) -> Any:
    """XLA and similar devices save a copy on the host, which may have another dtype."""
    tensor = torch.from_numpy(data) if isinstance(data, np.ndarray) else data
    return (
        tensor
        if isinstance(tensor, Lazy) and tensor.dtype == dtype_name(dtype)
        else loaded(tensor, "a tensor").to(dtype)
    )


def _data(value: Any) -> bytes:
    if isinstance(value, OldText):
        return value.raw
    if not isinstance(value, (bytes, bytearray)):
        raise TypeError(f"a {type(value).__name__} stands where bytes should")
    return bytes(value)


def _numpy_dtype(parts: Parts) -> np.dtype[Any]:
    code, (_, order, subarray, names, fields, size, *rest) = parts.arguments[0], parts.state
    if names:
        formats, offsets = ([fields[name][at] for name in names] for at in (0, 1))
        return np.dtype({"names": list(names), "formats": formats, "offsets": offsets, "itemsize": size})
    if subarray:
        return np.dtype(tuple(subarray))
    if code in ("M8", "m8"):
        unit, count = rest[2][1][:2]
        code = code if _data(unit) == b"generic" else f"{code}[{count}{_data(unit).decode()}]"
    return np.dtype(str(code)).newbyteorder(order)


def _ndarray(data: Any, dtype: np.dtype[Any], shape: Any, order: Any) -> Any:
    shape = checked_shape(shape)
    if dtype.kind == "O":
        return np.fromiter(data, object, len(data)).reshape(shape)
    if dtype.hasobject or not dtype.itemsize:
        return Opaque("numpy.ndarray", {"shape": shape, "items": data})
    return np.frombuffer(_data(data), dtype).reshape(shape, order="F" if order in (True, "F") else "C")


def _reconstruct(parts: Parts) -> Any:
    cls = parts.arguments[0].name
    if cls not in ("numpy.ndarray", "numpy.memmap"):
        return Opaque(cls, {"__state__": parts.state})
    shape, dtype, fortran, data = parts.state[-4:]
    return _ndarray(data, dtype, shape, fortran)


def _numpy_scalar(dtype: np.dtype[Any], data: Any) -> Any:
    return data if dtype.hasobject else np.frombuffer(_data(data), dtype)[0] if dtype.itemsize else dtype.type()


def _entries(parts: Parts) -> dict[Any, Any]:
    return dict(parts.arguments[0] if parts.arguments else ()) | dict(parts.pairs)


def _items(parts: Parts) -> list[Any]:
    return [*(parts.arguments[0] if parts.arguments else ()), *parts.items]


def _with_state(value: Any, parts: Parts) -> Any:
    vars(value).update(parts.state or {})
    return value


def _default_dict(parts: Parts) -> Any:
    name = parts.arguments[0].name.rpartition(".")[2] if parts.arguments and parts.arguments[0] else None
    return collections.defaultdict(DEFAULT_FACTORIES.get(name), parts.pairs)


def _bytes(*arguments: Any) -> bytes:
    return b"" if not arguments else arguments[0].encode("latin-1") if len(arguments) == 2 else _data(arguments[0])


def _moment(cls: Any) -> Callable[[Parts], Any]:
    def build(parts: Parts) -> Any:
        packed, *zone = parts.arguments
        if zone and isinstance(zone[0], Opaque):
            return Opaque(f"datetime.{cls.__name__}", {"naive": cls(_data(packed)), "tzinfo": zone[0]})
        return cls.fromisoformat(cls(_data(packed), *zone).isoformat())  # the packed form is not checked

    return build


def _by_arguments(build: Callable[..., Any]) -> Callable[[Parts], Any]:
    return lambda parts: build(*parts.arguments)


def _native_path(cls: type[pathlib.PurePath]) -> Callable[[Parts], Any]:
    native = isinstance(pathlib.Path(), cls)
    return _by_arguments(pathlib.Path if native else cls)


_FROM_ARGUMENTS: dict[str, Callable[..., Any]] = {
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda *arguments: bytearray(_bytes(*arguments)),
    "_codecs.encode": _bytes,
    "builtins.complex": complex,
    "builtins.range": range,
    "builtins.xrange": range,
    "builtins.slice": slice,
    "datetime.timedelta": datetime.timedelta,
    "datetime.timezone": datetime.timezone,
    "pathlib.PurePosixPath": pathlib.PurePosixPath,
    "pathlib.PureWindowsPath": pathlib.PureWindowsPath,
    "numpy._core.multiarray.scalar": _numpy_scalar,
    "numpy._core.numeric._frombuffer": _ndarray,
    "torch.Size": lambda shape: torch.Size(checked_shape(shape)),
    "torch.device": torch.device,
    "torch.torch_version.TorchVersion": torch.torch_version.TorchVersion,
    "torch.serialization._get_layout": str,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": lambda *a: _tensor(*a[:5], bits=a[6] if len(a) > 6 else None),  # type: ignore[misc]
    "torch._utils._rebuild_tensor_v3": lambda *a: _tensor(*a[:5], *a[6:]),
    "torch._utils._rebuild_parameter": lambda tensor, grad, _: _parameter(tensor, grad),
    "torch._utils._rebuild_parameter_with_state": lambda tensor, grad, *_: _parameter(tensor, grad),
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_device_tensor_from_numpy": _cast_copy,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _cast_copy,
    "torch._utils._rebuild_xla_tensor": _cast_copy,
    **{f"torch.jit._pickle.build_{kind}list": list for kind in ("int", "tensor", "double", "bool")},
    "torch.jit._pickle.restore_type_tag": lambda value, _: value,
}

BUILDERS: dict[str, Callable[[Parts], Any]] = {
    **{name: _by_arguments(build) for name, build in _FROM_ARGUMENTS.items()},
    "builtins.dict": _entries,
    "builtins.list": _items,
    "builtins.set": lambda parts: set(_items(parts)),
    "builtins.frozenset": lambda parts: frozenset(_items(parts)),
    "collections.OrderedDict": lambda parts: _with_state(collections.OrderedDict(_entries(parts)), parts),
    "collections.Counter": lambda parts: collections.Counter(_entries(parts)),
    "collections.defaultdict": _default_dict,
    "collections.deque": lambda parts: collections.deque(_items(parts), *parts.arguments[1:]),
    "argparse.Namespace": lambda parts: _with_state(argparse.Namespace(), parts),
    "types.SimpleNamespace": lambda parts: _with_state(types.SimpleNamespace(), parts),
    **{f"datetime.{cls.__name__}": _moment(cls) for cls in (datetime.date, datetime.time, datetime.datetime)},
    "pathlib.PosixPath": _native_path(pathlib.PurePosixPath),
    "pathlib.WindowsPath": _native_path(pathlib.PureWindowsPath),
    "numpy.dtype": _numpy_dtype,
    "numpy._core.multiarray._reconstruct": _reconstruct,
    "torch.nn.parameter.Parameter": _variable("parameter"),
    "torch.autograd.variable.Variable": _variable("tensor"),
    **{
        f"{home}.{name}Tensor": lambda parts: _tensor(*parts.state)
        for name in _STORAGES
        for home in ("torch", "torch.cuda")
    },
}
