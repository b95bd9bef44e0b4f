"""Give a score to the weights that earned it, when they are swapped after their step was saved."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tensorkeep.catalog.metrics import checked_metrics
from tensorkeep.state import graph
from tensorkeep.tensors import private_torch
from tensorkeep.tensors.shards import is_dtensor

_TENSORS, _ELEMENTS = 4, 16
"""Averaging changes nearly every element of every trained tensor, so a few of each model will show it."""
_SEARCH = graph.Search(
    lambda value: not isinstance(value, (torch.nn.Module, torch.optim.Optimizer, torch.Tensor)),
    max_depth=3,
    max_items=8,
    max_values=32,
    once=True,
)


class Credit:
    """Remembers a sample of the weights that were last saved or resumed, and the scores that others have earned."""

    def __init__(self, step: int = -1, parts: Iterable[Any] = ()) -> None:
        self.step = step
        self.held: dict[str, float] = {}
        """What was logged at that step while the weights were not those."""
        self.is_replaced = False
        """Whether another object is tracked in place of one of the parts."""
        self._samples = {weight: _sample(weight) for weight in _some_weights(parts)}

    def hold_if_swapped(self, step: int, values: Mapping[str, Any]) -> bool:
        """Returns whether the values are held back from the step's checkpoint."""
        if step != self.step:
            return False
        if self.is_swapped():
            self.held |= checked_metrics(values)
            return True
        self.held = {name: value for name, value in self.held.items() if name not in values}
        return False

    def is_swapped(self) -> bool:
        return self.is_replaced or not all(_is_same(_sample(weight), then) for weight, then in self._samples.items())

    def take(self) -> dict[str, float]:
        held, self.held = self.held, {}
        return held


def _some_weights(parts: Iterable[Any]) -> list[torch.Tensor]:
    """Without a module, the smallest tensors stand in, since they are kept alive until the next save."""
    found = [visit.value for visit in graph.walk(parts, _SEARCH)]
    weights: list[torch.Tensor] = []
    for module in (value for value in found if isinstance(value, torch.nn.Module)):
        weights += itertools.islice((weight for weight in module.parameters() if weight.requires_grad), _TENSORS)
    tensors = (value for value in found if isinstance(value, torch.Tensor) and value.is_floating_point())
    return weights or sorted(tensors, key=torch.Tensor.numel)[:_TENSORS]


def _sample(weight: torch.Tensor) -> torch.Tensor:
    """It stays on the weight's device, so that a save does not wait for it. It is empty if the weight is not plain."""
    if is_dtensor(weight):
        weight = private_torch.local_tensor(weight)
    is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.layout == torch.strided
    if not is_plain or weight.is_meta or weight.is_nested or not weight.untyped_storage().nbytes():
        return torch.empty(0)
    strides = tuple(slice(None, None, max(1, size // _ELEMENTS)) for size in weight.shape[:1])
    corner = tuple(slice(0, 2) for _ in weight.shape[1:])
    return weight.detach()[strides + corner].clone()


def _is_same(now: torch.Tensor, then: torch.Tensor) -> bool:
    """A weight that was gathered or freed since cannot be compared, and one that was moved or cast is the same."""
    if now.shape != then.shape:
        return True
    now, then = now.cpu(), then.cpu().to(now.dtype)
    return bool(((now == then) | (now.isnan() & then.isnan())).all())
