"""Where a tensor's memory lies, in a form that can be compared with another's."""

import torch

from tensorkeep.tensors import private_torch

_HAVE_ADDRESSES = ("cpu", "cuda", "xpu")
"""On these, two storages may overlap, as after `from_numpy` or `from_dlpack`, and only addresses show it."""

Space = tuple[torch.device, int]
"""A device, and one of its storages or 0 for all its memory. Positions in different spaces have nothing in common."""

HOST: Space = (torch.device("cpu"), 0)


def address_of(tensor: torch.Tensor) -> tuple[Space, int]:
    """The space of a strided tensor, and the position in bytes of its first element there.

    On MPS, `data_ptr` is a buffer's handle plus an offset. Handles lie a few hundred bytes apart whatever the sizes of
    their buffers, so separate tensors would seem to overlap, or even to be one.
    """
    device = tensor.device
    if device.type in _HAVE_ADDRESSES:
        return (device, 0), tensor.data_ptr()
    return (device, private_torch.storage_identity(tensor)), int(tensor.storage_offset()) * tensor.itemsize
