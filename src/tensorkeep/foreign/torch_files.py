"""The containers that `torch.save` and `torch.jit.save` have written: zip, pickle stream and tar."""

import io
import itertools
import re
import struct
import tarfile
from typing import IO, Any

from tensorkeep.blocks.payload import Bytes
from tensorkeep.errors import CheckpointError
from tensorkeep.foreign.allowed import BUILDERS, STORAGE_DTYPES, Parts
from tensorkeep.foreign.archive import Archive
from tensorkeep.foreign.lazy import TorchStorage
from tensorkeep.foreign.regions import Stream, Window
from tensorkeep.foreign.unpickle import ScriptClasses, unpickle

_STREAM_MAGIC = 0x1950A86A20F9469CFC6C
_SCRIPT_CLASS = re.compile(r"^class (\w+)\(Module\):\n((?:  __(?:parameters|buffers)__ = \[.*\]\n)+)", re.MULTILINE)


def pickle_folder(archive: Archive) -> str | None:
    """Torch puts everything in one folder, named for the file as it was first saved."""
    return next(
        (name.removesuffix("data.pkl") for name in archive.names if re.fullmatch(r"([^/]*/)?data\.pkl", name)), None
    )


def read_zip(archive: Archive, folder: str) -> Any:
    if folder + "byteorder" in archive and archive.read(folder + "byteorder") != b"little":
        raise _big_endian(archive.place)
    storages: dict[tuple[str, str], TorchStorage] = {}

    def persistent(key: tuple[Any, ...]) -> TorchStorage:
        _, cls, name, *_ = key
        if (name, cls.name) not in storages:
            storages[name, cls.name] = TorchStorage(STORAGE_DTYPES[cls.name], archive.member(f"{folder}data/{name}"))
        return storages[name, cls.name]

    return unpickle(io.BytesIO(archive.read(folder + "data.pkl")), persistent, _script_classes(archive, folder))


def _script_classes(archive: Archive, folder: str) -> ScriptClasses:
    """From the archive's code, read as text."""
    classes = {}
    for name in archive.names:
        if name.startswith(folder + "code/") and name.endswith(".py"):
            module = name.removeprefix(folder + "code/").removesuffix(".py").replace("/", ".")
            for cls, listed in _SCRIPT_CLASS.findall(archive.read(name).decode()):
                classes[f"{module}.{cls}"] = re.findall(r'"([^"]*)"', listed)
    return classes


class _Later:
    """A storage's bytes. Only the list after the main pickle says where they lie."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.data: Bytes | None = None

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice, /) -> memoryview:
        if self.data is None:
            raise EOFError("a tensor's data is missing")
        return self.data[span]


def read_stream(data: Bytes, place: str) -> Any:
    file = Stream(data)
    if unpickle(file) != _STREAM_MAGIC:
        raise CheckpointError(
            f"{place} is a plain pickle, which torch.save did not write. tensorkeep does not read those."
        )
    unpickle(file)
    if not unpickle(file)["little_endian"]:
        raise _big_endian(place)
    roots: dict[str, TorchStorage] = {}

    def persistent(key: tuple[Any, ...]) -> Any:
        if key[0] == "module":
            return key[1]
        _, cls, name, _, count, *view = key
        dtype = STORAGE_DTYPES[cls.name]
        root = roots.setdefault(name, TorchStorage(dtype, _Later(count * dtype.itemsize)))
        return _view(root, *view[0][1:]) if view and view[0] else root

    value = unpickle(file, persistent)
    for name in unpickle(file):
        later: Any = roots[name].data
        later.data = _next_storage(file, data, roots[name].dtype.itemsize)
        if len(later.data) != later.size:
            raise ValueError(f"storage {name} has {len(later.data)} bytes of {later.size}")
    if any(getattr(storage.data, "data", None) is None for storage in roots.values()):
        raise EOFError("a tensor's data is missing")
    return value


def read_tar(data: Bytes, place: str) -> Any:
    """The form of early 2017, in which torchvision's first weights still circulate."""
    with tarfile.open(fileobj=Stream(data), mode="r:") as tar:
        members = {member.name: Window(data, member.offset_data, member.size) for member in itertools.islice(tar, 8)}
    if not {"storages", "tensors", "pickle"} <= members.keys():
        raise CheckpointError(f"{place} is a tar archive that torch.save did not write. Unpack it first.")
    objects: dict[int, Any] = {}
    file = Stream(members["storages"])
    for _ in range(unpickle(file)):
        key, _, cls = unpickle(file)
        dtype = STORAGE_DTYPES[cls.name]
        objects[key] = TorchStorage(dtype, _next_storage(file, members["storages"], dtype.itemsize))
    for key, root, offset, count in unpickle(file):
        objects[key] = _view(objects[root], offset, count)
    file = Stream(members["tensors"])
    for _ in range(unpickle(file)):
        key, storage, _ = unpickle(file)
        (dimensions,) = struct.unpack("<B7x", file.read(8))
        *sizes, offset = struct.unpack(f"<{2 * dimensions + 1}q", file.read(16 * dimensions + 8))
        arguments = objects[storage], offset, sizes[:dimensions], sizes[dimensions:]
        objects[key] = BUILDERS["torch._utils._rebuild_tensor"](Parts(arguments, None, [], []))
    return unpickle(Stream(members["pickle"]), lambda key: key[0] if isinstance(key, tuple) else objects[int(key)])


def _next_storage(file: IO[bytes], data: Bytes, width: int) -> Window:
    (count,) = struct.unpack("<q", file.read(8))
    window = Window(data, file.tell(), count * width)
    file.seek(len(window), io.SEEK_CUR)
    return window


def _view(root: TorchStorage, offset: int, count: int) -> TorchStorage:
    return TorchStorage(root.dtype, Window(root.data, offset * root.dtype.itemsize, count * root.dtype.itemsize))


def _big_endian(place: str) -> CheckpointError:
    return CheckpointError(f"{place} was saved on a big-endian machine. Load it with torch and save it again.")
