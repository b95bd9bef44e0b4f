"""Find where the parts of `DTensor`s lie that were split unevenly by hand. That takes the sizes of all their ranks."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorkeep.errors import UnsupportedValueError
from tensorkeep.format.boxes import Box
from tensorkeep.format.tree import KeyPath, path_text
from tensorkeep.tensors import private_torch
from tensorkeep.tensors.shards import is_uneven


class LocalSize(NamedTuple):
    """What one rank tells the others of its part of a `DTensor`."""

    path: KeyPath
    mesh: tuple[int, ...]
    """The ranks in it."""
    coordinate: tuple[int, ...]
    dimensions: tuple[int | None, ...]
    """For each dimension of the mesh, the one of the tensor that it splits."""
    shape: tuple[int, ...]
    is_uneven: bool
    is_strided: bool


def local_size(path: KeyPath, tensor: Any) -> LocalSize:
    mesh, placements = tensor.device_mesh, tensor.placements
    return LocalSize(
        path,
        mesh=tuple(mesh.mesh.flatten().tolist()),
        coordinate=tuple(mesh.get_coordinate()),
        dimensions=tuple(getattr(placement, "dim", None) for placement in placements),
        shape=tuple(private_torch.local_tensor(tensor).shape),
        is_uneven=is_uneven(tensor),
        is_strided=any(private_torch.split_factor(placement) != 1 for placement in placements),
    )


def uneven_boxes(by_rank: Sequence[Sequence[LocalSize]]) -> list[dict[KeyPath, Box]]:
    """For each rank, its box of every tensor that is uneven on some rank. Its own part may well have the usual size."""
    tensors: dict[object, list[tuple[int, LocalSize]]] = defaultdict(list)
    for rank, sizes in enumerate(by_rank):
        for size in sizes:
            tensors[size.path, size.mesh].append((rank, size))
    boxes: list[dict[KeyPath, Box]] = [{} for _ in by_rank]
    for holders in tensors.values():
        sizes = [size for _, size in holders]
        if not any(size.is_uneven for size in sizes):
            continue
        if sizes[0].is_strided:
            raise UnsupportedValueError(
                f"{path_text(sizes[0].path)} is both strided and uneven. Redistribute it first."
            )
        offsets = [_offsets_along(dimension, sizes) for dimension in range(len(sizes[0].shape))]
        for rank, size in holders:
            boxes[rank][size.path] = tuple(along[size.coordinate] for along in offsets), size.shape
    return boxes


def _offsets_along(dimension: int, sizes: Sequence[LocalSize]) -> dict[tuple[int, ...], int]:
    """Where each rank's part begins along one dimension of the tensor, by the rank's coordinate in the mesh.

    Parts lie one after the other if their coordinates differ only where the mesh splits this dimension.
    """
    offsets = {}
    ends: dict[object, int] = defaultdict(int)
    for size in sorted(sizes, key=lambda size: size.coordinate):
        row = tuple(at for at, split in zip(size.coordinate, size.dimensions, strict=True) if split != dimension)
        offsets[size.coordinate] = ends[row]
        ends[row] += size.shape[dimension]
    return offsets
