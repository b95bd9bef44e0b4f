"""Long sequences of like items, such as a replay buffer, as a few columns.

A million transitions would otherwise be millions of nodes. An array that stands in several items (one step's
`next_state` is the following one's `state`) is stored once, and is one object again.
"""

import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from tensorkeep.values.classes import Opaque, describe_class, fields_of

MIN_ROWS, MAX_ROWS = 1000, 1 << 28
_MAX_WIDTH, _MAX_DEPTH, _MAX_KINDS = 64, 6, 255
_MAX_ITEM_BYTES = 1 << 16
_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}

Column = dict[str, Any]


class _IrregularError(Exception):
    """The items are better stored one by one."""


def pack(items: Sequence[Any], is_plain: Callable[[type], bool]) -> dict[str, Any] | None:
    """`is_plain` says whether instances of a class may be stored as their fields."""
    if not MIN_ROWS <= len(items) <= MAX_ROWS:
        return None
    packer = _Packer(is_plain)
    try:
        column = packer.column(list(items), 0)
        return {"count": len(items), "column": column, "pools": packer.pools()}
    except (_IrregularError, OverflowError):
        return None


class _Packer:
    def __init__(self, is_plain: Callable[[type], bool]) -> None:
        self._is_plain = is_plain
        self._pooled: list[tuple[Column, list[Any]]] = []

    def column(self, items: list[Any], depth: int) -> Column:
        if depth > _MAX_DEPTH:
            raise _IrregularError
        if mixed := self._split(items, type, depth):
            return mixed
        first, cls = items[0], type(items[0])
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
            return self._split(items, len, depth) or self._join(cls.__name__, range(len(first)), items, depth)
        if cls is dict:
            return self._split(items, tuple, depth) or self._join("dict", _names(first), items, depth)
        if cls is Opaque:
            return self._split(items, attrgetter("_kind", "name"), depth) or self._opaque(items, depth)
        described = describe_class(cls) if self._is_plain(cls) else None
        if described is None:
            raise _IrregularError
        kind, name = described
        if kind == "namedtuple":
            return self._join(kind, range(len(first)), items, depth) | {"class": name, "names": tuple(first._fields)}
        states = [fields_of(item, kind) for item in items]
        return {"of": "instance", "kind": kind, "class": name, "fields": self.column(states, depth + 1)}

    def pools(self) -> list[dict[str, Any]]:
        """Stack the distinct arrays by dtype and shape, and give each pooled column its positions among them."""
        everything = list(itertools.chain.from_iterable(items for _, items in self._pooled))
        identities = np.fromiter(map(id, everything), np.uint64, len(everything))
        _, firsts, which = np.unique(identities, return_index=True, return_inverse=True)
        order = np.argsort(firsts)
        distinct = [everything[at] for at in firsts[order].tolist()]
        kinds, groups = _group(distinct, _array_kind)
        position = np.empty(len(distinct), np.int64)
        position[order[np.argsort(kinds, kind="stable")]] = np.arange(len(distinct))
        rest = position[which].astype(np.uint32 if len(distinct) < 1 << 32 else np.int64)
        for column, items in self._pooled:
            column["positions"], rest = rest[: len(items)], rest[len(items) :]
        return [_stack(group) for group in groups]

    def _opaque(self, items: list[Opaque], depth: int) -> Column:
        fields = self.column([item.fields for item in items], depth + 1)
        return {"of": "instance", "kind": items[0]._kind, "class": items[0].name, "fields": fields}

    def _split(self, items: list[Any], key: Callable[[Any], Hashable], depth: int) -> Column | None:
        if len(set(map(key, items))) == 1:
            return None
        which, groups = _group(items, key)
        return {"of": "mixed", "which": which, "columns": tuple(self.column(group, depth + 1) for group in groups)}

    def _join(self, of: str, keys: Sequence[Any], items: list[Any], depth: int) -> Column:
        if len(keys) > _MAX_WIDTH:
            raise _IrregularError
        return {"of": of, "columns": {key: self.column(list(map(itemgetter(key), items)), depth + 1) for key in keys}}


def _names(mapping: dict[Any, Any]) -> list[str]:
    # 1, 1.0 and True are equal keys, so only strings can be trusted to be alike in every item.
    if any(type(key) is not str for key in mapping):
        raise _IrregularError
    return list(mapping)


_TENSOR_KIND = attrgetter("dtype", "shape", "device", "requires_grad", "layout")


def _array_kind(item: Any) -> Hashable:
    return (item.dtype, item.shape) if type(item) is np.ndarray else _TENSOR_KIND(item)


def _group(items: list[Any], key: Callable[[Any], Hashable]) -> tuple[np.ndarray, list[list[Any]]]:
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
        for at in range(0, len(group), 256):  # so that stacking takes next to no GPU memory
            stacked[at : at + 256] = torch.stack(group[at : at + 256])
    except RuntimeError:  # a dtype without kernels
        raise _IrregularError from None
    return {"stacked": stacked, "device": first.device.type}


def unpack(
    packed: dict[str, Any],
    builder: Callable[[str, str], Callable[[dict[str, Any]], Any]],
    place: Callable[[Any, str], Any],
) -> list[Any]:
    """`builder(kind, name)` makes instances from fields, and `place(tensor, device)` moves a tensor home."""
    pooled: list[Any] = []
    for pool in packed["pools"]:
        stacked = pool["stacked"]
        if isinstance(stacked, np.ndarray):
            pooled.extend(stacked if stacked.ndim > 1 else (stacked[at, ...] for at in range(len(stacked))))
        else:
            pooled += map(type(stacked).clone, place(stacked, pool["device"]))

    def rows(column: Column, count: int) -> Iterable[Any]:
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
                return map(pooled.__getitem__, column["positions"].tolist())
            case "mixed":
                which = column["which"].tolist()
                groups = [iter(rows(group, which.count(code))) for code, group in enumerate(column["columns"])]
                return map(next, map(groups.__getitem__, which))
            case "instance":
                return map(builder(column["kind"], column["class"]), rows(column["fields"], count))
        parts = [rows(part, count) for part in column["columns"].values()]
        joined = zip(*parts, strict=True) if parts else itertools.repeat((), count)
        if column["of"] in ("tuple", "list"):
            return joined if column["of"] == "tuple" else map(list, joined)
        names = column["names" if "names" in column else "columns"]
        dicts = (dict(zip(names, row, strict=True)) for row in joined)
        return dicts if column["of"] == "dict" else map(builder("namedtuple", column["class"]), dicts)

    if not 0 <= packed["count"] <= MAX_ROWS:
        raise ValueError(f"{packed['count']} items are past the limit of {MAX_ROWS:,}")
    items = list(rows(packed["column"], packed["count"]))
    if len(items) != packed["count"]:
        raise ValueError(f"its columns hold {len(items)} items of {packed['count']}")
    return items
