"""Tell apart the sorts of object that a save and a restore meet.

- A **live object**, such as a module, has a `Kind`. Its state is saved, and a restore loads that back into it.
- A **value**, such as a number or a tuple, is saved as it is, and a restore may replace it.
- A **helper** is an instance of an ordinary Python class that is not registered. Its attributes are its state.
- **Code**, such as a function, is never saved. A restore leaves it as it is.
"""

import argparse
import collections
import contextlib
import dataclasses
import random
import types
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch

from tensorkeep.state import graph
from tensorkeep.state.attributes import Attributes, BundleBase
from tensorkeep.state.deepspeed.internals import is_engine_class
from tensorkeep.state.trainable import Trainable
from tensorkeep.values.classes import describe_class, is_plain_class
from tensorkeep.values.config import Config
from tensorkeep.values.encode import has_rule

Kind = Literal["module", "optimizer", "generator", "attributes", "engine", "object"]
"""An engine is DeepSpeed's. It is a module to torch, but its state dict lacks most of its state."""

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
NAMESPACES = (argparse.Namespace, types.SimpleNamespace, Config)


def class_kind(cls: type) -> Kind | None:
    if issubclass(cls, torch.nn.Module):
        return "engine" if is_engine_class(cls) else "module"
    if issubclass(cls, Trainable):
        return "object"
    if issubclass(cls, torch.optim.Optimizer):
        return "optimizer"
    if issubclass(cls, GENERATORS) and not issubclass(cls, random.SystemRandom):
        return "generator"
    if issubclass(cls, (Attributes, BundleBase)):
        return "attributes"
    if callable(getattr(cls, "state_dict", None)) and callable(getattr(cls, "load_state_dict", None)):
        return "object"
    return None


def kind_of(value: Any) -> Kind | None:
    """The kind of a live object, or None for anything else."""
    kind = class_kind(type(value))
    if kind is None and is_helper(value):
        # A wrapper's class may lack these two methods, and forward them through `__getattr__`.
        with contextlib.suppress(AttributeError, KeyError):
            if callable(value.state_dict) and callable(value.load_state_dict):
                return "object"
    return kind


def is_helper(value: Any) -> bool:
    """Whether this is an ordinary Python object that the encoder has no rule for. A live object can be one too."""
    cls = type(value)
    return not has_rule(cls) and is_plain_class(cls) and describe_class(cls) is None


def is_plain_helper(value: Any) -> bool:
    """Whether this is a helper and not a live object, so that only its attributes can give its state."""
    return is_helper(value) and kind_of(value) is None


def is_code(value: Any) -> bool:
    """Whether this is a function or the like. A callable object with attributes, such as a normalizer, is not."""
    cls = type(value)
    return callable(value) and not (has_rule(cls) or kind_of(value) or is_helper(value) or describe_class(cls))


def is_trackable(value: Any) -> bool:
    """Whether a restore can change this object in place, so that the user's reference to it sees the result."""
    mutable = isinstance(value, (torch.Tensor, np.ndarray, dict, list, set, collections.deque))
    return mutable or kind_of(value) is not None or has_settable_fields(value)


def has_settable_fields(value: Any) -> bool:
    """Whether this is a namespace, an instance of a registered class, or a dataclass that is not frozen."""
    if isinstance(value, NAMESPACES):
        return True
    described = describe_class(type(value))
    if described is None:
        return False
    stored_as, _ = described
    if stored_as == "dataclass":
        return not value.__dataclass_params__.frozen
    return stored_as == "object"


def _may_hold_classes(value: Any) -> bool:
    if isinstance(value, (Attributes, dict, *graph.COLLECTIONS)):
        return True
    is_record = is_helper(value) or dataclasses.is_dataclass(value) or isinstance(value, NAMESPACES)
    return is_record and kind_of(value) is None and not isinstance(value, type)


# The items of a long container are usually all alike, so its first few are enough.
_CLASS_SEARCH = graph.Search(_may_hold_classes, max_depth=6, max_items=20, max_values=1000, max_keys=100)


def classes_in(live: Any) -> Iterator[type]:
    """The user's classes that a live object already holds. A restore may build these even if they are unregistered."""
    for value, _, _ in graph.walk([live], _CLASS_SEARCH):
        cls = value if isinstance(value, type) else type(value)
        if describe_class(cls) or is_helper(value):
            yield cls
