"""What a live object holds, and the one walk over everything that can be reached from it."""

import collections
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorkeep.state.wrappers.attributes import Attributes, BundleBase, selected, without_config
from tensorkeep.values.classes import attributes_of

LEAVES: frozenset[type] = frozenset({type(None), bool, int, float, str, bytes, np.ndarray})
"""Types that hold no other objects. A replay buffer has millions of such values, so a walk passes over them quickly."""

COLLECTIONS = (list, tuple, set, frozenset, collections.deque)


@dataclass(frozen=True)
class Search:
    """Where a walk goes, and how far."""

    enters: Callable[[Any], bool]
    """Whether to look inside an object."""
    max_depth: int = sys.maxsize
    transparent: tuple[type, ...] = ()
    """Entering an object of these types does not add to the depth."""
    max_items: int | None = None
    """How many items to visit in each list, tuple, set or deque."""
    max_values: int | None = None
    """How many values to visit in each dict."""
    max_keys: int = 0
    """How many keys to visit in each dict."""
    once: bool = False
    """Whether to visit an object only where it is first met. Otherwise only `max_depth` ends a cycle."""
    raw: bool = False
    """Whether to treat an `Attributes` and a `Bundle` like any other object, and so visit what they leave out."""
    ignored: frozenset[type] = LEAVES
    """Values of exactly these types are not visited."""


class Visit(NamedTuple):
    value: Any
    path: tuple[Any, ...]
    """The keys, positions and attribute names that lead from the root to the value."""
    depth: int


def contents(value: Any, *, raw: bool = False) -> Iterable[tuple[Any, Any]]:
    """What an object holds directly, each with its key, its position or its attribute's name."""
    if not raw:
        if isinstance(value, Attributes):
            return selected(value).items()
        if isinstance(value, BundleBase):
            return without_config(vars(value)).items()
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, COLLECTIONS):
        return enumerate(value)
    return attributes_of(value).items()


def walk(roots: Iterable[Any], search: Search, *, avoid: Iterable[Any] = ()) -> Iterator[Visit]:
    """Visit the roots and what they hold, except the objects in `avoid`.

    The walk is depth first, and visits an object before its contents. Checkpoints depend on that order, because a
    loader's generators are stored by the position at which they are found.
    """
    seen = set(map(id, avoid))
    for root in roots:
        if type(root) not in search.ignored:
            yield from _visit(root, (), 0, search, seen)


def _visit(value: Any, path: tuple[Any, ...], depth: int, search: Search, seen: set[int]) -> Iterator[Visit]:
    if id(value) in seen:
        return
    if search.once:
        seen.add(id(value))
    yield Visit(value, path, depth)
    if not isinstance(value, search.transparent):
        depth += 1
    if depth > search.max_depth or not search.enters(value):
        return
    for key, item in _limited_contents(value, search):
        if type(item) not in search.ignored:
            yield from _visit(item, (*path, key), depth, search, seen)


def _limited_contents(value: Any, search: Search) -> Iterable[tuple[Any, Any]]:
    everything = contents(value, raw=search.raw)
    if isinstance(value, dict):
        keys = [("<key>", key) for key in itertools.islice(value, search.max_keys)]
        return itertools.chain(keys, itertools.islice(everything, search.max_values))
    if isinstance(value, COLLECTIONS):
        return itertools.islice(everything, search.max_items)
    return everything


class ByIdentity:
    """Like torch's `WeakIdKeyDictionary`, whose lookups take too long to be made at every step."""

    def __init__(self) -> None:
        self._values: dict[int, Any] = {}

    def get(self, key: object, default: Any = None) -> Any:
        return self._values.get(id(key), default)

    def __contains__(self, key: object) -> bool:
        return id(key) in self._values

    def __getitem__(self, key: object) -> Any:
        return self._values[id(key)]

    def __setitem__(self, key: object, value: Any) -> None:
        if id(key) not in self._values:
            weakref.finalize(key, self._values.pop, id(key)).atexit = False
        self._values[id(key)] = value
