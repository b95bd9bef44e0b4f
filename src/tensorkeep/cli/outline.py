"""The indented outline of a checkpoint's contents that `tensorkeep show` prints."""

from collections.abc import Iterator

from tensorkeep.blocks.contents import Contents
from tensorkeep.cli.output import count
from tensorkeep.format.tree import (
    Array,
    Entries,
    Items,
    KeyPath,
    Node,
    State,
    children,
    is_packed,
    loaded_size,
    unwrap,
)
from tensorkeep.messages import format_size
from tensorkeep.sources.text import abridged
from tensorkeep.values.compare import inline
from tensorkeep.values.long_lists import length_of, tensor_count, unpack

MAX_TEXT = 70
_MAX_CHILDREN = 24


def outline_rows(contents: Contents, path: KeyPath, tree: Node, everything: bool) -> list[list[str]]:
    """The name, the size and a description of each value in `tree`, which lies at `path`."""
    if path:
        return list(_node_rows(contents, path[-1], tree, 0, everything))
    rows = list(_child_rows(contents, *_shown_of(contents, tree, everything), 0, everything))
    if not rows:  # The checkpoint is a single value, or an empty container.
        rows = list(_node_rows(contents, "value", tree, 0, everything))
    return rows


def _shown_of(contents: Contents, node: Node, everything: bool) -> tuple[Node, int]:
    """The node, and how many children it was spared: of a packed list, only those that may be printed are unpacked."""
    node = unwrap(node)
    if not is_packed(node):
        return node, 0
    length = length_of(node)
    needed = length if everything else min(length, MAX_TEXT)
    return unpack(node, contents, range(needed)), length - needed


def _node_rows(contents: Contents, name: str, node: Node, depth: int, everything: bool) -> Iterator[list[str]]:
    """Yield a row for the node, and then rows for what it contains."""
    label = "  " * depth + name
    inner, spared = _shown_of(contents, node, everything)
    if isinstance(inner, Array):
        tied = ", tied" if inner.tie else ""
        yield [label, format_size(inner.nbytes), f"{inner.dtype} {inner.shape}{tied}"]
        return
    tensors = tensor_count(node)
    text = None if tensors else inline(inner)
    if text is not None:
        yield [label, "", abridged(text, None if everything else MAX_TEXT)]
        return
    assert isinstance(inner, (Entries, Items))
    size = format_size(loaded_size(node)) if tensors else ""
    kind = _kind_of(node, inner)
    yield [label, size, f"{kind}, {count(tensors, 'tensor')}" if tensors else kind]
    yield from _child_rows(contents, inner, spared, depth + 1, everything)


def _kind_of(node: Node, inner: Entries | Items) -> str:
    if isinstance(node, State):
        return node.kind
    if isinstance(inner.extra, str):
        return inner.extra
    return inner.kind


def _child_rows(contents: Contents, node: Node, spared: int, depth: int, everything: bool) -> Iterator[list[str]]:
    named = list(children(node))
    shown = named if everything else named[: _max_children([child for _, child in named], depth)]
    for name, child in shown:
        yield from _node_rows(contents, name, child, depth, everything)
    if len(shown) < len(named):
        yield ["  " * depth + "...", "", f"{len(named) + spared - len(shown):,} more; --all shows them"]


def _max_children(nodes: list[Node], depth: int) -> int:
    """Many dicts deep in the tree tend to be alike, as an optimizer's state for each parameter is. A few will do."""
    if depth > 1 and len(nodes) > 6 and any(isinstance(unwrap(node), Entries) for node in nodes):
        return 3
    return _MAX_CHILDREN
