"""`Attributes`: track an object that has no `state_dict`."""

import fnmatch
import functools
from collections.abc import Iterable
from typing import Any

import torch

from tensorkeep.errors import choices
from tensorkeep.values.classes import attributes_of
from tensorkeep.values.keys import listed


class Attributes:
    """Makes a plain object trackable, by its attributes and those of the helper objects in them.

    Functions and methods stay as they are. `only` and `exclude` take names, dotted paths and globs.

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
    """What capture and restore need of a `Bundle`, which itself needs them."""

    config: Any

    def members(self) -> dict[str, Any]:
        raise NotImplementedError


def selected(attributes: Attributes) -> dict[str, Any]:
    """The attributes that count, with their values."""
    everything = _attributes(attributes.obj)
    return {name: value for name, value in everything.items() if covers(attributes, name)}


def unknown_names(attributes: Attributes) -> str | None:
    """A misspelt `only` would save nothing of what was meant."""
    everything = _attributes(attributes.obj)
    unknown = [name for name in attributes._only or () if not fnmatch.filter(everything, name.partition(".")[0])]
    return f"only= names {choices(unknown)}, but its attributes are {choices(everything)}" if unknown else None


def covers(attributes: Attributes, name: str) -> bool:
    if any(fnmatch.fnmatchcase(name, pattern) for pattern in attributes._exclude):
        return False
    return attributes._only is None or any(fnmatch.fnmatchcase(name, p.partition(".")[0]) for p in attributes._only)


def inner(attributes: Attributes, name: str, helper: object) -> Attributes:
    """The selection for the helper object in one attribute."""

    def below(patterns: list[str]) -> list[str]:
        split = (pattern.partition(".") for pattern in patterns)
        return [rest for first, _, rest in split if fnmatch.fnmatchcase(name, first)]

    only = below(attributes._only or [])
    return Attributes(helper, only=only if only and all(only) else None, exclude=below(attributes._exclude))


def _attributes(obj: object) -> dict[str, Any]:
    if isinstance(obj, BundleBase):  # its config is stored apart, without secrets
        return {name: value for name, value in attributes_of(obj).items() if name != "config"}
    if not isinstance(obj, torch.nn.Module):
        return attributes_of(obj)
    own = {name: value for name, value in vars(obj).items() if name not in _module_internals()}
    return {**obj._parameters, **obj._buffers, **obj._modules, **own}


@functools.cache
def _module_internals() -> frozenset[str]:
    return frozenset(vars(torch.nn.Module()))
