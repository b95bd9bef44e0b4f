"""Ask a module's load hooks, on a copy without data, whether they would accept keys and shapes that do not fit.

Hooks upgrade old checkpoints and resize buffers, and only running them tells what they will do.
"""

import copy
import itertools
import warnings
from typing import Any

import torch


def rehearse(module: torch.nn.Module, stand_ins: dict[str, Any]) -> tuple[list[str], list[str]] | None:
    """The keys that would still be missing and unexpected, or None if the load would fail or has no hooks."""
    stock = torch.nn.Module._load_from_state_dict
    if not any(
        type(child)._load_from_state_dict is not stock
        or child._load_state_dict_pre_hooks
        or child._load_state_dict_post_hooks
        for child in module.modules()
    ):
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            hollow: dict[int, Any] = {id(t): _hollow(t) for t in itertools.chain(module.parameters(), module.buffers())}
            result = copy.deepcopy(module, hollow).load_state_dict(stand_ins, strict=False)
    except Exception:  # the user's code, which may fail in any way; the caller then reports what did not fit
        return None
    return result.missing_keys, result.unexpected_keys


def _hollow(tensor: torch.Tensor) -> torch.Tensor:
    if torch.nn.parameter.is_lazy(tensor):
        return type(tensor)(device="meta")  # type: ignore[call-arg]
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return torch.nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else empty
