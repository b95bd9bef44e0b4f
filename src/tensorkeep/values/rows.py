"""Store a long sequence of similar items, such as a replay buffer, as a few columns.

A million transitions would otherwise be millions of nodes. A column holds the same field of every item, and its `of`
says what kind of values those are. Arrays and tensors lie apart from the columns, in pools: a pool stacks all those of
one dtype and shape. An array that stands in several items (one step's `next_state` is the following one's `state`) is
stored once, and comes back as one object.
"""

import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from tensorkeep.values.classes import Opaque, describe_class, fields_of

MIN_ROWS = 1000
MAX_ROWS = 1 << 28
_MAX_WIDTH = 64
_MAX_DEPTH = 6
_MAX_KINDS = 255
_MAX_ITEM_BYTES = 1 << 16
_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}

Column = dict[str, Any]
_Builder = Callable[[str, str], Callable[[dict[str, Any]], Any]]


class _IrregularError(Exception):
    """The items are better stored one by one."""


def pack(items: Sequence[Any], is_stored_by_fields: Callable[[type], bool]) -> dict[str, Any] | None:
    """The items as columns, or None if they are too few or too unlike one another.

    `is_stored_by_fields` says whether instances of a class may be stored as their fields.
    """
    if not MIN_ROWS <= len(items) <= MAX_ROWS:
        return None
    packer = _Packer(is_stored_by_fields)
    try:
        column = packer.column(list(items), 0)
        return {"count": len(items), "column": column, "pools": packer.pools()}
    except (_IrregularError, OverflowError):
        return None


class _Packer:
    def __init__(self, is_stored_by_fields: Callable[[type], bool]) -> None:
        self._is_stored_by_fields = is_stored_by_fields
        self._pooled: list[tuple[Column, list[Any]]] = []

    def column(self, items: list[Any], depth: int) -> Column:
        if depth > _MAX_DEPTH:
            raise _IrregularError
        if _differ_in(type, items):
            return self._mixed(items, type, depth)
        first = items[0]
        cls = type(first)
        torch = sys.modules.get("torch")
        if first is None:
            return {"of": "none"}
        if cls in _NUMBERS:
            return {"of": "number", "values": np.array(items, _NUMBERS[cls])}
        if issubclass(cls, np.generic) and first.dtype.kind in "biufc":
            return {"of": "scalar", "values": np.array(items, cls)}
        if cls is str:
            codes: dict[str, int] = {}
            which = np.array([codes.setdefault(item, len(codes)) for item in items], np.uint32)
            return {"of": "text", "texts": tuple(codes), "which": which}
        if cls is np.ndarray or (torch and cls is torch.Tensor):
            column = {"of": "pooled"}
            self._pooled.append((column, items))
            return column
        if cls in (tuple, list):
            if _differ_in(len, items):
                return self._mixed(items, len, depth)
            return self._by_field(cls.__name__, range(len(first)), items, depth)
        if cls is dict:
            if _differ_in(tuple, items):  # The tuple of a dict is its keys, in order.
                return self._mixed(items, tuple, depth)
            return self._by_field("dict", _names(first), items, depth)
        if cls is Opaque:
            return self._opaque(items, depth)
        return self._instances(items, depth)

    def pools(self) -> list[dict[str, Any]]:
        """Stack the distinct arrays by dtype and shape, and give each pooled column its positions among them."""
        everything = list(itertools.chain.from_iterable(items for _, items in self._pooled))

        # `unique` numbers the distinct arrays by address. `by_appearance` lists those numbers in the items' order.
        addresses = np.fromiter(map(id, everything), np.uint64, len(everything))
        _, first_seen, numbers = np.unique(addresses, return_index=True, return_inverse=True)
        by_appearance = np.argsort(first_seen)
        distinct = [everything[at] for at in first_seen[by_appearance].tolist()]

        # An array's position counts through all the pools, one after the other.
        pool_numbers, groups = _group(distinct, _array_kind)
        by_pool = by_appearance[np.argsort(pool_numbers, kind="stable")]
        position_of = np.empty(len(distinct), np.int64)
        position_of[by_pool] = np.arange(len(distinct))
        positions = position_of[numbers].astype(np.uint32 if len(distinct) < 1 << 32 else np.int64)

        for column, items in self._pooled:
            column["positions"] = positions[: len(items)]
            positions = positions[len(items) :]
        return [_stack(group) for group in groups]

    def _instances(self, items: list[Any], depth: int) -> Column:
        first = items[0]
        described = describe_class(type(first)) if self._is_stored_by_fields(type(first)) else None
        if described is None:
            raise _IrregularError
        kind, name = described
        if kind == "namedtuple":
            column = self._by_field(kind, range(len(first)), items, depth)
            return column | {"class": name, "names": tuple(first._fields)}
        states = [fields_of(item, kind) for item in items]
        return {"of": "instance", "kind": kind, "class": name, "fields": self.column(states, depth + 1)}

    def _opaque(self, items: list[Opaque], depth: int) -> Column:
        stored_class = attrgetter("_kind", "name")
        if _differ_in(stored_class, items):
            return self._mixed(items, stored_class, depth)
        fields = self.column([item.fields for item in items], depth + 1)
        return {"of": "instance", "kind": items[0]._kind, "class": items[0].name, "fields": fields}

    def _mixed(self, items: list[Any], key: Callable[[Any], Hashable], depth: int) -> Column:
        """A column for each group of items with the same `key`, and a record of which group each item is in."""
        which, groups = _group(items, key)
        return {"of": "mixed", "which": which, "columns": tuple(self.column(group, depth + 1) for group in groups)}

    def _by_field(self, of: str, keys: Sequence[Any], items: list[Any], depth: int) -> Column:
        """A column for each key or position of the items, which all have the same ones."""
        if len(keys) > _MAX_WIDTH:
            raise _IrregularError
        columns = {}
        for key in keys:
            values = list(map(itemgetter(key), items))
            columns[key] = self.column(values, depth + 1)
        return {"of": of, "columns": columns}


def _differ_in(key: Callable[[Any], Hashable], items: list[Any]) -> bool:
    return len(set(map(key, items))) > 1


def _names(mapping: dict[Any, Any]) -> list[str]:
    # 1, 1.0 and True are equal keys, so only strings can be trusted to be alike in every item.
    if any(type(key) is not str for key in mapping):
        raise _IrregularError
    return list(mapping)


_TENSOR_KIND = attrgetter("dtype", "shape", "device", "requires_grad", "layout")


def _array_kind(item: Any) -> Hashable:
    return (item.dtype, item.shape) if type(item) is np.ndarray else _TENSOR_KIND(item)


def _group(items: list[Any], key: Callable[[Any], Hashable]) -> tuple[np.ndarray, list[list[Any]]]:
    """Group the items by `key`. Returns the number of each item's group, and the groups."""
    codes: dict[Hashable, int] = {}
    which = [codes.setdefault(kind, len(codes)) for kind in map(key, items)]
    if len(codes) > _MAX_KINDS:
        raise _IrregularError
    groups: list[list[Any]] = [[] for _ in codes]
    for code, item in zip(which, items, strict=True):
        groups[code].append(item)
    return np.array(which, np.uint8), groups


def _stack(group: list[Any]) -> dict[str, Any]:
    first = group[0]
    if type(first) is np.ndarray:
        if first.dtype.kind not in "biufc" or first.nbytes > _MAX_ITEM_BYTES:
            raise _IrregularError
        return {"stacked": np.array(group, first.dtype)}
    import torch

    if first.layout != torch.strided or first.requires_grad or first.is_quantized or first.is_meta:
        raise _IrregularError
    if first.nbytes > _MAX_ITEM_BYTES:
        raise _IrregularError
    stacked = torch.empty((len(group), *first.shape), dtype=first.dtype, device="cpu")
    try:
        for at in range(0, len(group), 256):  # In small steps, stacking takes next to no GPU memory.
            stacked[at : at + 256] = torch.stack(group[at : at + 256])
    except RuntimeError:  # Torch cannot stack every dtype.
        raise _IrregularError from None
    return {"stacked": stacked, "device": first.device.type}


def unpack(packed: dict[str, Any], builder: _Builder, place: Callable[[Any, str], Any]) -> list[Any]:
    """The items that `pack` was given.

    `builder(kind, name)` gives a function that makes an instance from its fields. `place(tensor, device)` moves a
    tensor that was saved from that kind of device to where it is wanted.
    """
    unpacker = _Unpacker(_unstack(packed["pools"], place), builder)
    count = packed["count"]
    if not 0 <= count <= MAX_ROWS:
        raise ValueError(f"{count} items are past the limit of {MAX_ROWS:,}")
    items = list(unpacker.values(packed["column"], count))
    if len(items) != count:
        raise ValueError(f"its columns hold {len(items)} items of {count}")
    return items


def _unstack(pools: list[dict[str, Any]], place: Callable[[Any, str], Any]) -> list[Any]:
    """The arrays and tensors of all the pools, in one list."""
    pooled: list[Any] = []
    for pool in pools:
        stacked = pool["stacked"]
        if not isinstance(stacked, np.ndarray):
            pooled.extend(map(type(stacked).clone, place(stacked, pool["device"])))
        elif stacked.ndim > 1:
            pooled.extend(stacked)
        else:
            # Iterating would give NumPy scalars, where arrays without dimensions were saved.
            pooled.extend(stacked[at, ...] for at in range(len(stacked)))
    return pooled


class _Unpacker:
    """Works with `map` and `zip`, so that few lines of Python run for each of a million items."""

    def __init__(self, pooled: list[Any], builder: _Builder) -> None:
        self._pooled = pooled
        self._builder = builder

    def values(self, column: Column, count: int) -> Iterable[Any]:
        match column["of"]:
            case "none":
                return itertools.repeat(None, count)
            case "number":
                return column["values"].tolist()  # type: ignore[no-any-return]
            case "scalar":
                return column["values"]  # type: ignore[no-any-return]
            case "text":
                return map(column["texts"].__getitem__, column["which"].tolist())
            case "pooled":
                return map(self._pooled.__getitem__, column["positions"].tolist())
            case "mixed":
                return self._mixed(column)
            case "instance":
                build = self._builder(column["kind"], column["class"])
                return map(build, self.values(column["fields"], count))
            case "tuple":
                return self._tuples(column, count)
            case "list":
                return map(list, self._tuples(column, count))
            case "dict":
                return self._dicts(column["columns"], column, count)
            case _:
                build = self._builder("namedtuple", column["class"])
                return map(build, self._dicts(column["names"], column, count))

    def _mixed(self, column: Column) -> Iterable[Any]:
        """Each item is the next value of the group that `which` names for it."""
        which = column["which"].tolist()
        groups = [iter(self.values(group, which.count(number))) for number, group in enumerate(column["columns"])]
        return map(next, map(groups.__getitem__, which))

    def _tuples(self, column: Column, count: int) -> Iterable[tuple[Any, ...]]:
        fields = [self.values(field, count) for field in column["columns"].values()]
        if not fields:
            return itertools.repeat((), count)
        return zip(*fields, strict=True)

    def _dicts(self, names: Iterable[str], column: Column, count: int) -> Iterable[dict[str, Any]]:
        return (dict(zip(names, row, strict=True)) for row in self._tuples(column, count))
