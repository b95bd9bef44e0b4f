"""Write a `torch.save` file."""

import os
import tempfile
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch

from tensorkeep.blocks.contents import Contents
from tensorkeep.format.tree import Node
from tensorkeep.storage.locations import open_parent
from tensorkeep.transfer.scratch import put_scratch
from tensorkeep.values.config import Config
from tensorkeep.values.decode import Decoder


def write_torch_file(contents: Contents, out: str) -> None:
    value = PlainDecoder(contents).load(contents.tree)
    storage, name = open_parent(out)
    # The system's temporary folder may be small, so a local export is put together beside its destination.
    spool_folder = storage.identity if os.path.isdir(storage.identity) else None
    with tempfile.TemporaryFile(dir=spool_folder) as spool:
        torch.save(value, spool)
        put_scratch(spool, storage, name)


class PlainDecoder(Decoder):
    """Gives values that `torch.load` can read without tensorkeep or the user's classes."""

    def builder(self, kind: str, name: str, node: Node) -> Callable[[dict[str, Any]], Any]:
        if kind == "reference":
            return lambda _: name
        if kind in ("enum", "custom"):
            return itemgetter("value")
        return lambda fields: fields.get("__entries__", fields)

    def value(self, node: Node) -> Any:
        value = super().value(node)
        return dict(vars(value)) if isinstance(value, Config) else value
