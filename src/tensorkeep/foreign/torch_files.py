"""The containers that `torch.save` and `torch.jit.save` have written: zip, pickle stream and tar."""

import io
import itertools
import re
import struct
import tarfile
from typing import IO, Any

from tensorkeep.blocks.payload import Bytes
from tensorkeep.errors import CheckpointError
from tensorkeep.foreign.archive import Archive
from tensorkeep.foreign.lazy import Lazy, TorchStorage
from tensorkeep.foreign.regions import Stream, Window
from tensorkeep.foreign.torch_builders import STORAGE_DTYPES, build_tensor
from tensorkeep.foreign.unpickle import ScriptClasses, unpickle

_STREAM_MAGIC = 0x1950A86A20F9469CFC6C
_SCRIPT_CLASS = re.compile(r"^class (\w+)\(Module\):\n((?:  __(?:parameters|buffers)__ = \[.*\]\n)+)", re.MULTILINE)


def pickle_folder(archive: Archive) -> str | None:
    """Torch puts everything in one folder, named for the file as it was first saved. Other archives give None."""
    for name in archive.names:
        if re.fullmatch(r"([^/]*/)?data\.pkl", name):
            return name.removesuffix("data.pkl")
    return None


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
    """Find the modules of a TorchScript archive by searching its code as text."""
    classes = {}
    for name in archive.names:
        if name.startswith(folder + "code/") and name.endswith(".py"):
            module = name.removeprefix(folder + "code/").removesuffix(".py").replace("/", ".")
            for cls, listed in _SCRIPT_CLASS.findall(archive.read(name).decode()):
                classes[f"{module}.{cls}"] = re.findall(r'"([^"]*)"', listed)
    return classes


class _PendingBytes:
    """The bytes of a storage in a stream. Where they lie is known only after the main pickle has been read."""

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
    """Read the form that `torch.save` wrote before version 1.6.

    It is three pickles of header, the main pickle, a pickled list of the storages' names, and then their bytes.
    """
    file = Stream(data)
    _check_stream_header(file, place)
    storages: dict[str, TorchStorage] = {}
    pending: dict[str, _PendingBytes] = {}

    def persistent(key: tuple[Any, ...]) -> Any:
        if key[0] == "module":
            return key[1]
        _, cls, name, _device, count, *rest = key
        dtype = STORAGE_DTYPES[cls.name]
        size = count * dtype.itemsize
        if name not in storages:
            pending[name] = _PendingBytes(size)
            storages[name] = TorchStorage(dtype, pending[name])
        if rest and rest[0]:
            _view_name, view_offset, view_count = rest[0]
            return _view(storages[name], view_offset, view_count)
        return storages[name]

    value = unpickle(file, persistent)
    for name in unpickle(file):
        window = _next_storage(file, data, storages[name].dtype.itemsize)
        if len(window) != pending[name].size:
            raise ValueError(f"storage {name} has {len(window)} bytes of {pending[name].size}")
        pending[name].data = window
    if any(storage.data is None for storage in pending.values()):
        raise EOFError("a tensor's data is missing")
    return value


def _check_stream_header(file: IO[bytes], place: str) -> None:
    if unpickle(file) != _STREAM_MAGIC:
        raise CheckpointError(
            f"{place} is a plain pickle, which torch.save did not write. tensorkeep does not read those."
        )
    unpickle(file)  # This is the version of the format, which has never changed.
    if not unpickle(file)["little_endian"]:
        raise _big_endian(place)


def read_tar(data: Bytes, place: str) -> Any:
    """Read the form of early 2017, in which torchvision's first weights still circulate."""
    with tarfile.open(fileobj=Stream(data), mode="r:") as tar:
        members = {member.name: Window(data, member.offset_data, member.size) for member in itertools.islice(tar, 8)}
    if not {"storages", "tensors", "pickle"} <= members.keys():
        raise CheckpointError(f"{place} is a tar archive that torch.save did not write. Unpack it first.")
    storages = _tar_storages(members["storages"])
    objects = storages | _tar_tensors(members["tensors"], storages)

    def persistent(key: Any) -> Any:
        if isinstance(key, tuple):  # This is a class, followed by its source code.
            return key[0]
        return objects[int(key)]

    return unpickle(Stream(members["pickle"]), persistent)


def _tar_storages(data: Bytes) -> dict[int, TorchStorage]:
    """The member holds a count, so many storages with their bytes, and a list of views into those."""
    file = Stream(data)
    storages = {}
    for _ in range(unpickle(file)):
        key, _device, cls = unpickle(file)
        dtype = STORAGE_DTYPES[cls.name]
        storages[key] = TorchStorage(dtype, _next_storage(file, data, dtype.itemsize))
    for key, root, offset, count in unpickle(file):
        storages[key] = _view(storages[root], offset, count)
    return storages


def _tar_tensors(data: Bytes, storages: dict[int, TorchStorage]) -> dict[int, Lazy]:
    file = Stream(data)
    tensors = {}
    for _ in range(unpickle(file)):
        key, storage_key, _cls = unpickle(file)
        (dimensions,) = struct.unpack("<B7x", file.read(8))
        *numbers, offset = struct.unpack(f"<{2 * dimensions + 1}q", file.read(16 * dimensions + 8))
        shape, strides = numbers[:dimensions], numbers[dimensions:]
        tensors[key] = build_tensor(storages[storage_key], offset, shape, strides)
    return tensors


def _next_storage(file: IO[bytes], data: Bytes, width: int) -> Window:
    """Step over a count and that many elements of `width` bytes, and return where the elements lie."""
    (count,) = struct.unpack("<q", file.read(8))
    window = Window(data, file.tell(), count * width)
    file.seek(len(window), io.SEEK_CUR)
    return window


def _view(root: TorchStorage, offset: int, count: int) -> TorchStorage:
    return TorchStorage(root.dtype, Window(root.data, offset * root.dtype.itemsize, count * root.dtype.itemsize))


def _big_endian(place: str) -> CheckpointError:
    return CheckpointError(f"{place} was saved on a big-endian machine. Load it with torch and save it again.")
