"""A folder of other tools' files."""

import posixpath
import re
from typing import Any

from tensorkeep.blocks.contents import StoredBytes
from tensorkeep.blocks.payload import Bytes
from tensorkeep.blocks.singlefile import PROBE_BYTES, is_single_file, open_single_file
from tensorkeep.errors import CheckpointError, DamagedError, NotFoundError, UnsupportedFileError
from tensorkeep.foreign.failures import reading
from tensorkeep.foreign.formats import has_checkpoint_format, is_gzipped_checkpoint, is_recognised, read_file
from tensorkeep.foreign.lazy import Lazy
from tensorkeep.foreign.open_file import FileValue, OpenFile
from tensorkeep.foreign.regions import FileBytes
from tensorkeep.format.tree import TENSOR_KINDS, Array
from tensorkeep.storage.interface import Storage
from tensorkeep.values.config import read_json_object
from tensorkeep.values.decode import Decoder

MAX_TEXT_BYTES = 1 << 28
_SHARD_INDEX = re.compile(rb'(\xef\xbb\xbf)?\s*\{.*"weight_map"', re.DOTALL)
_NO_SUBFOLDER = re.compile(r"\..*|.*\.(json|safetensors|bin|distcp|txt|md|py)")


class Folder:
    """A folder in a storage. Its `label` is what messages call it."""

    def __init__(self, storage: Storage, prefix: str = "", label: str | None = None) -> None:
        self.storage, self._prefix = storage, prefix
        self.label = storage.location if label is None else label

    def path(self, name: str) -> str:
        """Return a file's name in the storage."""
        return posixpath.join(self._prefix, name)

    def place(self, name: str) -> str:
        """Return what messages call a file."""
        return posixpath.join(self.label, name)

    def names(self) -> list[str]:
        return sorted(self.storage.names(self._prefix))

    def subfolders(self) -> list[str]:
        """Return the folders inside that may be listed, which `lost+found` may not."""
        # Going by the name first saves an object store a request for each file.
        candidates = [name for name in self.names() if not _NO_SUBFOLDER.fullmatch(name)]
        return [name for name in candidates if self.is_folder(name) and self._may_list(name)]

    def _may_list(self, name: str) -> bool:
        try:
            self.storage.names(self.path(name))
        except PermissionError:
            return False
        return True

    def inside(self, name: str) -> "Folder":
        return Folder(self.storage, self.path(name), self.place(name))

    def is_file(self, name: str) -> bool:
        stat = self.storage.stat(self.path(name))
        return stat is not None and not stat.is_folder

    def is_folder(self, name: str) -> bool:
        stat = self.storage.stat(self.path(name))
        return stat is not None and stat.is_folder

    def modified(self, name: str) -> float:
        stat = self.storage.stat(self.path(name))
        return stat.modified if stat else 0.0

    def data(self, name: str) -> Bytes:
        """Return a file's bytes without reading them yet."""
        if posixpath.isabs(name) or ".." in re.split(r"[/\\]", name):
            raise DamagedError(f"{self.label} refers to {name}, which is outside it")
        if not self.is_file(name):
            raise NotFoundError(f"{self.place(name)} does not exist.")
        return FileBytes(self.storage, self.path(name), self.place(name))

    def small_file(self, name: str) -> bytes:
        """Return all the bytes of a file that will be parsed, and so must not be huge."""
        data = self.data(name)
        if len(data) > MAX_TEXT_BYTES:
            raise UnsupportedFileError(f"{self.place(name)} is past the limit of 256 MiB for a text file.")
        return bytes(data[:])

    def text(self, name: str) -> str:
        try:
            return self.small_file(name).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise CheckpointError(f"{self.place(name)} is not UTF-8 ({error.reason}). Save it as UTF-8.") from None

    def json(self, name: str) -> dict[str, Any]:
        return read_json_object(self.small_file(name), self.place(name))

    def is_checkpoint(self, name: str) -> bool:
        return self.is_file(name) and has_checkpoint_format(self.data(name))

    def is_gzipped_checkpoint(self, name: str) -> bool:
        return self.is_file(name) and is_gzipped_checkpoint(self.data(name), self.place(name))

    def read(self, name: str, *, in_ranges: bool = False) -> FileValue:
        """Read a checkpoint file of any format, ours included, to a value with lazy tensors."""
        with reading(self.place(name)):
            data = self.data(name)
            if is_single_file(bytes(data[:PROBE_BYTES])):
                return read_own_file(self.storage, self.path(name), self.place(name))
            if _is_shard_index(name, data):
                return self._read_shards(name)
            return self._read_foreign(name, data, in_ranges)

    def _read_foreign(self, name: str, data: Bytes, in_ranges: bool = False) -> FileValue:
        location = posixpath.join(self.storage.identity, self.path(name))
        return read_file(data, self.place(name), location, in_ranges=in_ranges)

    def _read_shards(self, index: str) -> FileValue:
        weight_map = self.json(index)["weight_map"]
        shards = {name: self._read_foreign(name, self.data(name)) for name in dict.fromkeys(weight_map.values())}
        for key, name in weight_map.items():
            if key not in shards[name].value:
                raise DamagedError(f"{self.place(name)} lacks {key}, which {index} puts there")
        state = {key: shards[name].value[key] for key, name in weight_map.items()}
        return FileValue(state, [file for shard in shards.values() for file in shard.files])


def _is_shard_index(name: str, data: Bytes) -> bool:
    """Recognise the JSON file in which Hugging Face says which shard holds each tensor."""
    if name.endswith(".index.json"):
        return not is_recognised(data)  # It may be a Git LFS pointer or a web page, which `read_file` explains.
    return (
        not has_checkpoint_format(data) and len(data) < MAX_TEXT_BYTES and _SHARD_INDEX.match(data[:4096]) is not None
    )


def read_own_file(storage: Storage, name: str, place: str) -> FileValue:
    contents = open_single_file(storage, name, place)[0]
    file = OpenFile(place, storage.size(name), lambda *_: None, f"{storage.identity}/{name}")
    return FileValue(_LazyDecoder(contents).load(contents.tree), [file])


class _LazyDecoder(Decoder):
    """Tensors stay lazy, except inside values that are built from their tensors' contents, such as sparse ones."""

    _eager = False

    def value(self, node: Any) -> Any:
        if isinstance(node, Array) and node.kind in TENSOR_KINDS and not self._eager:
            identity = (self, node.tie) if node.tie else None
            return Lazy(node.dtype, node.shape, StoredBytes(self.contents, node), node.kind, node.grad, identity)
        was_eager = self._eager
        if getattr(node, "kind", None) in ("sparse", "quantized", "rows", "custom"):
            self._eager = True
        try:
            return super().value(node)
        finally:
            self._eager = was_eager
