"""Plan the restore of dicts, lists and objects that are stored by their fields, around whatever they hold."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import msgspec
import torch

from tensorkeep.blocks.tree import Entries, Items, Node, Path, arrays
from tensorkeep.state.kinds import NAMESPACES, has_settable_fields, kind_of
from tensorkeep.state.plan import Plan
from tensorkeep.values import classes
from tensorkeep.values.containers import MAPPINGS, SEQUENCES

_DICTS = ("dict", "OrderedDict", "Counter", "defaultdict")


class Containers:
    def __init__(self, plan: Plan, slot: Callable[..., Any]) -> None:
        """`slot` is `Restore.slot`, for the contents."""
        self._plan, self._slot = plan, slot
        self._claimed: dict[int, tuple[Any, Node]] = {}

    def restore(self, live: Any, node: Entries | Items, path: Path, in_place: bool) -> Any:
        """What should stand where `live` does. One live container cannot take two different values."""
        if in_place and id(live) in self._claimed:
            return live if _one_value(self._claimed[id(live)][1], node) else self._container(live, node, path, False)
        return self._container(live, node, path, in_place)

    def _container(self, live: Any, node: Entries | Items, path: Path, in_place: bool) -> Any:
        decoder = self._plan.decoder
        if isinstance(node, Entries) and node.kind in _DICTS and isinstance(live, dict):
            entries = self._entries(live, node, path, in_place)
            value = MAPPINGS[node.kind](entries, decoder.value(node.extra))
        elif isinstance(node, Entries) and stores_fields(node, live):
            entries = self._entries(classes.attributes_of(live), node, path, in_place)
            if in_place and has_settable_fields(live):
                self._claimed[id(live)] = live, node
                for name, item in entries.items():
                    self._plan.later(functools.partial(set_attribute, live, name, item))
                return live
            is_namespace = node.kind in MAPPINGS
            return (
                MAPPINGS[node.kind](entries, None)
                if is_namespace
                else decoder.builder(node.kind, str(node.extra), node)(entries)
            )
        elif (
            isinstance(node, Items)
            and node.kind in ("list", "tuple", "deque")
            and type(live) in (list, tuple, collections.deque)
        ):
            value = SEQUENCES[node.kind](self._items(list(live), node, path, in_place), decoder.value(node.extra))
        elif isinstance(node, Entries) and node.kind == "namedtuple" and hasattr(live, "_asdict"):
            return decoder.builder(node.kind, str(node.extra), node)(
                self._entries(live._asdict(), node, path, in_place)
            )
        else:
            value = decoder.value(node)
        alike = type(value) is type(live) or (isinstance(value, dict) and isinstance(live, dict))
        if not (in_place and alike and isinstance(live, (dict, list, set, collections.deque))):
            return value
        if isinstance(live, collections.deque) and live.maxlen is not None and len(value) > live.maxlen:
            raise self._plan.mismatch(
                path, [f"saved {len(value)} items, live maxlen {live.maxlen}"], "Make it as long as it was."
            )
        self._claimed[id(live)] = live, node
        self._plan.later(functools.partial(_refill, live, value))
        return live

    def _entries(self, current: dict[Any, Any], node: Entries, path: Path, in_place: bool) -> dict[Any, Any]:
        keys = [self._plan.decoder.value(key) for key in node.keys]
        remedy = "Track it as a part of its own, and name that in missing_ok."
        require_saved(self._plan, current, set(keys), path, remedy)
        pairs = zip(keys, node.values, strict=True)
        return {key: self._slot(current.get(key), child, (*path, str(key)), in_place=in_place) for key, child in pairs}

    def _items(self, current: list[Any], node: Items, path: Path, in_place: bool) -> list[Any]:
        stored = range(len(node.items))
        require_saved(self._plan, dict(enumerate(current)), stored, path, "Make the list as long as it was.")
        current += [None] * (len(stored) - len(current))
        return [self._slot(current[at], node.items[at], (*path, str(at)), in_place=in_place) for at in stored]


def require_saved(plan: Plan, current: dict[Any, Any], stored: Any, path: Path, remedy: str) -> None:
    """A value that the checkpoint lacks simply goes, but a network that it lacks would stay random unnoticed."""
    lacking = [name for name, value in current.items() if name not in stored and kind_of(value)]
    if lacking:
        raise plan.mismatch(path, [f"{name} is live, not saved" for name in lacking], remedy)


def stores_fields(node: Entries, live: Any) -> bool:
    if node.kind in ("Namespace", "SimpleNamespace", "Config"):
        return isinstance(live, NAMESPACES)
    found = classes.find_class(str(node.extra), [type(live)]) if node.kind in ("dataclass", "object") else None
    return found is not None and found.cls is type(live)


def _one_value(first: Node, second: Node) -> bool:
    """Whether two nodes can have come from one object."""
    return msgspec.json.encode(first) == msgspec.json.encode(second) and all(array.tie for array in arrays(first))


def _refill(live: Any, value: Any) -> None:
    live.clear()
    if isinstance(live, dict):
        for key, item in value.items():
            live[key] = item
    else:
        (live.update if isinstance(live, set) else live.extend)(value)


def set_attribute(target: Any, name: str, value: Any) -> None:
    (setattr if isinstance(target, torch.nn.Module) else object.__setattr__)(target, name, value)
