"""Builders for what a pickle may name in torch. The tensors that they make are lazy."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tensorkeep.blocks.payload import Bytes
from tensorkeep.foreign.lazy import Composite, Lazy, Materialized, TorchStorage, checked_shape, loaded, strided
from tensorkeep.foreign.pickling.parse import EvaluatedCall
from tensorkeep.tensors.memory import bytes_of, dtype_name
from tensorkeep.values.classes import Opaque

_DTYPES_BY_PREFIX = {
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
_TYPED_CLASS_PREFIXES = {
    f"{module}.{prefix}": dtype for prefix, dtype in _DTYPES_BY_PREFIX.items() for module in ("torch", "torch.cuda")
}
"""How the names of classes such as `torch.FloatStorage` and `torch.cuda.HalfTensor` begin."""

STORAGE_DTYPES = {f"{prefix}Storage": dtype for prefix, dtype in _TYPED_CLASS_PREFIXES.items()}
STORAGE_DTYPES |= dict.fromkeys(["torch.storage.UntypedStorage", "torch.UntypedStorage"], torch.uint8)

VARIABLE_KINDS = {"torch.nn.parameter.Parameter": "parameter", "torch.autograd.variable.Variable": "tensor"}

_VALUES_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}


def build_tensor(
    storage: TorchStorage,
    offset: int,
    shape: Any,
    strides: Any,
    grad: bool = False,
    _hooks: Any = None,
    dtype: Any = None,
    metadata: Any = None,
) -> Lazy:
    """Make a view of a storage, from the arguments of torch's `_rebuild_tensor_v3`.

    `metadata` says whether torch had a conjugation or a negation still to apply.
    """
    dtype = dtype or storage.dtype
    data = strided(storage.data, dtype.itemsize, offset, shape, strides)
    flags = sorted(name for name, is_set in (metadata or {}).items() if is_set)
    identity = None
    if len(data):
        identity = (storage, offset, tuple(shape), tuple(strides), dtype, *flags)
        if flags:
            data = Materialized(len(data), functools.partial(_apply_flags, data, dtype, flags))
    return Lazy(dtype_name(dtype), tuple(shape), data, grad=grad is True, identity=identity, storage=storage)


def _apply_flags(data: Bytes, dtype: torch.dtype, flags: list[str]) -> memoryview:
    tensor = torch.frombuffer(bytearray(data[:]), dtype=dtype)
    if "conj" in flags:
        tensor = tensor.conj()
    if "neg" in flags:
        tensor = -tensor
    return bytes_of(tensor)[:]


def _tensor_v2(storage: TorchStorage, offset: int, shape: Any, strides: Any, grad: bool = False, *rest: Any) -> Lazy:
    """Version 2 has no dtype. After `grad` come the hooks and, in newer files, the metadata."""
    metadata = rest[1] if len(rest) > 1 else None
    return build_tensor(storage, offset, shape, strides, grad, metadata=metadata)


def _typed_tensor(call: EvaluatedCall) -> Lazy:
    """The oldest files make an empty `torch.FloatTensor` or the like, and give it its storage as state."""
    return build_tensor(*call.state)


def _with_kind(tensor: Any, kind: str, grad: Any) -> Any:
    if isinstance(tensor, Composite):
        return Composite(tensor.kind, tensor.fields | {"parameter": kind == "parameter", "grad": bool(grad)})
    if isinstance(tensor, Lazy):
        return dataclasses.replace(tensor, kind=kind, grad=bool(grad))
    return tensor


def _parameter(tensor: Any, grad: Any, *_: Any) -> Any:
    return _with_kind(tensor, "parameter", grad)


def _old_variable(kind: str, call: EvaluatedCall) -> Any:
    """Until 2018, a variable was pickled as a call of its class, in one of three forms."""
    match call.state:
        case (data, _grad, _hooks, requires_grad, _volatile):
            pass
        case (requires_grad, _volatile, _hooks):
            data = call.arguments[0]
        case _:
            data = call.arguments[0]
            requires_grad = call.arguments[1] if len(call.arguments) > 1 else True
    return _with_kind(data, kind, requires_grad)


def _sparse(layout: str, data: tuple[Any, ...]) -> Composite:
    name = layout.removeprefix("torch.sparse_")
    fields: dict[str, Any] = {"layout": name, "grad": False, "parameter": False}
    if name == "coo":
        coalesced = len(data) > 3 and bool(data[3])
        fields |= {"indices": data[0], "values": data[1], "shape": checked_shape(data[2]), "coalesced": coalesced}
    else:
        fields |= {"compressed": data[0], "indices": data[1], "values": data[2], "shape": checked_shape(data[3])}
    return Composite("sparse", fields)


def _quantized(
    storage: TorchStorage, offset: int, shape: Any, strides: Any, scheme: tuple[Any, ...], *_: Any
) -> Composite:
    if storage.dtype in _VALUES_PER_BYTE:
        nbytes = math.ceil(math.prod(checked_shape(shape)) / _VALUES_PER_BYTE[storage.dtype])
        integers = build_tensor(storage, offset, (nbytes,), (1,), dtype=torch.uint8)
    else:
        integer_dtype = getattr(torch, dtype_name(storage.dtype)[1:])  # qint8 is stored as int8, and so on.
        integers = build_tensor(storage, offset, shape, strides, dtype=integer_dtype)
    fields = {"dtype": storage.dtype, "shape": tuple(shape), "integers": integers, "parameter": False}
    if len(scheme) == 3:  # The whole tensor has one scale.
        return Composite("quantized", fields | {"scale": scheme[1], "zero_point": scheme[2]})
    scales, zero_points, axis = scheme[1], scheme[2], scheme[3]
    if isinstance(scales, list):
        scales = torch.tensor(scales, dtype=torch.double, device="cpu")
    if isinstance(zero_points, list):
        zero_points = torch.tensor(zero_points, dtype=torch.long, device="cpu")
    return Composite("quantized", fields | {"scales": scales, "zero_points": zero_points, "axis": axis})


def _subclass(function: Opaque, _: Any, arguments: tuple[Any, ...], state: Any) -> Any:
    """A tensor that has attributes, or a class of its own, is read as a plain tensor."""
    if function.name.startswith("torch._utils._rebuild_") and function.name in FROM_ARGUMENTS:
        return FROM_ARGUMENTS[function.name](*arguments)
    return Opaque(function.name, {"__args__": arguments, "__state__": state})


def _device_tensor(data: Any, dtype: torch.dtype, *_: Any) -> Any:
    """XLA and similar devices save a copy on the host, which may have another dtype."""
    if isinstance(data, np.ndarray):
        return torch.from_numpy(data.copy()).to(dtype)
    if data.dtype == dtype_name(dtype):
        return data

    def cast() -> memoryview:
        return bytes_of(loaded(data, "a tensor").to(dtype))[:]

    converted = Materialized(math.prod(data.shape) * dtype.itemsize, cast)
    return Lazy(dtype_name(dtype), data.shape, converted, storage=data.storage)


FROM_ARGUMENTS: dict[str, Callable[..., Any]] = {
    "torch.Size": lambda shape: torch.Size(checked_shape(shape)),
    "torch.device": torch.device,
    "torch.torch_version.TorchVersion": torch.torch_version.TorchVersion,
    "torch.serialization._get_layout": str,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._utils._rebuild_tensor": build_tensor,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": build_tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_device_tensor_from_numpy": _device_tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _device_tensor,
    "torch._utils._rebuild_xla_tensor": _device_tensor,
    "torch.jit._pickle.build_intlist": list,
    "torch.jit._pickle.build_tensorlist": list,
    "torch.jit._pickle.build_doublelist": list,
    "torch.jit._pickle.build_boollist": list,
    "torch.jit._pickle.restore_type_tag": lambda value, _: value,
}

FROM_CALL: dict[str, Callable[[EvaluatedCall], Any]] = {
    **{name: functools.partial(_old_variable, kind) for name, kind in VARIABLE_KINDS.items()},
    **{f"{prefix}Tensor": _typed_tensor for prefix in _TYPED_CLASS_PREFIXES},
}
