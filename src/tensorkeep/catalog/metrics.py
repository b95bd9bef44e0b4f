"""What may be a metric."""

import math
import numbers
from collections.abc import Mapping
from typing import Any


def storable_name(name: str) -> str:
    """A record is UTF-8, which a name made from a file's may not be. What it cannot hold is spelled as an escape."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


def _check_metric(name: object, value: Any) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"A metric's name is a string that is not empty, not {name!r}.")
    if isinstance(value, numbers.Real):
        return
    shape = getattr(value, "shape", None)
    if shape is not None and math.prod(shape) == 1 and "complex" not in str(value.dtype):
        return
    found = f"{type(value).__name__} of shape {tuple(shape)}" if shape else type(value).__name__
    raise TypeError(f"The metric {name!r} is a {found}. Give one real number, such as a mean.")


def checked_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    for name, value in metrics.items():
        _check_metric(name, value)
    return {
        storable_name(name): float(value.item() if hasattr(value, "item") else value) for name, value in metrics.items()
    }
