"""The tensors that an engine's optimizer updates, and where each of the model's parameters lies in them.

These are called masters. In mixed precision they are fp32 copies, and the model's parameters are rounded from them.
"""

import math
from dataclasses import dataclass

import torch

from tensorkeep.tensors.shards import FlatShard


@dataclass(frozen=True, eq=False)
class Slot:
    """This rank's elements of one parameter, within a flat tensor. There may be none."""

    parameter: torch.Tensor
    shape: tuple[int, ...]
    """The shape of the whole parameter. Under ZeRO-3 the parameter itself is empty."""
    start: int
    """Where the elements begin in the whole parameter."""
    offset: int
    """Where they begin in the flat tensor."""
    count: int

    def shard_of(self, flat: torch.Tensor, *, is_parameter: bool) -> FlatShard:
        return FlatShard(flat.detach().narrow(0, self.offset, self.count), self.start, self.shape, is_parameter)


@dataclass(frozen=True, eq=False)
class Master:
    """A tensor that the optimizer updates: one parameter, a copy of it, or a flat copy of several."""

    tensor: torch.Tensor
    group: int
    """The number of its parameter group."""
    slots: list[Slot]
    is_flat: bool
    is_split: bool
    """Whether each rank holds a different piece."""

    def view_of(self, slot: Slot, tensor: torch.Tensor, *, is_parameter: bool = False) -> torch.Tensor | FlatShard:
        """A view of one parameter's elements in `tensor`, which is the master's own or one of its moments."""
        if not self.is_flat:
            return tensor.detach()
        shard = slot.shard_of(tensor, is_parameter=is_parameter)
        return shard if self.is_split else shard.local.view(slot.shape)


def slot_in(parameter: torch.Tensor, shape: tuple[int, ...], position: int, size: int) -> Slot:
    """The slot of a parameter that begins at `position` in a flat tensor of `size` elements.

    The position is negative if the parameter begins on an earlier rank, and beyond the size if on a later one.
    """
    first, last = max(position, 0), min(position + math.prod(shape), size)
    if first >= last:
        return Slot(parameter, shape, start=0, offset=0, count=0)
    return Slot(parameter, shape, start=first - position, offset=first, count=last - first)
