"""Take sparse and quantized tensors apart into dense tensors and plain values, and put them together again."""

import math
from typing import Any

import torch

from tensorkeep.tensors import private_torch
from tensorkeep.tensors.memory import memory_of

_LAYOUTS = {
    "coo": torch.sparse_coo,
    "csr": torch.sparse_csr,
    "csc": torch.sparse_csc,
    "bsr": torch.sparse_bsr,
    "bsc": torch.sparse_bsc,
}
_LAYOUT_NAMES = {layout: name for name, layout in _LAYOUTS.items()}
_VALUES_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}


def is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout in _LAYOUT_NAMES


def sparse_fields(tensor: torch.Tensor) -> dict[str, Any]:
    layout = _LAYOUT_NAMES[tensor.layout]
    fields = {
        "layout": layout,
        "shape": tuple(tensor.shape),
        "grad": tensor.requires_grad,
        "parameter": isinstance(tensor, torch.nn.Parameter),
    }
    tensor = tensor.detach()
    if layout == "coo":
        if tensor.is_coalesced():
            indices, values = tensor.indices(), tensor.values()
        else:
            indices, values = private_torch.uncoalesced_entries(tensor)
        return fields | {"indices": indices, "values": values, "coalesced": tensor.is_coalesced()}
    if layout in ("csr", "bsr"):
        compressed, indices = tensor.crow_indices(), tensor.col_indices()
    else:
        compressed, indices = tensor.ccol_indices(), tensor.row_indices()
    return fields | {"compressed": compressed, "indices": indices, "values": tensor.values()}


def build_sparse(fields: dict[str, Any]) -> torch.Tensor:
    # Torch checks the indices only when asked to, and bad ones would make it write outside the tensor.
    arguments = fields["indices"], fields["values"], fields["shape"]
    options = {"device": fields["values"].device, "check_invariants": True}
    if fields["layout"] == "coo":
        tensor = torch.sparse_coo_tensor(*arguments, is_coalesced=fields["coalesced"], **options)
    else:
        layout = _LAYOUTS[fields["layout"]]
        tensor = torch.sparse_compressed_tensor(fields["compressed"], *arguments, layout=layout, **options)
    if fields["parameter"]:
        return torch.nn.Parameter(tensor, fields["grad"])
    return tensor.requires_grad_(fields["grad"])


def quantized_fields(tensor: torch.Tensor) -> dict[str, Any]:
    fields = {
        "dtype": tensor.dtype,
        "shape": tuple(tensor.shape),
        "integers": tensor.int_repr(),
        "parameter": isinstance(tensor, torch.nn.Parameter),
    }
    if tensor.qscheme() == torch.per_tensor_affine:
        return fields | {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    return fields | {
        "scales": tensor.q_per_channel_scales(),
        "zero_points": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


def build_quantized(fields: dict[str, Any]) -> torch.Tensor:
    dtype, shape, integers = fields["dtype"], fields["shape"], fields["integers"].cpu()
    if integers.nbytes != math.ceil(math.prod(shape) * dtype.itemsize / _VALUES_PER_BYTE.get(dtype, 1)):
        raise ValueError(f"{integers.nbytes} bytes are not a {dtype} tensor of shape {shape}")
    tensor = _empty_quantized(fields)
    nbytes = min(integers.nbytes, tensor.untyped_storage().nbytes())
    memory_of(tensor, nbytes)[:] = memory_of(integers)
    tensor = tensor.to(fields["integers"].device)
    if fields["parameter"]:
        return torch.nn.Parameter(tensor, requires_grad=False)
    return tensor


def _empty_quantized(fields: dict[str, Any]) -> torch.Tensor:
    dtype, shape = fields["dtype"], fields["shape"]
    if "axis" not in fields:
        return private_torch.empty_quantized(shape, dtype, fields["scale"], fields["zero_point"])
    scales, zero_points, axis = fields["scales"].cpu(), fields["zero_points"].cpu(), fields["axis"]
    if not len(scales) == len(zero_points) == shape[axis]:
        raise ValueError("its scales do not match its channels")
    return private_torch.empty_quantized_per_channel(shape, dtype, scales, zero_points, axis)
