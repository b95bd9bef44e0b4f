"""Export to a `torch.save` file."""

import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tensorkeep.blocks.payload import WINDOW
from tensorkeep.blocks.tree import Array, Entries, Node
from tensorkeep.errors import MismatchError
from tensorkeep.sources.exporting.conversion import Conversion
from tensorkeep.sources.opened import Opened
from tensorkeep.storage.failures import put_file
from tensorkeep.storage.interface import Chunk
from tensorkeep.storage.locations import open_parent
from tensorkeep.values.config import Config
from tensorkeep.values.decode import Decoder
from tensorkeep.values.keys import renamed


def write_torch_file(opened: Opened, part: str | None, conversion: Conversion, out: str) -> None:
    decoder = _PlainDecoder(opened, conversion)
    value = decoder.load(opened.part(part)[1] if part else opened.tree)
    conversion.check_keys(decoder.before, decoder.after if conversion.trim else decoder.before)
    storage, name = open_parent(out)
    with tempfile.TemporaryFile(dir=storage.identity if os.path.isdir(storage.identity) else None) as spool:
        torch.save(value, spool)
        size = spool.tell()

        def chunks() -> Iterator[Chunk]:
            spool.seek(0)
            return iter(lambda: spool.read(WINDOW), b"")

        put_file(storage, name, chunks, size)


class _PlainDecoder(Decoder):
    """Gives values that `torch.load` can read without tensorkeep or the user's classes."""

    def __init__(self, opened: Opened, conversion: Conversion) -> None:
        super().__init__(opened.contents)
        self._conversion = conversion
        self._converted: dict[object, torch.Tensor] = {}
        self.before: list[str] = []
        self.after: list[str] = []

    def builder(self, kind: str, name: str, node: Node) -> Callable[[dict[str, Any]], Any]:
        if kind == "reference":
            return lambda _: name
        return lambda found: found["value"] if kind in ("enum", "custom") else found.get("__entries__", found)

    def value(self, node: Node) -> Any:
        value = super().value(node)
        if isinstance(value, Config):
            return dict(vars(value))
        if (
            isinstance(node, Entries)
            and isinstance(value, dict)
            and any(isinstance(child, Array) for child in node.values)
        ):
            self._convert(value, node)
        return value

    def _convert(self, state: Any, node: Entries) -> None:
        items, rename = list(state.items()), self._conversion.rename
        state.clear()
        for (key, item), child in zip(items, node.values, strict=True):
            name = renamed(key, rename) if isinstance(key, str) else key
            if name in state:
                raise MismatchError(f"rename gives two tensors the name {name}.")
            if isinstance(child, Array) and isinstance(item, torch.Tensor):
                self.before.append(str(key))
                self.after.append(str(name))
                new = self._conversion.converted(str(name), child)
                if (new.dtype, new.shape) != (child.dtype, child.shape):
                    self.flush()
                    rows = item.detach()[: new.shape[0]] if new.shape else item.detach()
                    item = self._converted.setdefault(
                        (child.tie or child, new.shape), rows.to(getattr(torch, new.dtype), copy=True)
                    )
            state[name] = item
        if hasattr(state, "_metadata"):
            state._metadata = {
                renamed(f"{prefix}.", rename).rstrip("."): meta for prefix, meta in state._metadata.items()
            }
