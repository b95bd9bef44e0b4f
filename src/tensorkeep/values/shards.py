"""A `DTensor`'s share of its whole."""

import math
import sys
from typing import Any

import torch

from tensorkeep.blocks.boxes import Box
from tensorkeep.errors import UnsupportedValueError

_boxes: dict[object, Box] = {}
"""Layers repeat, and so do saves, while torch takes long enough over each box to show in the stall."""


def is_sharded(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and if nobody has, there is no DTensor
    return module is not None and isinstance(value, module.DTensor)


def local_share(tensor: Any) -> tuple[torch.Tensor, Box]:
    """This rank's tensor, and where it lies in the whole."""
    local, mesh = tensor._local_tensor.detach(), tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return local, ((0,) * tensor.dim(), (0,) * tensor.dim())
    key = tensor.shape, tensor.placements, mesh.shape, tuple(coordinate), local.shape
    if key not in _boxes:
        _boxes[key] = _box_of(tensor)
    return local, _boxes[key]


def _box_of(tensor: Any) -> Box:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if any(placement.is_partial() for placement in tensor.placements):
        raise UnsupportedValueError("it is a DTensor whose ranks hold partial sums. Redistribute it first")
    sizes, offsets = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    if tuple(sizes) != tuple(tensor._local_tensor.shape) or not _is_one_box(tensor):
        raise UnsupportedValueError(
            f"it is a DTensor placed as {tensor.placements}, whose share is not one box. Redistribute it first"
        )
    return tuple(map(int, offsets)), tuple(map(int, sizes))


def _is_one_box(tensor: Any) -> bool:
    """A strided shard is one box only if later mesh dimensions make the split that it assumes."""
    for at, placement in enumerate(tensor.placements):
        later = [
            tensor.device_mesh.size(n)
            for n, other in enumerate(tensor.placements)
            if n > at and getattr(other, "dim", None) == getattr(placement, "dim", -1)
        ]
        if getattr(placement, "split_factor", 1) not in (1, math.prod(later)):
            return False
    return True


def shard_identity(tensor: Any) -> object:
    """Equal for two names of one tensor on every rank, even one whose share is empty."""
    local = tensor._local_tensor
    return local.untyped_storage()._cdata, local.storage_offset(), local.stride(), tensor.shape, tensor.dtype
