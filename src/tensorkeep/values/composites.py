"""Sparse and quantized tensors, as dense ones and back."""

import math
from typing import Any

import torch

from tensorkeep.values.memory import memory_of

_LAYOUTS = {
    "coo": torch.sparse_coo,
    "csr": torch.sparse_csr,
    "csc": torch.sparse_csc,
    "bsr": torch.sparse_bsr,
    "bsc": torch.sparse_bsc,
}
_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}


def is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout in _LAYOUTS.values()


def sparse_fields(tensor: torch.Tensor) -> dict[str, Any]:
    layout = next(name for name, layout in _LAYOUTS.items() if layout == tensor.layout)
    fields = {"layout": layout, "shape": tuple(tensor.shape), "grad": tensor.requires_grad}
    fields["parameter"] = isinstance(tensor, torch.nn.Parameter)
    tensor = tensor.detach()
    if layout == "coo":
        return fields | {"indices": tensor._indices(), "values": tensor._values(), "coalesced": tensor.is_coalesced()}
    by_row = layout.endswith("r")
    return fields | {
        "compressed": tensor.crow_indices() if by_row else tensor.ccol_indices(),
        "indices": tensor.col_indices() if by_row else tensor.row_indices(),
        "values": tensor.values(),
    }


def build_sparse(fields: dict[str, Any]) -> torch.Tensor:
    # Torch does not check indices by itself, and bad ones would write outside the tensor.
    arguments = fields["indices"], fields["values"], fields["shape"]
    if fields["layout"] == "coo":
        tensor = torch.sparse_coo_tensor(*arguments, is_coalesced=fields["coalesced"], check_invariants=True)
    else:
        layout = _LAYOUTS[fields["layout"]]
        tensor = torch.sparse_compressed_tensor(fields["compressed"], *arguments, layout=layout, check_invariants=True)
    return torch.nn.Parameter(tensor, fields["grad"]) if fields["parameter"] else tensor.requires_grad_(fields["grad"])


def quantized_fields(tensor: torch.Tensor) -> dict[str, Any]:
    fields = {"dtype": tensor.dtype, "shape": tuple(tensor.shape), "integers": tensor.int_repr()}
    fields["parameter"] = isinstance(tensor, torch.nn.Parameter)
    if tensor.qscheme() == torch.per_tensor_affine:
        return fields | {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    return fields | {
        "scales": tensor.q_per_channel_scales(),
        "zero_points": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


def build_quantized(fields: dict[str, Any]) -> torch.Tensor:
    dtype, shape, integers = fields["dtype"], fields["shape"], fields["integers"].cpu()
    if integers.nbytes != math.ceil(math.prod(shape) * dtype.itemsize / _PER_BYTE.get(dtype, 1)):
        raise ValueError(f"{integers.nbytes} bytes are not a {dtype} tensor of shape {shape}")
    if "axis" in fields:
        scales, zero_points, axis = fields["scales"].cpu(), fields["zero_points"].cpu(), fields["axis"]
        if not len(scales) == len(zero_points) == shape[axis]:
            raise ValueError("its scales do not match its channels")
        tensor = torch._empty_per_channel_affine_quantized(
            shape, scales=scales, zero_points=zero_points, axis=axis, dtype=dtype, device="cpu"
        )
    else:
        scale, zero_point = fields["scale"], fields["zero_point"]
        tensor = torch._empty_affine_quantized(shape, scale=scale, zero_point=zero_point, dtype=dtype, device="cpu")
    memory_of(tensor, min(integers.nbytes, tensor.untyped_storage().nbytes()))[:] = memory_of(integers)
    tensor = tensor.to(fields["integers"].device)
    return torch.nn.Parameter(tensor, requires_grad=False) if fields["parameter"] else tensor
