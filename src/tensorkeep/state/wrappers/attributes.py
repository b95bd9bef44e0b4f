"""`Attributes`: track an object that has no `state_dict`."""

import fnmatch
import functools
from collections.abc import Iterable
from typing import Any

import torch

from tensorkeep.messages import choices
from tensorkeep.tensors import private_torch
from tensorkeep.values.arguments import listed
from tensorkeep.values.classes import attributes_of


class Attributes:
    """Makes an object without a `state_dict` trackable, by its attributes and those of the objects in them.

    Modules, optimizers and tensors are restored in place. Functions and methods are not saved, and stay as they are.

    Args:
        obj: An instance with a `__dict__` or `__slots__`. It stays available as `.obj`.
        only: The attributes to take, as names, dotted paths or globs. None takes all.
        exclude: The attributes to leave out, in the same forms. It wins over `only`.

    Example:
        run.track(agent=tensorkeep.Attributes(agent, exclude=["env", "buffer.lock"]))
    """

    def __init__(self, obj: object, *, only: Iterable[str] | None = None, exclude: Iterable[str] = ()) -> None:
        if isinstance(obj, type) or not (hasattr(obj, "__dict__") or hasattr(obj, "__slots__")):
            raise TypeError(f"Attributes takes an instance that has attributes, not {obj!r}.")
        self.obj = obj
        self._only = None if only is None else listed(only)
        self._exclude = listed(exclude)

    def __repr__(self) -> str:
        return f"Attributes({type(self.obj).__name__})"


class BundleBase:
    """The part of `Bundle` that capture and restore use. They cannot import `Bundle`, because it imports them."""

    config: Any

    def members(self) -> dict[str, Any]:
        raise NotImplementedError


def without_config(bundle_attributes: dict[str, Any]) -> dict[str, Any]:
    """A bundle's config is not among its state. It is stored separately, with its secrets removed."""
    return {name: value for name, value in bundle_attributes.items() if name != "config"}


def selected(selection: Attributes) -> dict[str, Any]:
    """The attributes that `only` and `exclude` let through, with their values."""
    everything = _all_attributes(selection.obj)
    return {name: value for name, value in everything.items() if is_selected(selection, name)}


def is_selected(selection: Attributes, name: str) -> bool:
    if any(fnmatch.fnmatchcase(name, pattern) for pattern in selection._exclude):
        return False
    if selection._only is None:
        return True
    return any(fnmatch.fnmatchcase(name, _first_name(pattern)) for pattern in selection._only)


def excludes(selection: Attributes, dotted_name: str) -> bool:
    """Whether `exclude` names this path, or something that it leads through."""
    patterns = [variant for pattern in selection._exclude for variant in (pattern, f"{pattern}.*")]
    return any(fnmatch.fnmatchcase(dotted_name, pattern) for pattern in patterns)


def describe_unknown_names(selection: Attributes) -> str | None:
    """A complaint about the patterns in `only` that match nothing, since a misspelt one would silently save nothing."""
    if selection._only is None:
        return None
    everything = _all_attributes(selection.obj)
    unknown = [pattern for pattern in selection._only if not fnmatch.filter(everything, _first_name(pattern))]
    if not unknown:
        return None
    return f"only= names {choices(unknown)}, but its attributes are {choices(everything)}"


def nested_selection(selection: Attributes, name: str, helper: object) -> Attributes:
    """The selection for the helper object in one attribute. In the attribute `buffer`, `buffer.lock` becomes `lock`."""
    only = _patterns_below(name, selection._only or [])
    exclude = _patterns_below(name, selection._exclude)
    if not only or "" in only:  # A pattern that ends at this attribute selects all of it.
        return Attributes(helper, exclude=exclude)
    return Attributes(helper, only=only, exclude=exclude)


def set_attribute(target: Any, name: str, value: Any) -> None:
    """Bypasses the object's own `__setattr__`, except for a module, which keeps its parameters and buffers apart."""
    if isinstance(target, torch.nn.Module):
        setattr(target, name, value)
    else:
        object.__setattr__(target, name, value)


def _first_name(pattern: str) -> str:
    return pattern.partition(".")[0]


def _patterns_below(name: str, patterns: list[str]) -> list[str]:
    return [pattern.partition(".")[2] for pattern in patterns if fnmatch.fnmatchcase(name, _first_name(pattern))]


def _all_attributes(obj: object) -> dict[str, Any]:
    if isinstance(obj, BundleBase):
        return without_config(attributes_of(obj))
    if isinstance(obj, torch.nn.Module):
        return private_torch.registered_members(obj) | plain_attributes(obj)
    if isinstance(obj, torch.optim.Optimizer):  # Its hooks are code, under keys that differ from start to start.
        return {
            name: value
            for name, value in attributes_of(obj).items()
            if not fnmatch.fnmatchcase(name, "_optimizer_*_hooks")
        }
    return attributes_of(obj)


def plain_attributes(module: torch.nn.Module) -> dict[str, Any]:
    internals = _module_internals()
    return {name: value for name, value in vars(module).items() if name not in internals}


@functools.cache
def _module_internals() -> frozenset[str]:
    """The attributes that torch gives every module."""
    return frozenset(vars(torch.nn.Module()))
