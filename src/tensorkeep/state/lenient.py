"""Capture a value that a framework has put together, in which an unknown object must not make the save fail."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tensorkeep.format.tree import Entries, Node
from tensorkeep.state.capture import Capture
from tensorkeep.state.kinds import kind_of
from tensorkeep.values.classes import class_name, describe_class
from tensorkeep.values.config import from_omegaconf
from tensorkeep.values.containers import DEFAULT_FACTORIES

_BUILTINS: tuple[Any, ...] = (list, tuple, str, int, float)


class LenientCapture(Capture):
    """Stores an unknown object as the builtin type that it resembles, or else as nothing but its class's name."""

    def instance(self, value: Any) -> Node:
        if isinstance(value, (torch.Tensor, np.generic, np.dtype)) or kind_of(value) or describe_class(type(value)):
            return super().instance(value)
        plain = from_omegaconf(value)
        if plain is not value:
            return self.encode(plain)
        if isinstance(value, Mapping):
            return self.entries("dict", value)
        for builtin in _BUILTINS:
            if isinstance(value, builtin):
                return self.encode(builtin(value))
        return _name_only(value)

    def cycle(self, value: Any) -> Node:
        return _name_only(value)

    def default_dict(self, value: Any) -> Node:
        if value.default_factory in DEFAULT_FACTORIES.values():
            return super().default_dict(value)
        return self.entries("dict", value)


def _name_only(value: Any) -> Entries:
    has_own_name = callable(value) and hasattr(value, "__qualname__")
    return Entries("reference", [], [], class_name(value if has_own_name else type(value)))
