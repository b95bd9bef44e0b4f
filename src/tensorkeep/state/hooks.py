"""Find out whether a module's load hooks would accept keys and shapes that do not fit the module as it is.

Hooks upgrade old checkpoints and resize buffers, and only running them tells what they will do. So they are run on a
copy of the module whose tensors are on the meta device, where they take no memory.
"""

import copy
import itertools
import warnings
from typing import Any

import torch

from tensorkeep.tensors import private_torch


def rehearse_load(module: torch.nn.Module, state: dict[str, Any]) -> tuple[list[str], list[str]] | None:
    """The keys that would still be missing and unexpected. It is None if there are no hooks or the load would fail."""
    if not any(private_torch.may_customize_loading(child) for child in module.modules()):
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = _meta_copy(module).load_state_dict(state, strict=False)
    except Exception:  # The user's code may fail in any way. The caller then reports what did not fit.
        return None
    return result.missing_keys, result.unexpected_keys


def _meta_copy(module: torch.nn.Module) -> torch.nn.Module:
    tensors = itertools.chain(module.parameters(), module.buffers())
    replacements: dict[int, Any] = {id(tensor): _meta_like(tensor) for tensor in tensors}
    return copy.deepcopy(module, replacements)


def _meta_like(tensor: torch.Tensor) -> torch.Tensor:
    if torch.nn.parameter.is_lazy(tensor):
        return type(tensor)(device="meta")  # type: ignore[call-arg]
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(empty, tensor.requires_grad)
    return empty
