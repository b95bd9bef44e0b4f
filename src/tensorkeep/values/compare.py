"""Compare and print the small values of trees, without torch."""

from collections.abc import Iterator
from typing import NamedTuple

from tensorkeep.format.tree import Array, Entries, Items, KeyPath, Node, State, Text, children, unwrap
from tensorkeep.values.secrets import redacted


def is_scalar(node: Node) -> bool:
    return not isinstance(node, (Array, Entries, Items, State))


def inline(node: Node) -> str | None:
    """A small value, or a flat list of them, on one line."""
    node = unwrap(node)
    if isinstance(node, Text):
        from tensorkeep.values.atoms import readable  # This imports NumPy.

        return readable(node)
    if isinstance(node, Items) and all(map(is_scalar, node.items)):
        items = ", ".join(str(inline(item)) for item in node.items)
        return f"[{items}]" if node.kind == "list" else f"({items})"
    if isinstance(node, Entries) and not node.keys:
        return node.extra if isinstance(node.extra, str) else "{}"
    return repr(node) if is_scalar(node) else None


def small_values(node: Node, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    text = inline(node)
    if text is not None:
        yield path, text
    else:
        for name, child in children(node):
            yield from small_values(child, (*path, name))


class Shown(NamedTuple):
    exact: str
    """For comparing."""
    text: str
    """For printing: it has no secrets."""


def shown_values(node: Node) -> dict[KeyPath, Shown]:
    """The small values, by paths that are fit to print too."""
    pairs = zip(small_values(node), small_values(redacted(node)), strict=True)
    return {path: Shown(exact, text) for (_, exact), (path, text) in pairs}


def changed_values(first: Node, second: Node) -> dict[KeyPath, tuple[str | None, str | None]]:
    """Each small value that differs, with None for the side that lacks it. A secret is compared, but not shown."""
    before, after = ({} if node is None else shown_values(node) for node in (first, second))
    sides = {path: (before.get(path), after.get(path)) for path in before | after}
    return {
        path: (old.text if old else None, new.text if new else None) for path, (old, new) in sides.items() if old != new
    }


def as_json_value(node: Node) -> object:
    node = unwrap(node)
    if isinstance(node, Items):
        return [as_json_value(item) for item in node.items]
    if isinstance(node, Entries) and (node.keys or node.extra is None):
        return {name: as_json_value(child) for name, child in children(node)}
    return inline(node) if isinstance(node, (Text, Entries)) else node
