"""Make a model folder out of a checkpoint that has one: by hard link where its data files allow, or else by copy."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import msgspec

from tensorkeep.blocks.contents import Contents, Progress, no_progress
from tensorkeep.errors import DamagedError, StateWarning, choices, warn
from tensorkeep.format.datafile import HeaderEntry, header_entry
from tensorkeep.format.index import RAW, DataFile
from tensorkeep.format.model_folder import FILES, MODEL_FILE, MODEL_INDEX, WEIGHTS
from tensorkeep.format.names import DATA
from tensorkeep.format.record import FOLDER_PART
from tensorkeep.format.tree import Array, Node, dict_node, fields, find
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.failures import attempting, put_file
from tensorkeep.storage.interface import read_range
from tensorkeep.storage.locations import open_parent, open_storage, stat_of
from tensorkeep.transfer.exporting.conversion import Conversion, convert
from tensorkeep.transfer.exporting.safetensors import write_safetensors, write_shards
from tensorkeep.transfer.links import link_read_only
from tensorkeep.transfer.scratch import put_scratch, scratch_folder

_WORTH_A_LINK = 1 << 18
_Tensors = dict[str, Array]


def has_model_folder(opened: Opened) -> bool:
    return isinstance(opened, InRun) and FOLDER_PART in opened.entry.parts


def add_small_files(opened: InRun, folder: Path, earlier: Path | None) -> None:
    """A large file that the `earlier` folder has too, such as a tokenizer, is linked to that."""
    for name, data in small_files(opened).items():
        twin = earlier / name if earlier and len(data) >= _WORTH_A_LINK else None
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if twin and twin.is_file() and twin.read_bytes() == data and link_read_only(twin, folder / name):
            continue
        if not (folder / name).is_file() or (folder / name).read_bytes() != data:
            _put(str(folder / name), data)


def add_weights(opened: InRun, folder: Path) -> None:
    for name, nodes in _weights(opened).items():
        tensors = {key: node for key, node in nodes.items() if isinstance(node, Array)}
        if len(tensors) == len(nodes) and not _link_weights(opened, tensors, folder / name):  # Else they are sharded.
            _write_weights(_converted(opened, tensors, Conversion(None, {}, {})), str(folder / name), None, no_progress)


def export_folder(opened: InRun, out: str, conversion: Conversion, shard_size: int | None, progress: Progress) -> None:
    weights = {name: _converted(opened, tensors, conversion) for name, tensors in folder_tensors(opened).items()}
    write_folder(out, weights, small_files(opened), opened.source, shard_size, progress)


def write_folder(
    out: str,
    weights: Mapping[str, Contents],
    files: Mapping[str, bytes],
    source: str,
    shard_size: int | None,
    progress: Progress,
) -> None:
    """`weights` and the small `files` go by their names in the folder. A small file that `out` has already stays."""
    # The source may be pruned meanwhile, so the other files wait until the main one has been read and written.
    names = sorted(weights, key=lambda name: name == MODEL_FILE)
    with attempting(f"write {out}"), contextlib.ExitStack() as stack:
        waiting = {}
        for name in names[:-1]:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=scratch_folder(out)))
            waiting[name] = Path(scratch, "waiting.safetensors")
            write_safetensors(weights[name], str(waiting[name]), is_folder=False, progress=progress)
        if names:
            _write_weights(weights[names[-1]], f"{out}/{names[-1]}", shard_size, progress)
        for name, path in waiting.items():
            put_scratch(stack.enter_context(path.open("rb")), *open_parent(f"{out}/{name}"))
    differing = []
    for name, data in files.items():
        if not stat_of(f"{out}/{name}"):
            _put(f"{out}/{name}", data)
        elif open_storage(out).read(name) != data:
            differing.append(name)
    if differing:
        warn(StateWarning(f"{out} keeps its own {choices(differing)}, which differ from those of {source}."))


def small_files(opened: InRun) -> dict[str, bytes]:
    files: dict[str, bytes] = opened.decoder().load(fields(opened.reserved(FOLDER_PART)).get(FILES)) or {}
    return {_checked_name(opened, name): data for name, data in files.items()}


def small_file(opened: InRun, name: str) -> bytes | None:
    files = fields(fields(opened.reserved(FOLDER_PART)).get(FILES))
    data: bytes | None = opened.decoder().load(files.get(name))
    return data


def folder_tensors(opened: InRun) -> dict[str, _Tensors]:
    """The tensors of each file of weights."""
    return {
        name: {key: _array_for(opened, node) for key, node in nodes.items()} for name, nodes in _weights(opened).items()
    }


def _weights(opened: InRun) -> dict[str, dict[str, Node]]:
    files = fields(fields(opened.reserved(FOLDER_PART)).get(WEIGHTS))
    return {_checked_name(opened, name): fields(node) for name, node in files.items()}


def _checked_name(opened: InRun, name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\\" in name or ":" in name:
        raise DamagedError(f"{opened.source} is malformed: it names the file {name!r}, which is outside its folder.")
    return name


def _array_for(opened: InRun, node: Node) -> Array:
    """A weight that was sharded over ranks is given by its path in the checkpoint."""
    found = find(opened.tree, node) if isinstance(node, str) else ((), node)
    if found is None or not isinstance(found[1], Array):
        raise DamagedError(f"{opened.source} no longer has {node}, which its model folder needs.")
    return found[1]


def _converted(opened: InRun, tensors: _Tensors, conversion: Conversion) -> Contents:
    return convert(opened.contents, (), dict_node(dict(tensors)), conversion, all_arrays=True)


def _write_weights(converted: Contents, file: str, shard_size: int | None, progress: Progress) -> None:
    folder, _, name = file.replace(os.sep, "/").rpartition("/")
    if shard_size and name == MODEL_FILE:
        write_shards(converted, folder, shard_size, progress)
    else:
        write_safetensors(converted, file, is_folder=False, progress=progress)


def _link_weights(opened: InRun, tensors: _Tensors, target: Path) -> bool:
    files = _files_with_exactly(opened, tensors)
    if not files or (len(files) > 1 and target.name != MODEL_FILE):
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    names = [f"model-{number:05d}-of-{len(files):05d}.safetensors" for number in range(1, len(files) + 1)]
    links = dict(zip(files, [target.name] if len(files) == 1 else names, strict=True))
    if not all(
        link_read_only(Path(opened.storage.identity, DATA, file.name), target.with_name(links[file])) for file in files
    ):
        return False
    if len(files) > 1:
        weight_map = {key: links[file] for file, keys in files.items() for key in keys}
        index = {"metadata": {"total_size": sum(array.nbytes for array in tensors.values())}, "weight_map": weight_map}
        _put(str(target.with_name(MODEL_INDEX)), msgspec.json.format(msgspec.json.encode(index)))
    return True


def _files_with_exactly(opened: InRun, tensors: _Tensors) -> dict[DataFile, list[str]] | None:
    """The data files that hold these tensors under their keys, and nothing else. None if there are no such files."""
    blocks = {key: opened.contents.index.blocks(array) for key, array in tensors.items()}
    if opened.storage.remote or any(block.codec != RAW for found in blocks.values() for block in found):
        return None
    files = {}
    for file in dict.fromkeys(found[0].file for found in blocks.values() if found):
        if opened.fetcher.file_damage(file):
            return None
        text = read_range(opened.storage, f"{DATA}/{file.name}", 8, file.header - 8)
        entries = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        del entries["__metadata__"]
        for key, entry in entries.items():
            if key not in tensors or any(block.file != file for block in blocks[key]):
                return None
            stored = msgspec.json.decode(entry, type=HeaderEntry)
            if blocks[key] and stored != header_entry(tensors[key], blocks[key][0].offset):
                return None
        files[file] = list(entries)
    return files if sorted(key for keys in files.values() for key in keys) == sorted(tensors) else None


def _put(file: str, data: bytes) -> None:
    put_file(*open_parent(file), lambda: [data], len(data))
