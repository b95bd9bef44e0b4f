"""Write a flat dict of tensors as safetensors, in one file or in shards. Only a few windows are in memory at a time."""

import contextlib
from collections.abc import Iterator

import msgspec

from tensorkeep.blocks.contents import Contents, Progress, StoredBytes
from tensorkeep.blocks.payload import windows
from tensorkeep.format.datafile import alignment, exported_entry, frame_header
from tensorkeep.format.model_folder import MODEL_FILE, MODEL_INDEX
from tensorkeep.format.tree import Array, children
from tensorkeep.storage.failures import put_file
from tensorkeep.storage.interface import Chunk, Storage
from tensorkeep.storage.locations import open_parent, open_storage
from tensorkeep.transfer.exporting.read_ahead import read_ahead
from tensorkeep.values.config import read_json_object

_Tensors = dict[str, Array]


def replaced_files(out: str, *, is_folder: bool) -> list[str]:
    """Return the paths or URLs that an export to `out` writes over or deletes, if they exist."""
    storage, file = _destination(out, is_folder)
    return [f"{storage.identity}/{name}" for name in (file, *_stale_files(storage, file))]


def write_safetensors(contents: Contents, out: str, *, is_folder: bool, progress: Progress) -> None:
    """Write one file. A `model.safetensors` also replaces the shards that an earlier export left in its folder."""
    storage, file = _destination(out, is_folder)
    stale = _stale_files(storage, file)
    _write_file(storage, file, contents, _tensors_of(contents), progress)
    for name in stale:
        if name != file:
            storage.delete(name)


def write_shards(contents: Contents, out: str, shard_size: int, progress: Progress) -> None:
    """No shard takes the name of a file that exists, so writing the index switches from the old set to the new."""
    storage = open_storage(out)
    tensors = _tensors_of(contents)
    shards = _split_into_shards(tensors, shard_size)
    present = set(storage.names(""))
    stale = _indexed_files(storage, present)

    files = dict(zip(_unused_shard_names(len(shards), present), shards, strict=True))
    try:
        for file, shard in files.items():
            _write_file(storage, file, contents, shard, progress)
    except BaseException:  # No index names these shards, so no later export would remove them.
        with contextlib.suppress(OSError):
            for file in files:
                storage.delete(file)
        raise
    weight_map = {name: file for file, shard in files.items() for name in shard}
    index = shard_index(tensors, weight_map)
    put_file(storage, MODEL_INDEX, lambda: [index], len(index))

    # Readers prefer a single file to an index, so the one that this export replaces must go too.
    for file in (MODEL_FILE, *stale):
        storage.delete(file)


def shard_names(count: int, stem: str = "model") -> list[str]:
    return [f"{stem}-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]


def shard_index(tensors: _Tensors, weight_map: dict[str, str]) -> bytes:
    """The JSON file that says which shard holds each tensor."""
    metadata = {"total_size": sum(array.nbytes for array in tensors.values())}
    return msgspec.json.format(msgspec.json.encode({"metadata": metadata, "weight_map": weight_map}))


def _destination(out: str, is_folder: bool) -> tuple[Storage, str]:
    return (open_storage(out), MODEL_FILE) if is_folder else open_parent(out)


def _stale_files(storage: Storage, file: str) -> list[str]:
    return [MODEL_INDEX, *_indexed_files(storage, set(storage.names("")))] if file == MODEL_FILE else []


def _tensors_of(contents: Contents) -> _Tensors:
    return {name: node for name, node in children(contents.tree) if isinstance(node, Array)}


def _write_file(storage: Storage, file: str, contents: Contents, tensors: _Tensors, progress: Progress) -> None:
    names = sorted(tensors, key=lambda name: -alignment(tensors[name]))
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        entries[name] = exported_entry(tensors[name], offset)
        offset += tensors[name].nbytes
    header = frame_header(msgspec.json.encode(entries))

    def chunks() -> Iterator[Chunk]:
        yield header
        stored = (window for name in names for window in windows(StoredBytes(contents, tensors[name])))
        for window in readers.enter_context(contextlib.closing(read_ahead(stored))):
            progress(len(window))
            yield window

    # A failed write abandons its chunks, and the thread that reads them must end then too.
    with contextlib.ExitStack() as readers:
        put_file(storage, file, chunks, len(header) + offset)


def _split_into_shards(tensors: _Tensors, shard_size: int) -> list[_Tensors]:
    """A tensor that is larger than `shard_size` gets a shard to itself."""
    shards: list[_Tensors] = [{}]
    filled = 0
    for name, array in tensors.items():
        if shards[-1] and filled + array.nbytes > shard_size:
            shards.append({})
            filled = 0
        shards[-1][name] = array
        filled += array.nbytes
    return shards


def _unused_shard_names(count: int, present: set[str]) -> list[str]:
    """The usual `model-00001-of-00003.safetensors`; if one of those exists, `model1-...`, and so on."""
    files, attempt = shard_names(count), 0
    while present.intersection(files):
        attempt += 1
        files = shard_names(count, f"model{attempt}")
    return files


def _indexed_files(storage: Storage, present: set[str]) -> set[str]:
    """The shards of an earlier export, which this one replaces."""
    if MODEL_INDEX not in present:
        return set()
    weight_map = read_json_object(storage.read(MODEL_INDEX), MODEL_INDEX).get("weight_map", {})
    indexed = present.intersection(map(str, weight_map.values()))
    return {file for file in indexed if file.endswith(".safetensors")}
