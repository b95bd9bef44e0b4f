"""What a bit-identical resume needs beside the tracked objects, for a framework that restores it by itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tensorkeep.state import generators
from tensorkeep.state.buckets import bucket_orders, replay_bucket_orders


@dataclass(frozen=True)
class RandomState:
    """The state of the global generators."""

    by_generator: dict[str, Any]

    @classmethod
    def now(cls) -> RandomState:
        return cls(generators.global_state())

    def restore(self) -> None:
        generators.set_global_state(self.by_generator)

    def to_tensors(self) -> dict[str, Any]:
        """Without NumPy's arrays, which `torch.load(weights_only=True)` would refuse in an exported file."""
        return _converted(self.by_generator, np.ndarray, lambda words: torch.tensor(words.astype(np.int64)))

    @classmethod
    def from_tensors(cls, stored: dict[str, Any]) -> RandomState:
        with_arrays = {name: _converted(stored[name], torch.Tensor, torch.Tensor.numpy) for name in ("python", "numpy")}
        return cls(stored | with_arrays)


def _converted(state: dict[str, Any], cls: type, convert: Callable[[Any], Any]) -> dict[str, Any]:
    result = dict(state)
    for name, value in state.items():
        if isinstance(value, dict):
            result[name] = _converted(value, cls, convert)
        elif isinstance(value, cls):
            result[name] = convert(value)
    return result


def summation_order(model: torch.nn.Module) -> dict[str, str] | None:
    """The order in which DDP sums the gradients, which decides their last bits. None for a model without DDP."""
    return bucket_orders(model)


def restore_summation_order(model: torch.nn.Module, order: dict[str, str] | None) -> None:
    """Collective."""
    replay_bucket_orders(model, order or {})
