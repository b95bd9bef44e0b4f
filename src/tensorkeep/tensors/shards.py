"""Which part of a `DTensor` this rank holds."""

import math
import sys
from typing import Any

import torch

from tensorkeep.errors import UnsupportedValueError
from tensorkeep.format.boxes import Box
from tensorkeep.tensors import private_torch

_box_cache: dict[object, Box] = {}
"""Torch computes a box slowly enough to lengthen a save's pause, and the same boxes recur in every layer and save."""


def is_sharded(value: object) -> bool:
    # This module is slow to import, and no DTensor can exist unless somebody has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_share(tensor: Any) -> tuple[torch.Tensor, Box]:
    """This rank's tensor, and the box that it fills in the full tensor."""
    local = private_torch.local_tensor(tensor).detach()
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:  # This rank is not in the mesh, so its box is empty.
        zeros = (0,) * tensor.dim()
        return local, (zeros, zeros)
    key = tensor.shape, tensor.placements, mesh.shape, tuple(coordinate), local.shape
    if key not in _box_cache:
        _box_cache[key] = _compute_box(tensor, local)
    return local, _box_cache[key]


def sharded_like(local: torch.Tensor, template: Any) -> torch.Tensor:
    """A `DTensor` that is split as `template` is, and of which this rank holds `local`."""
    mesh, placements = template.device_mesh, template.placements
    tensor: torch.Tensor = type(template).from_local(
        local, mesh, placements, shape=template.shape, stride=template.stride()
    )
    return tensor


def shard_identity(tensor: Any) -> object:
    """A key that is equal for two names of one tensor, even on a rank whose part of it is empty."""
    local = private_torch.local_tensor(tensor)
    return private_torch.storage_identity(local), local.storage_offset(), local.stride(), tensor.shape, tensor.dtype


def _compute_box(tensor: Any, local: torch.Tensor) -> Box:
    if any(placement.is_partial() for placement in tensor.placements):
        raise UnsupportedValueError("it is a DTensor whose ranks hold partial sums. Redistribute it first")
    sizes, offsets = private_torch.local_shape_and_offset(tensor)
    if tuple(sizes) != tuple(local.shape) or not _is_one_box(tensor):
        raise UnsupportedValueError(
            f"it is a DTensor placed as {tensor.placements}, whose share is not one box. Redistribute it first"
        )
    return tuple(map(int, offsets)), tuple(map(int, sizes))


def _is_one_box(tensor: Any) -> bool:
    """Whether this rank's part has no gaps.

    A strided shard assumes that its dimension is also split into a certain number of pieces. It has no gaps only if
    the later dimensions of the mesh really make that split.
    """
    for mesh_dim, placement in enumerate(tensor.placements):
        later_splits = [
            tensor.device_mesh.size(other_mesh_dim)
            for other_mesh_dim, other in enumerate(tensor.placements)
            if other_mesh_dim > mesh_dim and getattr(other, "dim", None) == getattr(placement, "dim", -1)
        ]
        if private_torch.split_factor(placement) not in (1, math.prod(later_splits)):
            return False
    return True
