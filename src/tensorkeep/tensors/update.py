"""Show live tensors to a reader that looks at what they hold before it fills them."""

from collections.abc import Callable, Iterator, Sequence

import torch

from tensorkeep.blocks.contents import Request
from tensorkeep.tensors.fill import Fill
from tensorkeep.tensors.memory import copyable, dtype_name, is_flat, memory_of

_AT_ONCE = 256 << 20


def visit_tensors(fills: Sequence[Fill], visit: Callable[[Sequence[Request]], None], *, write_back: bool) -> None:
    """A tensor that is on a device, strided or of another dtype is shown as a whole copy, a few at a time.

    Pieces of it would not do, since the blocks of its stored shards may begin anywhere in it.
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
        copies = [
            torch.empty(tensor.shape, dtype=getattr(torch, array.dtype), device="cpu") for array, tensor, _ in batch
        ]
        pairs = list(zip(batch, copies, strict=True))
        for (_, tensor, _), copy in pairs:
            _copy(copy, tensor)
        visit([Request(array, memory_of(copy), 0, box) for (array, _, box), copy in pairs])
        if write_back:
            for (_, tensor, _), copy in pairs:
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
        if batch and size + fill[1].nbytes > _AT_ONCE:
            yield batch
            batch, size = [], 0
        batch.append(fill)
        size += fill[1].nbytes
    if batch:
        yield batch
