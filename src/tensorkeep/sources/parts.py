"""From a name such as `model/encoder.layer.3` to what it means in a stored value."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tensorkeep.blocks.contents import Contents
from tensorkeep.errors import NotFoundError
from tensorkeep.format.tree import (
    Entries,
    KeyPath,
    Node,
    State,
    dict_node,
    entries_by_name,
    fields,
    find,
    is_packed,
    narrowed,
    replaced,
    unwrap,
    with_module_metadata,
)
from tensorkeep.sources.suggestions import nearest_parts
from tensorkeep.values.long_lists import length_of, unpack


class Part(NamedTuple):
    """A part, something inside one, or the entries of a state dict that belong to one submodule."""

    path: KeyPath
    node: Node
    """A submodule's keys lack its prefix here, as they do in its own state dict."""
    tree: Node
    """The checkpoint's tree with nothing else in it, so that every value has the path that it is stored under."""
    is_frozen: bool = False
    """It is a submodule of a `Trainable` of which only fingerprints are stored."""


def reaching(tree: Node, name: str, contents: Contents) -> Node:
    """The tree in which to look for a name. If that leads into a packed list, only the item it names is unpacked."""
    for _, node, rest in _splits(tree, name) if isinstance(name, str) else ():
        if is_packed(node):
            position, count = rest.partition("/")[0], length_of(node)
            exists = re.fullmatch(r"[0-9]{1,10}", position) and int(position) < count
            wanted = [int(position)] if exists else [0, count - 1]  # The error then names these two.
            items = unpack(unwrap(node), contents, wanted).items
            return replaced(tree, {unwrap(node): dict_node(dict(zip(map(str, wanted), items, strict=True)))})
    return tree


def find_part(tree: Node, name: str) -> Part | None:
    """A stored key wins over a submodule of the same name."""
    if not isinstance(name, str):
        raise TypeError(f"A part is named by a string, such as 'model/head.weight', not by {name!r}.")
    found = find(tree, name)
    if found:
        path, node = found
        return Part(path, node, _nested(path, node))
    for path, state, prefix in _splits(tree, name):
        submodule = _submodule(state, prefix)
        if submodule is not None:
            alone = _nested(path, narrowed(state, [(prefix,)]))
            return Part((*path, prefix), submodule, alone, is_frozen=not fields(submodule))
    return None


def require_part(tree: Node, name: str, place: str, *, frozen_ok: bool = False) -> Part:
    """Raises if there is no such part, or if only its fingerprints are stored and `frozen_ok` is false."""
    part = find_part(tree, name)
    if part and (frozen_ok or not part.is_frozen):
        return part
    if part or any(key in _frozen(state) for _, state, key in _splits(tree, name)):
        raise NotFoundError(
            f"{place} has only fingerprints of {name!r}, which was frozen in a Trainable. Read it from the base model."
        )
    raise NotFoundError(f"{place} has no part {name!r}.{nearest_parts(tree, name)}")


def _nested(path: KeyPath, node: Node) -> Node:
    for name in reversed(path):
        node = dict_node({name: node})
    return node


def _splits(tree: Node, name: str) -> Iterator[tuple[KeyPath, Node, str]]:
    """Each way to split the name into a path that exists, with its node, and the rest. Keys may hold slashes."""
    yield (), tree, name
    for slash in re.finditer("/", name):
        found = find(tree, name[: slash.start()])
        if found:
            yield *found, name[slash.end() :]


def _frozen(state: Node) -> dict[str, str]:
    return (state.frozen or {}) if isinstance(state, State) else {}


def _submodule(state: Node, prefix: str) -> Node:
    """The state dict that the submodule itself would have given, or None if no key begins with its name."""
    start = f"{prefix}."
    entries = entries_by_name(state) or {}
    own = {key.removeprefix(start): value for key, (_, value) in entries.items() if key.startswith(start)}
    frozen = {key.removeprefix(start): mark for key, mark in _frozen(state).items() if key.startswith(start)}
    if not (own or frozen):
        return None

    def new_name(module: str) -> str | None:
        return module[len(start) :] if f"{module}.".startswith(start) else None

    whole = unwrap(state)
    assert isinstance(whole, Entries)
    node = Entries(whole.kind, list(own), list(own.values()), with_module_metadata(whole.extra, new_name))
    return State(state.kind, node, frozen=frozen or None) if isinstance(state, State) else node
