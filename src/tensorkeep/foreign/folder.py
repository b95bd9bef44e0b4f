"""A folder of other tools' files."""

import posixpath
import re
from typing import Any

from tensorkeep.blocks.contents import StoredBytes
from tensorkeep.blocks.payload import Bytes
from tensorkeep.blocks.singlefile import PROBE_BYTES, is_single_file, open_single_file
from tensorkeep.blocks.tree import Array
from tensorkeep.errors import CheckpointError, DamagedError, NotFoundError
from tensorkeep.foreign.formats import format_of, read_bytes
from tensorkeep.foreign.lazy import Lazy
from tensorkeep.foreign.regions import FileBytes, reading
from tensorkeep.storage.interface import Storage
from tensorkeep.values.config import read_json_object
from tensorkeep.values.decode import Decoder

MAX_TEXT_BYTES = 1 << 28


class Folder:
    """A place in a storage, with its name for messages."""

    def __init__(self, storage: Storage, prefix: str = "", label: str | None = None) -> None:
        self.storage, self._prefix = storage, prefix
        self.label = storage.location if label is None else label

    def path(self, name: str) -> str:
        return posixpath.join(self._prefix, name)

    def place(self, name: str) -> str:
        return posixpath.join(self.label, name)

    def names(self) -> list[str]:
        return sorted(self.storage.names(self._prefix))

    def inside(self, name: str) -> "Folder":
        return Folder(self.storage, self.path(name), self.place(name))

    def is_file(self, name: str) -> bool:
        return (stat := self.storage.stat(self.path(name))) is not None and not stat.is_folder

    def is_folder(self, name: str) -> bool:
        return (stat := self.storage.stat(self.path(name))) is not None and stat.is_folder

    def modified(self, name: str) -> float:
        return stat.modified if (stat := self.storage.stat(self.path(name))) else 0.0

    def data(self, name: str) -> Bytes:
        if posixpath.isabs(name) or ".." in re.split(r"[/\\]", name):
            raise DamagedError(f"{self.label} refers to {name}, which is outside it")
        if not self.is_file(name):
            raise NotFoundError(f"{self.place(name)} does not exist.")
        return FileBytes(self.storage, self.path(name), self.place(name))

    def text(self, name: str) -> bytes:
        if len(data := self.data(name)) > MAX_TEXT_BYTES:
            raise CheckpointError(f"{self.place(name)} is past the limit of 256 MiB for a text file.")
        return bytes(data[:])

    def json(self, name: str) -> dict[str, Any]:
        return read_json_object(self.text(name), self.place(name))

    def is_checkpoint(self, name: str) -> bool:
        return self.is_file(name) and format_of(bytes(self.data(name)[:512])) is not None

    def read(self, name: str) -> Any:
        with reading(self.place(name)):
            data = self.data(name)
            if is_single_file(bytes(data[:PROBE_BYTES])):
                contents = open_single_file(self.storage, self.path(name), self.place(name))[0]
                return _LazyDecoder(contents).load(contents.tree)
            if (
                format_of(bytes(data[:512])) is None
                and len(data) < MAX_TEXT_BYTES
                and b'"weight_map"' in bytes(data[:4096])
            ):
                return self._read_shards(name)
            return read_bytes(data, self.place(name))

    def _read_shards(self, index: str) -> dict[str, Any]:
        homes = self.json(index)["weight_map"]
        files = {file: read_bytes(self.data(file), self.place(file)) for file in dict.fromkeys(homes.values())}
        for key, file in homes.items():
            if key not in files[file]:
                raise DamagedError(f"{self.place(file)} lacks {key}, which {index} puts there")
        return {key: files[file][key] for key, file in homes.items()}


class _LazyDecoder(Decoder):
    """For one of our own files among others. Only what is made from its tensors' values is read at once."""

    _eager = False

    def value(self, node: Any) -> Any:
        if isinstance(node, Array) and node.kind in ("tensor", "parameter") and not self._eager:
            return Lazy(
                node.dtype,
                node.shape,
                StoredBytes(self.contents, node),
                node.kind,
                node.grad,
                node.tie and (self, node.tie),
            )
        outer = self._eager
        self._eager = outer or getattr(node, "kind", None) in ("sparse", "quantized", "rows", "custom")
        try:
            return super().value(node)
        finally:
            self._eager = outer
