"""Which objects are live: restored in place from their state, where a value is simply replaced."""

import argparse
import collections
import contextlib
import dataclasses
import itertools
import random
import types
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch

from tensorkeep.state.attributes import Attributes, BundleBase, selected
from tensorkeep.values.classes import attributes_of, describe_class, is_plain_class
from tensorkeep.values.config import Config
from tensorkeep.values.encode import has_rule

Kind = Literal["module", "optimizer", "generator", "attributes", "object"]

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
NAMESPACES = (argparse.Namespace, types.SimpleNamespace, Config)


def class_kind(cls: type) -> Kind | None:
    if issubclass(cls, torch.nn.Module):
        return "module"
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
    kind = class_kind(type(value))
    if kind is None and is_helper(value):
        # Wrappers forward these two through `__getattr__`.
        with contextlib.suppress(AttributeError, KeyError):
            return "object" if callable(value.state_dict) and callable(value.load_state_dict) else None
    return kind


def is_helper(value: Any) -> bool:
    """An ordinary object, which is its attributes but has no rule as a value."""
    cls = type(value)
    return not has_rule(cls) and is_plain_class(cls) and describe_class(cls) is None


def is_code(value: Any) -> bool:
    """An object with `__call__` and attributes, such as a running normalizer, is state like any other."""
    cls = type(value)
    return callable(value) and not (has_rule(cls) or kind_of(value) or is_helper(value) or describe_class(cls))


def is_trackable(value: Any) -> bool:
    """Whether a restore can reach the user through this object."""
    mutable = isinstance(value, (torch.Tensor, np.ndarray, dict, list, set, collections.deque))
    return mutable or kind_of(value) is not None or has_fields(value)


def has_fields(value: Any) -> bool:
    """Whether it is stored by fields that can be set."""
    if isinstance(value, NAMESPACES):
        return True
    kind = (describe_class(type(value)) or ("",))[0]
    return kind == "object" or (kind == "dataclass" and not value.__dataclass_params__.frozen)


def classes_in(live: Any, depth: int = 0) -> Iterator[type]:
    """The classes that a live object holds anywhere. They are safe to build, registered or not."""
    inside: Any = ()
    if isinstance(live, Attributes):
        inside = selected(live).values()
    elif isinstance(live, dict):
        inside = [*itertools.islice(live, 100), *itertools.islice(live.values(), 1000)]
    elif isinstance(live, (list, tuple, set, frozenset, collections.deque)):
        inside = itertools.islice(live, 20)
    elif is_helper(live) or dataclasses.is_dataclass(live) or isinstance(live, NAMESPACES):
        inside = () if kind_of(live) or isinstance(live, type) else attributes_of(live).values()
    cls = live if isinstance(live, type) else type(live)
    if describe_class(cls) or is_helper(live):
        yield cls
    for item in inside if depth < 6 else ():
        yield from classes_in(item, depth + 1)
