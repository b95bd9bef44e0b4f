"""See a list that is packed into columns as the tree that it would have had otherwise.

Only the columns are read. Its tensors become `Row`s, which are read from their pools when they are wanted.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

from tensorkeep.blocks.contents import Contents
from tensorkeep.errors import DamagedError
from tensorkeep.format.tree import (
    Entries,
    Items,
    Node,
    Row,
    Text,
    arrays,
    children,
    is_packed,
    new_ties,
    replaced,
    unwrap,
    walk,
)

_Item = Callable[[int], Node]
"""Gives the node at a position in a column."""


def unpacked(tree: Node, contents: Contents) -> Node:
    return replaced(tree, unpacked_lists(tree, contents))


def unpacked_lists(tree: Node, contents: Contents) -> dict[Node, Node]:
    """The plain node for each packed one in the tree."""
    return {node: unpack(node, contents) for node in _packed_in(tree)}


def length_of(packed: Node) -> int:
    count = dict(children(packed)).get("count")
    return count if isinstance(count, int) else 0


def tensor_count(tree: Node) -> int:
    """The tensors and arrays that the tree has when it is unpacked. Nothing is read."""
    count = len(arrays(tree))
    for packed in _packed_in(tree):
        inside = arrays(packed)
        count += sum(math.prod(array.shape) for array, path in inside.items() if path[-1] == "positions") - len(inside)
    return count


def unpack(packed: Any, contents: Contents, positions: Iterable[int] | None = None) -> Items:
    """The list with the items at `positions`, or with all."""
    from tensorkeep.values.rows import MAX_ROWS  # This imports NumPy, which `ls` can do without.

    try:
        stored = _parts_of(packed)
        if stored["count"] > MAX_ROWS:
            raise ValueError(f"{stored['count']} items are past the limit of {MAX_ROWS:,}")
        item = _Columns(contents, stored["pools"].items).items(stored["column"])
        kind, max_length = packed.extra.items
        return Items(kind, list(map(item, range(stored["count"]) if positions is None else positions)), max_length)
    except DamagedError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise DamagedError(f"{contents.place} has a malformed list: {type(error).__name__}: {error}") from error


def _packed_in(tree: Node) -> list[Node]:
    return [inner for _, node in walk(tree) if is_packed(inner := unwrap(node))]


def _parts_of(node: Node) -> dict[str, Any]:
    return dict(children(node))


class _Columns:
    def __init__(self, contents: Contents, pools: list[Node]) -> None:
        from tensorkeep.values.decode import Decoder

        self._read = Decoder(contents).load
        self._pools = list(map(_parts_of, pools))
        for pool in self._pools:
            contents.check_size(pool["stacked"])
        self._starts = [0, *itertools.accumulate(pool["stacked"].shape[0] for pool in self._pools)]
        self._first_tie = new_ties()
        self._first_rows: dict[int, Row] = {}

    def items(self, node: Node) -> _Item:
        from tensorkeep.values import atoms

        column = _parts_of(node)
        match column["of"]:
            case "none":
                return lambda at: None
            case "number":
                numbers = self._read(column["values"])
                return lambda at: n if math.isfinite(n := numbers.item(at)) else Text("float", atoms.float_text(n))
            case "scalar":
                scalars = self._read(column["values"])
                return lambda at: atoms.numpy_scalar_text(scalars[at])
            case "text":
                which, texts = self._read(column["which"]), list[Node](column["texts"].items)
                return lambda at: texts[int(which[at])]
            case "pooled":
                positions = self._read(column["positions"])
                return lambda at: self._row(positions.item(at))
            case "mixed":
                return self._mixed(self._read(column["which"]), list(map(self.items, column["columns"].items)))
            case "instance":
                state: Any = self.items(column["fields"])
                return lambda at: Entries(column["kind"], (own := state(at)).keys, own.values, column["class"])
        kind, members = column["of"], list(map(self.items, column["columns"].values))
        if kind in ("tuple", "list"):
            return lambda at: Items(kind, [member(at) for member in members])
        keys = column["columns"].keys if kind == "dict" else column["names"].items
        return lambda at: Entries(kind, keys, [member(at) for member in members], column.get("class"))

    def _mixed(self, which: Any, groups: list[_Item]) -> _Item:
        import numpy as np

        within_group = np.zeros(len(which), np.int64)
        for number in range(len(groups)):
            members = np.flatnonzero(which == number)
            within_group[members] = np.arange(len(members))
        return lambda at: groups[int(which[at])](within_group.item(at))

    def _row(self, position: int) -> Row:
        number = bisect.bisect_right(self._starts, position) - 1
        stack, device = self._pools[number]["stacked"], self._pools[number].get("device", "cpu")
        at, nbytes = position - self._starts[number], stack.nbytes // stack.shape[0]
        row = Row(stack.dtype, stack.shape[1:], nbytes, stack.kind, device=device, stack=stack, at=at)
        first = self._first_rows.setdefault(position, row)
        if first is not row:
            first.tie = row.tie = self._first_tie + position
        return row
