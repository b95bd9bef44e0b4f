"""Compare and print the small values of trees, without torch."""

from collections.abc import Iterator

from tensorkeep.format.tree import Array, Entries, Items, Node, Path, State, Text, children, unwrap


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


def small_values(node: Node, path: Path = ()) -> Iterator[tuple[Path, str]]:
    text = inline(node)
    if text is not None:
        yield path, text
    else:
        for name, child in children(node):
            yield from small_values(child, (*path, name))


def changed_values(first: Node, second: Node) -> dict[Path, tuple[str | None, str | None]]:
    """Each small value that differs, with None for the side that lacks it."""
    before = {} if first is None else dict(small_values(first))
    after = {} if second is None else dict(small_values(second))
    return {path: (before.get(path), after.get(path)) for path in before | after if before.get(path) != after.get(path)}


def as_json_value(node: Node) -> object:
    node = unwrap(node)
    if isinstance(node, Items):
        return [as_json_value(item) for item in node.items]
    if isinstance(node, Entries) and (node.keys or node.extra is None):
        return {name: as_json_value(child) for name, child in children(node)}
    return inline(node) if isinstance(node, (Text, Entries)) else node
