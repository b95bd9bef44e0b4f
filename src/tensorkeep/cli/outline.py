"""The indented outline of a checkpoint's contents that `tensorkeep show` prints."""

from collections.abc import Iterator

from tensorkeep.cli.output import count
from tensorkeep.format.tree import (
    Array,
    Entries,
    Items,
    Node,
    Path,
    State,
    arrays,
    children,
    fields,
    loaded_size,
    unwrap,
)
from tensorkeep.messages import format_size
from tensorkeep.sources.text import abridged
from tensorkeep.values.compare import inline

MAX_TEXT = 70
_MAX_CHILDREN = 24


def outline_rows(path: Path, tree: Node, everything: bool) -> list[list[str]]:
    """The name, the size and a description of each value in `tree`, which lies at `path`."""
    if path:
        return list(_node_rows(path[-1], tree, 0, everything))
    rows = list(_child_rows(tree, 0, everything))
    if not rows:  # The checkpoint is a single value, or an empty container.
        rows = list(_node_rows("value", tree, 0, everything))
    return rows


def _node_rows(name: str, node: Node, depth: int, everything: bool) -> Iterator[list[str]]:
    """Yield a row for the node, and then rows for what it contains."""
    label = "  " * depth + name
    inner = unwrap(node)
    if isinstance(inner, Array):
        tied = ", tied" if inner.tie else ""
        yield [label, format_size(inner.nbytes), f"{inner.dtype} {inner.shape}{tied}"]
        return
    text = inline(inner)
    if text is not None:
        yield [label, "", abridged(text, None if everything else MAX_TEXT)]
        return
    assert isinstance(inner, (Entries, Items))
    tensors = arrays(inner)
    size = format_size(loaded_size(inner)) if tensors else ""
    if inner.kind == "rows":
        yield [label, size, f"{fields(inner).get('count')} items"]
        return
    kind = _kind_of(node, inner)
    yield [label, size, f"{kind}, {count(len(tensors), 'tensor')}" if tensors else kind]
    yield from _child_rows(inner, depth + 1, everything)


def _kind_of(node: Node, inner: Entries | Items) -> str:
    if isinstance(node, State):
        return node.kind
    if isinstance(inner.extra, str):
        return inner.extra
    return inner.kind


def _child_rows(node: Node, depth: int, everything: bool) -> Iterator[list[str]]:
    named = list(children(node))
    shown = named if everything else named[: _max_children([child for _, child in named], depth)]
    for name, child in shown:
        yield from _node_rows(name, child, depth, everything)
    if len(shown) < len(named):
        yield ["  " * depth + "...", "", f"{len(named) - len(shown):,} more; --all shows them"]


def _max_children(nodes: list[Node], depth: int) -> int:
    """Many dicts deep in the tree tend to be alike, as an optimizer's state for each parameter is. A few will do."""
    if depth > 1 and len(nodes) > 6 and any(isinstance(unwrap(node), Entries) for node in nodes):
        return 3
    return _MAX_CHILDREN
