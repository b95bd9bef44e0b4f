"""Build each kind of container from its decoded contents."""

import argparse
import collections
import types
from collections.abc import Callable
from typing import Any

from tensorkeep.values import ndarrays
from tensorkeep.values.config import Config

_BUILTIN_FACTORIES = (bool, int, float, complex, str, bytes, list, tuple, set, frozenset, dict)
_COLLECTION_FACTORIES = (collections.deque, collections.Counter, collections.OrderedDict)

DEFAULT_FACTORIES: dict[str | None, Any] = {
    None: None,
    **{cls.__name__: cls for cls in (*_BUILTIN_FACTORIES, *_COLLECTION_FACTORIES)},
}
"""The factories that a stored `defaultdict` may have, by their stored names."""


def _size(items: list[int], _: None) -> Any:
    import torch

    return torch.Size(items)


def _with_attributes(value: Any, attributes: dict[str, Any] | None) -> Any:
    vars(value).update(attributes or {})
    return value


# In both tables, a function takes the decoded contents of a node, and then its decoded `extra`.
SEQUENCES: dict[str, Callable[[list[Any], Any], Any]] = {
    "list": lambda items, _: items,
    "tuple": lambda items, _: tuple(items),
    "set": lambda items, _: set(items),
    "frozenset": lambda items, _: frozenset(items),
    "deque": collections.deque,
    "slice": lambda items, _: slice(*items),
    "Size": _size,
}

MAPPINGS: dict[str, Callable[[dict[Any, Any], Any], Any]] = {
    "dict": lambda entries, _: entries,
    "OrderedDict": lambda entries, attributes: _with_attributes(collections.OrderedDict(entries), attributes),
    "Counter": lambda entries, _: collections.Counter(entries),
    "defaultdict": lambda entries, factory: collections.defaultdict(DEFAULT_FACTORIES[factory], entries),
    "Namespace": lambda entries, _: _with_attributes(argparse.Namespace(), entries),
    "SimpleNamespace": lambda entries, _: _with_attributes(types.SimpleNamespace(), entries),
    "Config": lambda entries, _: _with_attributes(Config(), entries),
    "objects": lambda fields, _: ndarrays.build_objects(fields),
    "records": lambda fields, _: ndarrays.build_records(fields),
    "record": lambda fields, _: fields["array"][()],
}
