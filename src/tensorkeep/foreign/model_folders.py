"""Folders that are one checkpoint: torch's distributed checkpoint, and Hugging Face's."""

import functools
import io
import math
from typing import Any

import numpy as np

from tensorkeep.blocks.boxes import overlap, slices, volume, whole
from tensorkeep.errors import CheckpointError
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.formats import read_bytes
from tensorkeep.foreign.lazy import Lazy, Materialized, checked_shape
from tensorkeep.foreign.regions import Window, reading
from tensorkeep.foreign.unpickle import unpickle
from tensorkeep.values.memory import dtype_name

_WEIGHTS = [
    f"{stem}{suffix}"
    for stem in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "adapter_model.safetensors",
        "pytorch_model.bin",
        "adapter_model.bin",
    )
    for suffix in ("", ".index.json")
]


def weights_file(folder: Folder) -> str | None:
    """In the order in which Hugging Face's libraries look."""
    names = folder.names()
    return next((name for name in _WEIGHTS if name in names), None)


def read_distributed(folder: Folder) -> dict[str, Any]:
    with reading(folder.place(".metadata")):
        metadata = unpickle(io.BytesIO(folder.text(".metadata")))
        files = functools.cache(folder.data)
        pieces: dict[tuple[str, tuple[int, ...] | None], Any] = {}
        for index, stored in metadata.storage_data.items():
            if stored.fields.get("transform_descriptors"):
                raise CheckpointError(
                    f"{folder.label} was written with {stored.transform_descriptors}, which cannot be read."
                )
            offsets, place = index.fields.get("offset"), folder.place(stored.relative_path)
            with reading(place):
                window = Window(files(stored.relative_path), stored.offset, stored.length)
            pieces[index.fqn, None if offsets is None else tuple(offsets)] = functools.partial(
                read_bytes, window, place, nested=True
            )
        state: dict[Any, Any] = {}
        for name, entry in metadata.state_dict_metadata.items():
            value = _assembled(entry, name, pieces, folder.label) if "chunks" in entry.fields else pieces[name, None]()
            *parents, last = (metadata.planner_data or {}).get(name, (name,))
            functools.reduce(lambda level, key: level.setdefault(key, _Level()), parents, state)[last] = value
        return {key: _with_lists(value) for key, value in state.items()}


class _Level(dict[Any, Any]):
    """A container that flattening took apart. Its keys are numbers if it was a list."""


def _with_lists(value: Any) -> Any:
    if not isinstance(value, _Level):
        return value
    if all(isinstance(key, int) for key in value) and max(value) < len(value) + 1000:
        return [_with_lists(value.get(position)) for position in range(max(value) + 1)]
    return {key: _with_lists(item) for key, item in value.items()}


def _assembled(entry: Any, name: str, pieces: dict[Any, Any], place: str) -> Lazy:
    properties = entry.properties.fields
    dtype = properties["__state__"][0] if "__state__" in properties else properties["dtype"]
    shape = checked_shape(entry.size)
    boxes = [box for chunk in entry.chunks if volume(box := (checked_shape(chunk.offsets), checked_shape(chunk.sizes)))]
    if sum(map(volume, boxes)) != math.prod(shape) or any(overlap(box, whole(shape)) != box for box in boxes):
        raise ValueError(f"the chunks of {name} do not cover it")
    readers = [pieces[name, box[0]] for box in boxes]
    if any(len(reader.args[0]) < volume(box) * dtype.itemsize for reader, box in zip(readers, boxes, strict=True)):
        raise ValueError(f"{name} is larger than its data")

    def assemble() -> memoryview:
        with reading(place):
            array = np.empty(shape, f"V{dtype.itemsize}")
            for box, read in zip(boxes, readers, strict=True):
                array[slices(box, whole(shape))] = np.frombuffer(read().data[:], array.dtype).reshape(box[1])
            return array.reshape(-1).view(np.uint8).data

    return Lazy(dtype_name(dtype), shape, Materialized(math.prod(shape) * dtype.itemsize, assemble))
