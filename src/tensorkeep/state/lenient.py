"""Capture a value in which strange objects must not be the reason for a failure."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tensorkeep.blocks.tree import Entries, Node
from tensorkeep.state.capture import Capture
from tensorkeep.state.kinds import kind_of
from tensorkeep.values.classes import class_name, describe_class
from tensorkeep.values.config import from_omegaconf
from tensorkeep.values.containers import DEFAULT_FACTORIES

_BUILTINS: tuple[Any, ...] = (list, tuple, str, int, float)


class LenientCapture(Capture):
    """What has no rule is stored as the plain thing that it resembles, or else by its class's name alone."""

    def instance(self, value: Any) -> Node:
        if isinstance(value, (torch.Tensor, np.generic, np.dtype)) or kind_of(value) or describe_class(type(value)):
            return super().instance(value)
        if (plain := from_omegaconf(value)) is not value:
            return self.encode(plain)
        if isinstance(value, Mapping):
            return self.entries("dict", value)
        for builtin in _BUILTINS:
            if isinstance(value, builtin):
                return self.encode(builtin(value))
        return self.cycle(value)

    def cycle(self, value: Any) -> Node:
        named = callable(value) and hasattr(value, "__qualname__")
        return Entries("reference", [], [], class_name(value if named else type(value)))

    def default_dict(self, value: Any) -> Node:
        return (
            super().default_dict(value)
            if value.default_factory in DEFAULT_FACTORIES.values()
            else self.entries("dict", value)
        )
