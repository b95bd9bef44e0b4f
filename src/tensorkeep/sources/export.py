"""`export`: write a checkpoint for other tools to read."""

import fnmatch
import itertools
import math
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import torch

from tensorkeep.blocks.contents import Progress, StoredBytes
from tensorkeep.blocks.datafile import SAFETENSORS_DTYPES, HeaderEntry, alignment, frame_header, header_entry
from tensorkeep.blocks.payload import WINDOW, windows
from tensorkeep.blocks.tree import Array, Entries, Node, Path, children, fields, path_text, unwrap, walk
from tensorkeep.errors import CheckpointError, MismatchError, UnsupportedValueError, choices
from tensorkeep.sources.checkpoint import Source, target_of
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.resolve import read_source
from tensorkeep.storage.failures import write_error
from tensorkeep.storage.interface import Chunk, Chunks, Storage
from tensorkeep.storage.locations import Location, open_parent, open_storage, stat_of
from tensorkeep.values.config import Config, read_json_object
from tensorkeep.values.decode import Decoder
from tensorkeep.values.keys import renamed
from tensorkeep.values.memory import dtype_name, memory_of

_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar")
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ALIASES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def export(
    source: Source,
    out: Location,
    *,
    part: str | None = None,
    dtype: torch.dtype | str | None = None,
    rename: Mapping[str, str] | None = None,
    trim: Mapping[str, int] | None = None,
    max_shard_size: int | str | None = None,
) -> None:
    """Write plain safetensors or a `torch.save` file, atomically, so that `out` may be the source.

    `out` ends in `.safetensors`; in `.pt`, `.pth`, `.ckpt`, `.bin` or `.tar`; or is a folder, which gets
    `model.safetensors`, or shards and their index. `dtype` casts floating tensors, `rename` maps key prefixes, and
    `trim` keeps the first rows of the tensors whose new names match a glob.

        tensorkeep.export("runs/gpt2@best", "release/model.safetensors", part="model", dtype="bfloat16")
    """
    Export(out, part, dtype, rename or {}, trim or {}, max_shard_size).run(source, lambda _: None)


class Export:
    def __init__(
        self,
        out: Location,
        part: str | None,
        dtype: Any,
        rename: Mapping[str, str],
        trim: Mapping[str, int],
        max_shard_size: int | str | None,
    ) -> None:
        self.out, self.part, self.rename, self.trim = os.fspath(out), part, rename, trim
        self.dtype = None if dtype is None else _floating_dtype(dtype)
        self.shard_size = None if max_shard_size is None else _byte_count(max_shard_size)
        stat = stat_of(self.out)
        self.is_folder = bool(stat and stat.is_folder) or self.out.endswith("/") or not os.path.splitext(self.out)[1]
        if not self.is_folder and (self.shard_size or not self.out.endswith((".safetensors", *_TORCH_SUFFIXES))):
            wanted = (
                "a folder, for shards"
                if self.shard_size
                else f"a folder, or a file ending in {', '.join(('.safetensors', *_TORCH_SUFFIXES))}"
            )
            raise ValueError(f"Cannot export to {self.out}. Name {wanted}.")

    def run(self, source: Source, progress: Progress) -> None:
        to_torch = not self.is_folder and self.out.endswith(_TORCH_SUFFIXES)
        read_source(
            target_of(source), lambda opened: (self._to_torch if to_torch else self._to_safetensors)(opened, progress)
        )

    def _converted(self, name: str, array: Array) -> Array:
        shape, dtype = array.shape, array.dtype
        for rows in [rows for glob, rows in self.trim.items() if fnmatch.fnmatchcase(name, glob)][:1]:
            if not shape or not 0 < rows <= shape[0]:
                raise MismatchError(f"{name} has the shape {shape}, so it cannot be trimmed to {rows} rows.")
            shape = (rows, *shape[1:])
        width = array.nbytes // max(1, math.prod(array.shape))
        if self.dtype and "float" in dtype and not dtype.startswith("float4"):
            dtype, width = dtype_name(self.dtype), self.dtype.itemsize
        return Array(dtype, shape, math.prod(shape) * width)

    def _check_options(self, before: list[str], after: list[str]) -> None:
        if len(set(after)) < len(set(before)):
            raise MismatchError(
                f"rename gives two tensors the name {next(name for name in after if after.count(name) > 1)}."
            )
        idle = [glob for glob in self.trim if not fnmatch.filter(after, glob)]
        idle += [
            old
            for old, new in self.rename.items()
            if old != new and all(renamed(name, {old: new}) == name for name in before)
        ]
        if idle:
            raise MismatchError(
                f"{choices(idle)} in trim or rename matches no tensor. The keys are {choices(before, 6)}."
            )

    def _to_safetensors(self, opened: Opened, progress: Progress) -> None:
        stored = _flat_tensors(opened, *(opened.part(self.part) if self.part else _weights_in(opened)))
        names = [renamed(name, self.rename) for name in stored]
        self._check_options(list(stored), names)
        tensors = {
            name: (array, self._converted(name, array)) for name, array in zip(names, stored.values(), strict=True)
        }

        def write(storage: Storage, file: str, keys: list[str]) -> None:
            keys = sorted(keys, key=lambda key: -alignment(tensors[key][1]))
            offsets = list(itertools.accumulate((tensors[key][1].nbytes for key in keys), initial=0))
            entries: dict[str, HeaderEntry] = {
                key: header_entry(tensors[key][1], at) for key, at in zip(keys, offsets, strict=False)
            }
            header = frame_header(msgspec.json.encode({"__metadata__": {"format": "pt"}, **entries}))

            def chunks() -> Iterator[Chunk]:
                yield header
                for key in keys:
                    yield from _converted_bytes(opened, *tensors[key], progress)

            self._put(storage, file, chunks, len(header) + offsets[-1])

        if self.shard_size:
            self._write_shards({name: new.nbytes for name, (_, new) in tensors.items()}, write)
        else:
            write(*((open_storage(self.out), _WEIGHTS) if self.is_folder else open_parent(self.out)), names)

    def _write_shards(self, sizes: dict[str, int], write: Callable[[Storage, str, list[str]], None]) -> None:
        """No shard takes the name of one that exists, so the index is what switches from the old set to the new."""
        storage, shards, filled = open_storage(self.out), [list[str]()], 0
        for name, size in sizes.items():
            if shards[-1] and filled + size > (self.shard_size or 0):
                shards, filled = [*shards, []], 0
            shards[-1].append(name)
            filled += size
        present = set(storage.names(""))
        old = read_json_object(storage.read(_INDEX), _INDEX).get("weight_map", {}).values() if _INDEX in present else ()
        for mark in itertools.count():
            files = [f"model{mark or ''}-{n:05d}-of-{len(shards):05d}.safetensors" for n in range(1, len(shards) + 1)]
            if present.isdisjoint(files):
                break
        for file, keys in zip(files, shards, strict=True):
            write(storage, file, keys)
        homes = {key: file for file, keys in zip(files, shards, strict=True) for key in keys}
        index = msgspec.json.format(
            msgspec.json.encode({"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes})
        )
        self._put(storage, _INDEX, lambda: [index], len(index))
        # Readers prefer a single file to an index, so the one that this export replaces must go too.
        for file in present.intersection([_WEIGHTS, *(file for file in old if str(file).endswith(".safetensors"))]):
            storage.delete(file)

    def _to_torch(self, opened: Opened, progress: Progress) -> None:
        decoder = _PlainDecoder(opened, self)
        value = decoder.load(opened.part(self.part)[1] if self.part else opened.tree)
        self._check_options(decoder.before, decoder.after if self.trim else decoder.before)
        storage, name = open_parent(self.out)
        with tempfile.TemporaryFile(dir=storage.identity if os.path.isdir(storage.identity) else None) as spool:
            torch.save(value, spool)
            size = spool.tell()

            def chunks() -> Iterator[Chunk]:
                spool.seek(0)
                return iter(lambda: spool.read(WINDOW), b"")

            self._put(storage, name, chunks, size)
        progress(opened.nbytes)

    def _put(self, storage: Storage, name: str, chunks: Chunks, size: int) -> None:
        try:
            storage.put(name, chunks, overwrite=True)
        except OSError as error:
            if isinstance(error, CheckpointError):
                raise
            raise write_error(error, storage, self.out, size) from error


class _PlainDecoder(Decoder):
    """Gives values that `torch.load` can read without tensorkeep or the user's classes."""

    def __init__(self, opened: Opened, export: Export) -> None:
        super().__init__(opened.contents)
        self._export = export
        self._converted: dict[object, torch.Tensor] = {}
        self.before: list[str] = []
        self.after: list[str] = []

    def builder(self, kind: str, name: str, node: Node) -> Callable[[dict[str, Any]], Any]:
        return lambda found: (
            name
            if kind == "reference"
            else found["value"]
            if kind in ("enum", "custom")
            else found.get("__entries__", found)
        )

    def value(self, node: Node) -> Any:
        value = super().value(node)
        if isinstance(value, Config):
            return dict(vars(value))
        if isinstance(value, torch.Tensor) and isinstance(node, Array):
            return value
        if (
            isinstance(node, Entries)
            and isinstance(value, dict)
            and any(isinstance(child, Array) for child in node.values)
        ):
            self._convert(value, node)
        return value

    def _convert(self, state: Any, node: Entries) -> None:
        items, rename = list(state.items()), self._export.rename
        state.clear()
        for (key, item), child in zip(items, node.values, strict=True):
            name = renamed(key, rename) if isinstance(key, str) else key
            if name in state:
                raise MismatchError(f"rename gives two tensors the name {name}.")
            if isinstance(child, Array) and isinstance(item, torch.Tensor):
                self.before.append(str(key))
                self.after.append(str(name))
                new = self._export._converted(str(name), child)
                # An optimizer's step counter would stop counting in a short float.
                if (new.dtype, new.shape) != (child.dtype, child.shape) and key != "step":
                    self.flush()
                    rows = item.detach()[: new.shape[0]] if new.shape else item.detach()
                    item = self._converted.setdefault(
                        (child.tie or child, new.shape), rows.to(getattr(torch, new.dtype), copy=True)
                    )
            state[name] = item
        if hasattr(state, "_metadata"):
            state._metadata = {
                renamed(f"{prefix}.", rename).rstrip("."): meta for prefix, meta in state._metadata.items()
            }


def _weights_in(opened: Opened) -> tuple[Path, Node]:
    """The one state dict, or the one that is called so."""
    found = [(path, node) for path, node in walk(opened.tree) if len(path) < 3 and _is_state_dict(node)]
    usual = [(path, node) for path, node in found if path in ((), ("model",), ("state_dict",))]
    if usual or len(found) == 1:
        return (usual or found)[0]
    parts = ["/".join(path) for path, _ in found] or opened.parts
    raise CheckpointError(f"Say which part of {opened.source} to export: {choices(parts)}.")


def _is_state_dict(node: Node) -> bool:
    values = fields(node).values()
    return 2 * sum(isinstance(value, Array) for value in values) > len(values)


def _flat_tensors(opened: Opened, path: Path, node: Node) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    dropped = []
    for inner, child in walk(node):
        name, child = ".".join(inner) or (path or ("value",))[-1], unwrap(child)
        unfit = (
            child.dtype not in SAFETENSORS_DTYPES
            if isinstance(child, Array)
            else getattr(child, "kind", "") in ("sparse", "quantized")
        )
        if unfit or (isinstance(child, Array) and name in (*tensors, "__metadata__")):
            cause = f"is {getattr(child, 'dtype', getattr(child, 'kind', ''))}" if unfit else "has a name that is taken"
            raise UnsupportedValueError(
                f"{path_text((*path, *inner))} of {opened.source} {cause}, which safetensors cannot hold. "
                "Export to a .pt file."
            )
        if isinstance(child, Array):
            tensors[name] = child
        elif next(children(child), None) is None:
            dropped.append(name)
    if dropped:
        warnings.warn(f"safetensors holds only tensors, so these are left out: {choices(dropped, 6)}.", stacklevel=2)
    return tensors


def _converted_bytes(opened: Opened, old: Array, new: Array, progress: Progress) -> Iterator[Chunk]:
    kept = old.nbytes * math.prod(new.shape) // max(1, math.prod(old.shape))
    for window in windows(StoredBytes(opened.contents, old), 0, kept):
        progress(len(window))
        if new.dtype != old.dtype:
            window = memory_of(torch.frombuffer(window, dtype=getattr(torch, old.dtype)).to(getattr(torch, new.dtype)))
        yield window


def _floating_dtype(dtype: Any) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    found = vars(torch).get(_ALIASES.get(name, name))
    if not isinstance(found, torch.dtype) or not found.is_floating_point or dtype_name(found) not in SAFETENSORS_DTYPES:
        raise ValueError(
            f"Cannot cast to {dtype!r}. Choose from: {choices(name for name in SAFETENSORS_DTYPES if 'float' in name)}."
        )
    return found


def _byte_count(size: int | str) -> int:
    match = re.fullmatch(r"(?i)\s*([0-9]+\.?[0-9]*)\s*(?:([kmgt])(i?))?b?\s*", str(size))
    count = match and float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower())
    if not count:
        raise ValueError(f"{size!r} is no shard size. Write '5GB', '500MB' or a number of bytes.")
    return int(count)
