"""The names that a pickle may use.

None of them is imported or called. Each has a builder instead: a function of ours that makes the same value.
"""

from typing import Any

import torch

from tensorkeep.foreign import numpy_builders, python_builders, torch_builders
from tensorkeep.foreign.pickles import EvaluatedCall

CONSTANTS: dict[str, Any] = {
    f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)
}

_FROM_ARGUMENTS = python_builders.FROM_ARGUMENTS | numpy_builders.FROM_ARGUMENTS | torch_builders.FROM_ARGUMENTS
"""These builders take the call's arguments, as the function that they stand for does."""
_FROM_CALL = python_builders.FROM_CALL | numpy_builders.FROM_CALL | torch_builders.FROM_CALL
"""These take the whole call, because they also need the state or the items that the pickle adds afterwards."""


def is_allowed(name: str) -> bool:
    return name in _FROM_ARGUMENTS or name in _FROM_CALL


def build(name: str, call: EvaluatedCall) -> Any:
    """Make the value that calling an allowed name would have made."""
    if name in _FROM_ARGUMENTS:
        return _FROM_ARGUMENTS[name](*call.arguments)
    return _FROM_CALL[name](call)
