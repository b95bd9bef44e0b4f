"""A stored tensor's bytes as NumPy numbers. Only the 8-bit floats need torch."""

import math
from typing import Any

from tensorkeep.format.tree import Array


def elements(data: memoryview, array: Array) -> Any:
    """The elements in `data`, exactly, or None if they are not numbers."""
    import numpy as np

    if array.dtype == "bfloat16":
        # NumPy lacks this dtype, which is the upper half of a float32.
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    if array.dtype.startswith("float8"):
        import torch

        return torch.frombuffer(bytearray(data), dtype=getattr(torch, array.dtype)).float().numpy()
    try:
        dtype = np.dtype(array.dtype)
    except TypeError:
        return None
    if dtype.kind not in "biufc" or dtype.itemsize * math.prod(array.shape) != array.nbytes:
        return None
    return np.frombuffer(data, dtype)


def widened(values: Any) -> Any:
    """As 64-bit floats or complex numbers, in which sums stay accurate."""
    import numpy as np

    with np.errstate(all="ignore"):
        return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
