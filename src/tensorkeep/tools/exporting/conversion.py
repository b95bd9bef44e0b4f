"""Turn a stored tree into the tree that an export writes, whatever the format.

`rename` and `trim` go by the names of tensors. A tensor's name is its key in the dict that holds it, however deep that
dict lies. A tensor in a list or tuple is named by the list's key and its position, such as `ema.0`.
"""

import fnmatch
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tensorkeep.blocks.contents import Contents, Request
from tensorkeep.blocks.parallel import in_batches
from tensorkeep.blocks.payload import WINDOW
from tensorkeep.errors import MismatchError, UnsupportedValueError
from tensorkeep.format.datafile import SAFETENSORS_DTYPES
from tensorkeep.format.tree import (
    TENSOR_KINDS,
    Array,
    Entries,
    Items,
    KeyPath,
    Node,
    arrays,
    key_text,
    new_ties,
    path_text,
    unwrap,
    with_module_metadata,
)
from tensorkeep.messages import choices
from tensorkeep.tensors.memory import dtype_name, memory_of
from tensorkeep.values.arguments import Rename, checked_rename, has_prefix, new_key, prefixes_of, renamed

_ALIASES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_EXPORTED_AS_DICTS = ("dict", "OrderedDict", "Counter", "defaultdict", "dataclass", "namedtuple", "object")
_BATCH_BYTES = 2 * WINDOW
"""The stored bytes that are read together and then cast. This bounds the memory that casting takes."""


class Conversion:
    """The `dtype`, `rename` and `trim` that the user asked for."""

    def __init__(self, dtype: Any, rename: Rename | None, trim: Mapping[str, int]) -> None:
        self.dtype = None if dtype is None else _floating_dtype(dtype)
        self.rename = checked_rename(rename)
        self.trim = trim

    @property
    def changes_tensors(self) -> bool:
        return bool(self.dtype or self.rename or self.trim)

    def new_dtype(self, name: str, dtype: str) -> str:
        is_castable = "float" in dtype and not dtype.startswith("float4")
        # An optimizer's step counter would stop counting in a short float.
        is_counter = name.rpartition(".")[2] == "step"
        if self.dtype is None or not is_castable or is_counter:
            return dtype
        return dtype_name(self.dtype)

    def trimmed_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """If several globs match the name, the first one decides. If none does, this returns None."""
        for glob, rows in self.trim.items():
            if fnmatch.fnmatchcase(name, glob):
                if not shape or not 0 < rows <= shape[0]:
                    raise MismatchError(f"{name} has the shape {shape}, so it cannot be trimmed to {rows} rows.")
                return (rows, *shape[1:])
        return None


def convert(
    contents: Contents, path: KeyPath, tree: Node, conversion: Conversion, *, all_arrays: bool = False
) -> "ConvertedContents":
    """Rename, trim and cast the tensors of `tree`, which lies at `path` in `contents`. No bytes are read yet.

    To be changed, long lists must have been unpacked. NumPy arrays and byte strings stay as they are, unless
    `all_arrays` says that the format makes tensors of them.
    """
    name = _Name("", "")
    if isinstance(unwrap(tree), Array):
        name = _Name(bare_name(path), new_key(bare_name(path), conversion.rename) or bare_name(path))
    converter = _Converter(conversion, all_arrays, {})
    converted = converter.node(tree, name)
    if converter.trimmed_ties:
        # A tied weight may have been met under one name before a glob matched another.
        converter = _Converter(conversion, all_arrays, converter.trimmed_ties)
        converted = converter.node(tree, name)
    if callable(conversion.rename) and arrays(tree) and not arrays(converted):
        raise MismatchError(f"rename drops every tensor of {contents.place}. Have it return the keys to keep.")
    _check_all_patterns_match(conversion, converter.names)
    return ConvertedContents(contents, path, converted, converter.originals)


def bare_name(path: KeyPath) -> str:
    """The name of a value that is exported by itself, and so has no key."""
    return path[-1] if path else "value"


class _Name(NamedTuple):
    """A name before and after the renaming."""

    old: str
    new: str

    def at(self, position: int) -> "_Name":
        if not self.old:
            return _Name(str(position), str(position))
        return _Name(f"{self.old}.{position}", f"{self.new}.{position}")


class _Converter:
    """Builds the converted tree in one walk."""

    def __init__(self, conversion: Conversion, all_arrays: bool, trimmed_ties: dict[int, tuple[int, ...]]) -> None:
        self.names: list[_Name] = []
        """The names of all the tensors that were met."""
        self.originals: dict[Array, Array] = {}
        """The stored array behind each array that was trimmed or cast."""
        self.trimmed_ties = trimmed_ties
        """The new shape of each tied weight that a glob has matched under any of its names."""
        self._conversion = conversion
        self._all_arrays = all_arrays
        self._ties: dict[object, int] = {}
        self._first_tie = new_ties()

    def node(self, node: Node, name: _Name) -> Node:
        node = unwrap(node)
        if isinstance(node, Array):
            return self._array(node, name)
        if isinstance(node, Items):
            return Items(node.kind, [self.node(item, name.at(at)) for at, item in enumerate(node.items)], node.extra)
        if not isinstance(node, Entries) or node.kind in ("sparse", "quantized"):
            return node
        if node.kind in ("custom", "enum"):
            # Such an instance is exported as the one value that it wraps.
            return Entries(node.kind, node.keys, [self.node(value, name) for value in node.values], node.extra)
        return self._mapping(node)

    def _mapping(self, node: Entries) -> Entries:
        new_keys: dict[str, str | None] = {}
        extra = node.extra
        if _has_renamable_keys(node):
            new_keys = _renamed_keys(node.keys, self._conversion.rename)
            extra = with_module_metadata(extra, _module_renamer(new_keys, self._conversion.rename))
        converted = Entries(node.kind, [], [], extra)
        for old, value in zip(node.keys, node.values, strict=True):
            new: Node = old
            if isinstance(old, str):
                new = new_keys.get(old, old)
                if new is None:
                    continue
            converted.keys.append(new)
            converted.values.append(self.node(value, _Name(key_text(old), key_text(new))))
        return converted

    def _array(self, old: Array, name: _Name) -> Array:
        if old.kind not in TENSOR_KINDS and not self._all_arrays:
            return old
        self.names.append(name)
        dtype = self._conversion.new_dtype(name.new, old.dtype)
        shape = self._new_shape(old, name.new)
        if (dtype, shape) == (old.dtype, old.shape):
            return old
        width = element_size(old) if dtype == old.dtype else getattr(torch, dtype).itemsize
        # Tied tensors stay tied if they are converted alike.
        tie = self._ties.setdefault((old.tie or old, dtype, shape), self._first_tie + len(self._ties))
        new = Array(dtype, shape, math.prod(shape) * width, tie=tie)
        self.originals[new] = old
        return new

    def _new_shape(self, old: Array, name: str) -> tuple[int, ...]:
        shape = self._conversion.trimmed_shape(name, old.shape)
        if old.tie is None:
            return shape or old.shape
        if shape is None:
            return self.trimmed_ties.get(old.tie, old.shape)
        self.trimmed_ties.setdefault(old.tie, shape)
        return shape


def _has_renamable_keys(node: Entries) -> bool:
    """Only a dict that holds an array itself is renamed, so `{"": "module."}` leaves the names of the parts alone."""
    # A dict subclass from another tool's file keeps its items under `__entries__`, beside its attributes.
    if node.kind not in _EXPORTED_AS_DICTS or "__entries__" in node.keys:
        return False
    return any(isinstance(value, Array) for value in node.values)


def _renamed_keys(keys: list[Node], rename: Rename) -> dict[str, str | None]:
    """The new key for each that is a string, or None if it is dropped."""
    new_keys = {key: new_key(key, rename) for key in keys if isinstance(key, str)}
    for key, uses in Counter(new_keys.values()).items():
        if key is not None and uses > 1:
            raise MismatchError(f"rename gives two tensors the name {key}.")
    return new_keys


def _module_renamer(new_keys: Mapping[str, str | None], rename: Rename) -> Callable[[str], str | None]:
    if not callable(rename):
        return lambda module: renamed(f"{module}.", rename).rstrip(".")
    # A function knows only keys, so a submodule goes where its keys went. The others stay, unless their name is taken.
    moved = {old.rpartition(".")[0]: new.rpartition(".")[0] for old, new in new_keys.items() if new}
    taken = set(moved.values())
    return lambda module: moved.get(module, None if module in taken else module)


def _check_all_patterns_match(conversion: Conversion, names: list[_Name]) -> None:
    """A glob or a prefix that has no effect is most likely a typo."""
    new_names = [name.new for name in names]
    unmatched = [glob for glob in conversion.trim if not fnmatch.filter(new_names, glob)]
    # A prefix does not count as matched by a name that it could not change, such as a position in a list.
    prefixes = prefixes_of(conversion.rename)
    renamable = [name.old for name in names if name.new == renamed(name.old, prefixes)]
    for old, new in prefixes.items():
        if old != new and not any(has_prefix(name, old) for name in renamable):
            unmatched.append(old)
    if unmatched:
        keys = choices([name.old for name in names], 6)
        raise MismatchError(f"{choices(unmatched)} in trim or rename matches no tensor. The keys are {keys}.")


def _floating_dtype(dtype: Any) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    found = vars(torch).get(_ALIASES.get(name, name))
    if not isinstance(found, torch.dtype) or not found.is_floating_point or dtype_name(found) not in SAFETENSORS_DTYPES:
        floating = [name for name in SAFETENSORS_DTYPES if "float" in name]
        raise ValueError(f"Cannot cast to {dtype!r}. Choose from: {choices(floating)}.")
    return found


class _Cast(NamedTuple):
    """Consecutive elements of a stored array, from the position `first` on, and the flat tensor that they fill."""

    array: Array
    original: Array
    first: int
    target: torch.Tensor


class ConvertedContents:
    """`originals` gives the stored array behind each changed array of `tree`. Any other array is a stored one."""

    def __init__(self, stored: Contents, path: KeyPath, tree: Node, originals: Mapping[Array, Array]) -> None:
        self.tree = tree
        self.paths = arrays(tree)
        self.place = stored.place
        self._stored = stored
        self._path = path
        self._originals = originals

    def check_size(self, array: Array) -> None:
        self._stored.check_size(self._originals.get(array, array))

    def hashes(self, array: Array) -> list[bytes] | None:
        return None if array in self._originals else self._stored.hashes(array)

    def read(self, requests: Sequence[Request]) -> None:
        direct: list[Request] = []
        casts: list[_Cast] = []
        for request in requests:
            original = self._originals.get(request.array, request.array)
            if original.dtype == request.array.dtype:
                # Trimming keeps the first rows, so a trimmed array's bytes lie where they do in the stored one.
                direct.append(Request(original, request.target, request.start, request.box))
            elif request.target:
                casts.extend(_split_cast(request, original))
        if direct:
            self._stored.read(direct)
        for batch in in_batches(casts, _stored_size, _BATCH_BYTES):
            self._read_and_cast(batch)

    def _read_and_cast(self, batch: list[_Cast]) -> None:
        requests, sources = [], []
        for cast in batch:
            source = torch.empty(len(cast.target), dtype=getattr(torch, cast.original.dtype), device="cpu")
            requests.append(Request(cast.original, memory_of(source), cast.first * source.itemsize))
            sources.append(source)
        self._stored.read(requests)
        for cast, source in zip(batch, sources, strict=True):
            cast_into(cast.target, source, f"{path_text((*self._path, *self.paths[cast.array]))} of {self.place}")


def cast_into(target: torch.Tensor, source: torch.Tensor, place: str) -> None:
    """Copy between flat tensors, with rounding only. For a value too large, torch gives infinity, NaN or the limit."""
    target.copy_(source)
    limits = torch.finfo(target.dtype)
    if limits.max >= torch.finfo(source.dtype).max and target.itemsize > 1:
        return
    if source.is_complex():
        source, target = torch.view_as_real(source), torch.view_as_real(target)
    if source.itemsize == 1:  # Torch has hardly any arithmetic for these.
        source = source.float()
    low, high = map(float, source.aminmax())
    if limits.min <= low and high <= limits.max:
        return
    source, result = source.double(), target.double()
    is_rounded = (result - source).abs() <= limits.eps / 2 * result.abs()
    is_lost = (source.abs() > limits.max) & (result != source) & ~(is_rounded & result.isfinite())
    if is_lost.any():
        raise UnsupportedValueError(
            f"{place} has the value {source[is_lost][0].item():.6g}, and the largest {dtype_name(target.dtype)} is "
            f"{limits.max:.6g}. Nothing was written. Choose a dtype with a wider range, such as bfloat16 or float32."
        )


def element_size(array: Array) -> int:
    return array.nbytes // max(1, math.prod(array.shape))


def _split_cast(request: Request, original: Array) -> Iterator[_Cast]:
    """Split a request into casts that each read at most one window of the stored array."""
    assert request.box is None, "an export reads ranges of bytes, never boxes"
    target = torch.frombuffer(request.target, dtype=getattr(torch, request.array.dtype))
    first = request.start // target.itemsize
    step = WINDOW // element_size(original)
    for at in range(0, len(target), step):
        yield _Cast(request.array, original, first + at, target[at : at + step])


def _stored_size(cast: _Cast) -> int:
    return len(cast.target) * element_size(cast.original)
