"""Capture a value that a framework has put together, in which an unknown object must not make the save fail."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tensorkeep.format.tree import Entries, Node, path_text
from tensorkeep.state import graph
from tensorkeep.state.capture import Capture
from tensorkeep.state.kinds import is_code, is_helper, is_plain_helper, kind_of
from tensorkeep.values.classes import attributes_of, class_name, describe_class, reference_node
from tensorkeep.values.containers import DEFAULT_FACTORIES
from tensorkeep.values.interpolations import from_omegaconf

_BUILTINS: tuple[Any, ...] = (list, tuple, str, int, float)
_CONTAINERS = (dict, *graph.COLLECTIONS)
_MAX_OBJECTS, _MAX_DEPTH = 200, 5


class LenientCapture(Capture):
    """Stores an unknown object as the builtin type that it resembles, by its fields, or only by its class's name."""

    def __init__(self) -> None:
        super().__init__()
        self.stand_ins: list[str] = []
        """A line for each object that will not come back as it is."""

    def instance(self, value: Any) -> Node:
        is_numeric = isinstance(value, (torch.Tensor, np.generic, np.dtype))
        if is_numeric or kind_of(value) or describe_class(type(value)) or self.inside_subclass:
            return super().instance(value)
        plain = from_omegaconf(value)
        if plain is not value:
            return self.encode(plain)
        if isinstance(value, Mapping):
            return self.entries("dict", value)
        for builtin in _BUILTINS:
            if isinstance(value, builtin):
                return self.encode(builtin(value))
        if is_code(value):
            return _name_only(value)
        place, cls = path_text(tuple(map(str, self.path))), type(value)
        if is_helper(value) and _is_small_record(value):
            self.stand_ins.append(
                f"{place} loads as an Opaque with its fields: call tensorkeep.register({cls.__name__})"
            )
            return self.entries("object", attributes_of(value), class_name(cls))
        self.stand_ins.append(f"{place} is a {class_name(cls)}, of which only the name is stored")
        return _name_only(value)

    def cycle(self, value: Any) -> Node:
        return _name_only(value)

    def default_dict(self, value: Any) -> Node:
        if value.default_factory in DEFAULT_FACTORIES.values():
            return super().default_dict(value)
        return self.entries("dict", value)


def _is_small_record(helper: Any) -> bool:
    """A helper such as a logger or a trainer leads to much of the program, which does not belong in a checkpoint."""
    search = graph.Search(
        lambda value: isinstance(value, _CONTAINERS) or is_plain_helper(value), max_items=20, once=True
    )
    visits = list(itertools.islice(graph.walk([helper], search), _MAX_OBJECTS + 1))
    return len(visits) <= _MAX_OBJECTS and all(visit.depth <= _MAX_DEPTH for visit in visits)


def _name_only(value: Any) -> Entries:
    has_own_name = callable(value) and hasattr(value, "__qualname__")
    return reference_node(value if has_own_name else type(value))
