"""Which objects are live: restored in place from their state, where a value is simply replaced."""

import contextlib
import random
from typing import Any, Literal

import numpy as np
import torch

from tensorkeep.state.attributes import Attributes
from tensorkeep.values.classes import describe_class, is_plain_class
from tensorkeep.values.encode import has_rule

Kind = Literal["module", "optimizer", "generator", "attributes", "object"]

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class BundleBase:
    """What capture and restore need of a `Bundle`, which itself needs them."""

    config: Any

    def members(self) -> dict[str, Any]:
        raise NotImplementedError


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
