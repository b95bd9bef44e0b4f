"""Read one of tensorkeep's own files that lies among other tools' files, to the same lazy form as those."""

from typing import Any

from tensorkeep.blocks.contents import StoredBytes
from tensorkeep.blocks.singlefile import open_single_file
from tensorkeep.foreign.lazy import Lazy
from tensorkeep.foreign.open_file import FileValue, OpenFile
from tensorkeep.format.tree import TENSOR_KINDS, Array
from tensorkeep.storage.interface import Storage
from tensorkeep.values.decode import Decoder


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
