"""Read arrays into tensors.

A contiguous tensor on the host is read into directly. Any other is filled through one small staging buffer.
"""

from collections.abc import Sequence

import torch

from tensorkeep.blocks.contents import Contents, Request
from tensorkeep.format.boxes import Box, cover, slices, volume, whole
from tensorkeep.format.index import BLOCK_SIZE
from tensorkeep.format.tree import Array
from tensorkeep.storage.pages import prefer_huge_pages
from tensorkeep.tensors.memory import dtype_name, is_flat, memory_of, padded, paired_pieces

_STAGING = 32 * BLOCK_SIZE

Fill = tuple[Array, torch.Tensor, Box | None]
"""A tensor to fill from an array, or from a box of it."""


def fill_tensors(contents: Contents, fills: Sequence[Fill]) -> None:
    direct, staged = [], []
    for array, tensor, box in fills:
        if dtype_name(tensor.dtype) != array.dtype:
            _fill_and_cast(contents, array, tensor, box or whole(array.shape))
        elif is_flat(tensor):
            if array.nbytes > BLOCK_SIZE:
                prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
            direct.append(Request(array, memory_of(tensor), 0, box))
        else:
            staged.append((array, tensor, box))
    contents.read([request for request in direct if request.target])
    if staged:
        _fill_staged(contents, staged)


def _fill_and_cast(contents: Contents, array: Array, tensor: torch.Tensor, box: Box) -> None:
    dtype = getattr(torch, array.dtype)
    step = _STAGING // dtype.itemsize
    for start in range(0, volume(box), step):
        stored = torch.empty(min(step, volume(box) - start), dtype=dtype, device="cpu")
        contents.read([Request(array, memory_of(stored), start * dtype.itemsize, box)])
        for piece in cover(box, start, start + len(stored)):
            tensor.detach()[slices(piece, box)].copy_(stored[: volume(piece)].view(piece[1]))
            stored = stored[volume(piece) :]


def _fill_staged(contents: Contents, fills: Sequence[Fill]) -> None:
    """Read as many pieces as fit into the staging buffer, copy them to their tensors, and repeat."""
    size = min(_STAGING, sum(padded(tensor.nbytes) for _, tensor, _ in fills))
    pinned = any(tensor.is_cuda for _, tensor, _ in fills)
    staging = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    batch: list[tuple[Request, torch.Tensor, torch.Tensor]] = []
    used = 0

    def read_and_copy() -> None:
        contents.read([request for request, _, _ in batch])
        for request, tensor, flat in batch:
            for target, source in paired_pieces(tensor, request.start, flat):
                target.copy_(source)
        batch.clear()

    for array, tensor, box in fills:
        for start in range(0, tensor.nbytes, _STAGING):
            length = min(_STAGING, tensor.nbytes - start)
            if used + length > size:
                read_and_copy()
                used = 0
            flat = staging[used : used + length]
            batch.append((Request(array, memory_of(flat), start, box), tensor, flat))
            used += padded(length)
    read_and_copy()
