"""A stored tensor's values as NumPy numbers, and their statistics, a window at a time."""

import math
from dataclasses import dataclass
from typing import Any

from tensorkeep.blocks.contents import Contents, StoredBytes
from tensorkeep.format.tree import Array

_FIRST_VALUES = 8
_STEP = 1 << 20
"""The number of elements that are in memory at a time."""


@dataclass(frozen=True)
class Statistics:
    """The range, mean and deviation are those of the finite values, and of the magnitudes of complex ones."""

    first: list[Any]
    count: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    """With Bessel's correction, as in torch."""
    nan: int
    infinite: int


@dataclass(frozen=True)
class _Moments:
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """The sum of the squared distances from the mean. A plain sum of squares would lose a small deviation."""

    def including(self, values: Any) -> "_Moments":
        count, mean = self.count + len(values), float(values.mean())
        shift, share = mean - self.mean, len(values) / count
        squares = float(((values - mean) ** 2).sum()) + self.count * share * shift * shift
        return _Moments(count, self.mean + shift * share, self.squares + squares)


def statistics_of(contents: Contents, array: Array) -> Statistics | None:
    """None if the array is empty, or does not hold numbers."""
    import numpy as np

    if not array.nbytes:
        return None
    contents.check_size(array)
    count = math.prod(array.shape)
    stored, window = StoredBytes(contents, array), _STEP * math.ceil(array.nbytes / max(count, 1))
    first: list[Any] = []
    extremes: list[float] = []
    moments, nan = _Moments(), 0
    for start in range(0, array.nbytes, window):
        values = elements(stored[start : start + window], array)
        if values is None:
            return None
        first = first or values[:_FIRST_VALUES].tolist()
        with np.errstate(all="ignore"):
            nan += int(np.isnan(values).sum())
            finite = values[np.isfinite(values)]
            if finite.dtype.kind == "c":
                finite = np.abs(finite)
            if len(finite):
                extremes += [finite.min().item(), finite.max().item()]
                moments = moments.including(widened(finite))
    return Statistics(
        first=first,
        count=count,
        min=min(extremes, default=None),
        max=max(extremes, default=None),
        mean=moments.mean if moments.count else None,
        std=math.sqrt(moments.squares / (moments.count - 1)) if moments.count > 1 else None,
        nan=nan,
        infinite=count - nan - moments.count,
    )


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
