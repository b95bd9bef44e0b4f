"""Export to safetensors, a window at a time."""

import itertools
import math
from collections.abc import Callable, Iterator

import msgspec
import torch

from tensorkeep.blocks.contents import Progress, StoredBytes
from tensorkeep.blocks.datafile import SAFETENSORS_DTYPES, HeaderEntry, alignment, frame_header, header_entry
from tensorkeep.blocks.payload import windows
from tensorkeep.blocks.tree import Array, Node, Path, children, is_state_dict, path_text, unwrap, walk
from tensorkeep.errors import CheckpointError, UnsupportedValueError, choices, warn
from tensorkeep.sources.exporting.conversion import Conversion
from tensorkeep.sources.opened import Opened
from tensorkeep.storage.failures import put_file
from tensorkeep.storage.interface import Chunk, Storage
from tensorkeep.storage.locations import open_parent, open_storage
from tensorkeep.values.config import read_json_object
from tensorkeep.values.keys import renamed
from tensorkeep.values.memory import memory_of

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def write_safetensors(
    opened: Opened,
    part: str | None,
    conversion: Conversion,
    out: str,
    *,
    is_folder: bool,
    shard_size: int | None,
    progress: Progress,
) -> None:
    stored = _flat_tensors(opened, *(opened.part(part) if part else _weights_in(opened)))
    names = [renamed(name, conversion.rename) for name in stored]
    conversion.check_keys(list(stored), names)
    tensors = {
        name: (array, conversion.converted(name, array)) for name, array in zip(names, stored.values(), strict=True)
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

        put_file(storage, file, chunks, len(header) + offsets[-1])

    if shard_size:
        _write_shards(out, shard_size, {name: new.nbytes for name, (_, new) in tensors.items()}, write)
        return
    storage, file = (open_storage(out), _WEIGHTS) if is_folder else open_parent(out)
    stale = [_INDEX, *_indexed_files(storage, set(storage.names("")))] if file == _WEIGHTS else []
    write(storage, file, names)
    for name in stale:
        if name != file:
            storage.delete(name)


def _indexed_files(storage: Storage, present: set[str]) -> set[str]:
    """The shards of an earlier export, which this one replaces."""
    homes = read_json_object(storage.read(_INDEX), _INDEX).get("weight_map", {}) if _INDEX in present else {}
    return {file for file in present.intersection(map(str, homes.values())) if file.endswith(".safetensors")}


def _write_shards(
    out: str, shard_size: int, sizes: dict[str, int], write: Callable[[Storage, str, list[str]], None]
) -> None:
    """No shard takes the name of one that exists, so the index is what switches from the old set to the new."""
    storage, shards, filled = open_storage(out), [list[str]()], 0
    for name, size in sizes.items():
        if shards[-1] and filled + size > shard_size:
            shards, filled = [*shards, []], 0
        shards[-1].append(name)
        filled += size
    present = set(storage.names(""))
    stale = _indexed_files(storage, present)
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
    put_file(storage, _INDEX, lambda: [index], len(index))
    # Readers prefer a single file to an index, so the one that this export replaces must go too.
    for file in (_WEIGHTS, *stale):
        storage.delete(file)


def _weights_in(opened: Opened) -> tuple[Path, Node]:
    """The one state dict, or the one that is called so."""
    found = [(path, node) for path, node in walk(opened.tree) if len(path) < 3 and is_state_dict(node)]
    usual = [(path, node) for path, node in found if path in ((), ("model",), ("state_dict",))]
    if usual or len(found) == 1:
        return (usual or found)[0]
    parts = ["/".join(path) for path, _ in found] or opened.parts
    raise CheckpointError(f"Say which part of {opened.source} to export: {choices(parts)}.")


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
        warn(f"safetensors holds only tensors, so these are left out: {choices(dropped, 6)}.")
    return tensors


def _converted_bytes(opened: Opened, old: Array, new: Array, progress: Progress) -> Iterator[Chunk]:
    kept = old.nbytes * math.prod(new.shape) // max(1, math.prod(old.shape))
    for window in windows(StoredBytes(opened.contents, old), 0, kept):
        progress(len(window))
        if new.dtype != old.dtype:
            window = memory_of(torch.frombuffer(window, dtype=getattr(torch, old.dtype)).to(getattr(torch, new.dtype)))
        yield window
