"""The `.pt2` archives of `torch.export.save`. Only their tensors are read, and never their graphs."""

import collections
import re
from typing import Any

import torch

from tensorkeep.foreign.archive import Archive
from tensorkeep.foreign.failures import Unsupported
from tensorkeep.foreign.lazy import Lazy, TorchStorage, detached
from tensorkeep.foreign.open_file import OpenFile
from tensorkeep.foreign.pickling.torch_builders import build_tensor
from tensorkeep.foreign.torch_files import check_byte_order
from tensorkeep.values.config import read_json_object

_DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    9: "complex32", 10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn",
    30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}  # fmt: skip
"""By their numbers in the schema of `torch.export`."""
_FLAT_WEIGHTS = "serialized_state_dict.pt"
_FLAT_CONSTANTS = "serialized_constants.pt"
"""The first archives had no folders, and these two torch.save files."""


def is_exported_program(archive: Archive) -> bool:
    return _FLAT_WEIGHTS in archive or archive.folder_with("archive_format") is not None


def read_exported_program(archive: Archive, file: OpenFile) -> Any:
    """Return the program's state dict. An archive of several programs gives a dict of those, by name."""
    file.needs_its_code = True
    folder = archive.folder_with("archive_format")
    if folder is None:
        weights = _read_saved(archive, _FLAT_WEIGHTS, file)
        constants = _read_saved(archive, _FLAT_CONSTANTS, file)
        return _state_dict(weights, constants)
    check_byte_order(archive, folder)
    programs = {}
    for name in archive.names:
        if match := re.fullmatch(r"models/([^/]+)\.json", name.removeprefix(folder)):
            program = match[1]
            weights = _read_tensors(archive, folder, program, "weights", file)
            constants = _read_tensors(archive, folder, program, "constants", file)
            programs[program] = _state_dict(weights, constants)
    if not programs:
        raise Unsupported("holds only compiled code, as AOTInductor packs it. Read the file of torch.export.save")
    return next(iter(programs.values())) if len(programs) == 1 else programs


def _state_dict(weights: dict[str, Any], constants: dict[str, Any]) -> dict[str, Any]:
    """Constants would keep a state dict from fitting its module, so they are given only if there is nothing else."""
    return collections.OrderedDict((name, detached(tensor)) for name, tensor in (weights or constants).items())


def _read_saved(archive: Archive, name: str, file: OpenFile) -> Any:
    data = archive.inner_file(name)
    return file.read_inner(data, name) if len(data) else {}


def _read_tensors(archive: Archive, root: str, program: str, kind: str, file: OpenFile) -> Any:
    """The tensors are either one torch.save file, or a member each, which a JSON file describes."""
    folder = f"{root}data/{kind}/"
    if f"{folder}{program}.pt" in archive:
        return _read_saved(archive, f"{folder}{program}.pt", file)
    listing = f"{folder}{program}_{kind}_config.json"
    entries = read_json_object(archive.read(listing), f"{listing} in {archive.place}")["config"]
    members: dict[str, Any] = {}  # Tied weights name the same member, which is opened once.
    tensors = {}
    for name, entry in entries.items():
        member, description = folder + entry["path_name"], entry["tensor_meta"]
        is_pickled = bool(description and entry["use_pickle"])  # This is how torch stores a subclass of Tensor.
        if member not in members:
            if is_pickled:
                members[member] = _read_saved(archive, member, file)
            else:
                members[member] = TorchStorage(torch.uint8, archive.member(member))
                file.add_storage(members[member], name)
        if description:  # Any other entry is an object of the program's own.
            tensors[name] = members[member] if is_pickled else _view(name, members[member], description)
    return tensors


def _view(name: str, storage: TorchStorage, description: dict[str, Any]) -> Lazy:
    shape = [size["as_int"] for size in description["sizes"]]
    strides = [stride["as_int"] for stride in description["strides"]]
    if all(shape) and not len(storage.data):
        raise Unsupported(f"has no values for {name}, which was a fake tensor. Export the model with real weights")
    dtype = getattr(torch, _DTYPES[description["dtype"]])
    return build_tensor(storage, description["storage_offset"]["as_int"], shape, strides, dtype=dtype)
