"""Show live tensors to a reader that looks at what they hold before it fills them."""

from collections.abc import Callable, Iterator, Sequence

import torch

from tensorkeep.blocks.contents import Request
from tensorkeep.tensors.fill import Fill
from tensorkeep.tensors.memory import copyable, dtype_name, is_flat, memory_of

_AT_ONCE = 256 << 20

_Visit = Callable[[Sequence[Request]], None]


def visit_tensors(fills: Sequence[Fill], visit: _Visit, *, write_back: bool) -> None:
    """Call `visit` with requests for the tensors' memory. With `write_back`, its changes reach every tensor.

    For a tensor that is on a device, strided or of another dtype, it gets a copy on the host, a few tensors at a time.
    Each is copied whole, since the blocks of its stored shards may begin anywhere in it.
    """
    direct, others = [], []
    for array, tensor, box in fills:
        if not tensor.numel():
            continue
        if is_flat(tensor) and dtype_name(tensor.dtype) == array.dtype:
            direct.append(Request(array, memory_of(tensor), 0, box))
        else:
            others.append((array, tensor, box))
    visit(direct)
    for batch in _batches(others):
        _visit_copies(batch, visit, write_back=write_back)


def _visit_copies(fills: Sequence[Fill], visit: _Visit, *, write_back: bool) -> None:
    requests, copies = [], []
    for array, tensor, box in fills:
        copy = torch.empty(tensor.shape, dtype=getattr(torch, array.dtype), device="cpu")
        _copy(copy, tensor)
        requests.append(Request(array, memory_of(copy), 0, box))
        copies.append((tensor, copy))
    visit(requests)
    if write_back:
        for tensor, copy in copies:
            _copy(tensor, copy)


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    is_bitwise = target.dtype == source.dtype and not any(one.is_conj() or one.is_neg() for one in (target, source))
    with torch.inference_mode():  # A tensor that was made in that mode can be written only so.
        if is_bitwise:
            copyable(target).copy_(copyable(source))
        else:
            target.detach().copy_(source.detach())


def _batches(fills: Sequence[Fill]) -> Iterator[list[Fill]]:
    batch: list[Fill] = []
    size = 0
    for fill in fills:
        _, tensor, _ = fill
        if batch and size + tensor.nbytes > _AT_ONCE:
            yield batch
            batch, size = [], 0
        batch.append(fill)
        size += tensor.nbytes
    if batch:
        yield batch
