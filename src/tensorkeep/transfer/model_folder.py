"""Make a model folder out of a checkpoint that has one: by hard link where its data files allow, or else by copy."""

import os
from pathlib import Path, PurePosixPath

import msgspec

from tensorkeep.blocks.contents import Progress, no_progress
from tensorkeep.errors import DamagedError, StateWarning, choices, warn
from tensorkeep.format.datafile import HeaderEntry, header_entry
from tensorkeep.format.index import RAW, DataFile
from tensorkeep.format.model_folder import FILES, MODEL_FILE, MODEL_INDEX, WEIGHTS
from tensorkeep.format.names import DATA
from tensorkeep.format.record import FOLDER_PART
from tensorkeep.format.tree import Array, Node, dict_node, fields, find
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.failures import put_file
from tensorkeep.storage.interface import read_range
from tensorkeep.storage.locations import open_parent, open_storage, stat_of
from tensorkeep.transfer.exporting.conversion import Conversion, convert
from tensorkeep.transfer.exporting.safetensors import write_safetensors, write_shards
from tensorkeep.transfer.links import link_read_only

_WORTH_A_LINK = 1 << 18
_Tensors = dict[str, Array]


def has_model_folder(opened: Opened) -> bool:
    return isinstance(opened, InRun) and FOLDER_PART in opened.entry.parts


def add_small_files(opened: InRun, folder: Path, earlier: Path | None) -> None:
    """A large file that the `earlier` folder has too, such as a tokenizer, is linked to that."""
    for name, data in _small_files(opened).items():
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
            _copy_weights(opened, tensors, str(folder / name), Conversion(None, {}, {}), None, no_progress)


def export_folder(opened: InRun, out: str, conversion: Conversion, shard_size: int | None, progress: Progress) -> None:
    """A small file that `out` has already is the user's, and stays."""
    for name, nodes in _weights(opened).items():
        tensors = {key: _array_for(opened, node) for key, node in nodes.items()}
        _copy_weights(opened, tensors, f"{out}/{name}", conversion, shard_size, progress)
    differing = []
    for name, data in _small_files(opened).items():
        if not stat_of(f"{out}/{name}"):
            _put(f"{out}/{name}", data)
        elif open_storage(out).read(name) != data:
            differing.append(name)
    if differing:
        warn(StateWarning(f"{out} keeps its own {choices(differing)}, which differ from those of {opened.source}."))


def _small_files(opened: InRun) -> dict[str, bytes]:
    files: dict[str, bytes] = opened.decoder().load(fields(opened.reserved(FOLDER_PART)).get(FILES)) or {}
    return {_checked_name(opened, name): data for name, data in files.items()}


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


def _copy_weights(
    opened: InRun, tensors: _Tensors, file: str, conversion: Conversion, shard_size: int | None, progress: Progress
) -> None:
    converted = convert(opened.contents, (), dict_node(dict(tensors)), conversion, all_arrays=True)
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
