"""Live objects inside the dicts, lists and tuples of Fabric's state.

Fabric pickles those, and a load replaces the whole entry. Here they are stored as their state, and restored in place.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from tensorkeep import load_into
from tensorkeep.errors import MismatchError
from tensorkeep.integrations.kit import is_live
from tensorkeep.integrations.lightning import private

_ABSENT = object()


def branches(value: Any, is_wanted: Callable[[Any], bool], path: str) -> Iterator[tuple[str, Any]]:
    """Each wanted object in the value, and each of the largest pieces that hold none, with its path."""
    if is_wanted(value) or not _holds(value, is_wanted):
        yield path, value
        return
    for key, child in _children(value).items():
        yield from branches(child, is_wanted, f"{path}/{key}")


def with_replaced(value: Any, replacements: dict[str, Any], path: str) -> Any:
    """The value, with other things at some of the paths that `branches` gives."""
    if path in replacements:
        return replacements[path]
    if not any(inner.startswith(f"{path}/") for inner in replacements):
        return value
    children = {key: with_replaced(child, replacements, f"{path}/{key}") for key, child in _children(value).items()}
    return children if isinstance(value, dict) else _sequence_like(value, list(children.values()))


def load_in_place(
    load: Callable[[], dict[str, Any]], state: dict[str, Any], *, strict: bool, filled: tuple[type, ...]
) -> dict[str, Any]:
    """Run Fabric's `load`, and put back what it has replaced. Instances of `filled` are restored by the strategy."""
    entries = {name: value for name, value in state.items() if _holds(value, is_live)}
    rest = load()
    loaded = {name: state[name] for name in entries}
    state.update(entries)

    def restored(live: Any, saved: Any, path: str) -> Any:
        if isinstance(live, filled) or is_live(saved):
            # Fabric has loaded the object or found no entry for it. Or it has unpickled another from its own files.
            return saved if is_live(saved) and saved is not private.unwrapped_by_fabric(live) else live
        if not _holds(live, is_live):
            return live if saved is _ABSENT else saved
        if not is_live(live):
            old, new = _children(live), _children(saved)
            merged = new | {key: restored(old[key], new.get(key, _ABSENT), f"{path}/{key}") for key in old}
            return _refilled(live, merged)
        if saved is not _ABSENT:
            target = private.unwrapped_by_fabric(live)
            is_lenient = isinstance(target, torch.nn.Module) and not strict
            load_into(target, {path: saved}, part=path, strict=not is_lenient)
        elif strict:
            raise MismatchError(f"The checkpoint has no {path!r}. Pass strict=False to load the rest.")
        return live

    for name, live in entries.items():
        state[name] = restored(live, loaded[name], str(name))
    return rest


def _children(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, (list, tuple)) else {}


def _holds(value: Any, is_wanted: Callable[[Any], bool]) -> bool:
    return is_wanted(value) or any(_holds(child, is_wanted) for child in _children(value).values())


def _refilled(container: Any, children: dict[Any, Any]) -> Any:
    """The same container if it can be changed, since the script may know it by another name."""
    if isinstance(container, dict):
        container.update(children)
        return container
    items = [children[index] for index in range(len(children))]
    if isinstance(container, list):
        container[:] = items
        return container
    return _sequence_like(container, items)


def _sequence_like(sequence: Any, items: list[Any]) -> Any:
    return getattr(type(sequence), "_make", type(sequence))(items)
