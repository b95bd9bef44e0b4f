"""The folders that `torch.distributed.checkpoint` writes."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from tensorkeep.blocks.payload import Bytes
from tensorkeep.errors import DamagedError
from tensorkeep.foreign.failures import Malformed, Unsupported, reading
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.formats import read_file
from tensorkeep.foreign.lazy import Lazy, checked_shape
from tensorkeep.foreign.open_file import FileValue, OpenFile
from tensorkeep.foreign.regions import Window
from tensorkeep.format.boxes import Box, cover, extent, overlap, slices, volume, whole
from tensorkeep.tensors.memory import dtype_name

METADATA_FILE = ".metadata"

_MAX_LIST_GAPS = 1000
"""Integer keys with more gaps than this stay a dict, so that one huge key cannot make a huge list."""


class _Chunk(NamedTuple):
    """A range of a data file. It is a torch.save file of its own, with a slice of a tensor or one other value."""

    data: Window
    place: str

    def read(self) -> FileValue:
        return read_file(self.data, self.place, in_ranges=True)


_Chunks = dict[tuple[str, tuple[int, ...] | None], _Chunk]
"""The key is a value's flattened name and the chunk's offsets in the tensor, or None if the value is no tensor."""


class _Container(dict[Any, Any]):
    """A dict or list that torch took apart when it flattened the state. The keys of a list are its positions."""


def read_distributed(folder: Folder) -> FileValue:
    if not folder.is_file(METADATA_FILE):
        raise DamagedError(
            f"{folder.place(METADATA_FILE)} is missing, and the shards cannot be put together without it. "
            "Either the save did not finish, or a copy left out this hidden file."
        )
    with reading(folder.place(METADATA_FILE)):
        metadata = read_file(memoryview(folder.small_file(METADATA_FILE)), folder.place(METADATA_FILE)).value
        chunks = _find_chunks(folder, metadata)
        state: dict[Any, Any] = {}
        files: list[OpenFile] = []
        for name, entry in metadata.state_dict_metadata.items():
            if "chunks" in entry.fields:
                value = _tensor(entry, name, chunks, folder.label)
            else:
                read = chunks[name, None].read()
                value = read.value
                files += read.files
            path = (metadata.planner_data or {}).get(name, (name,))
            _insert(state, path, value)
        return FileValue({key: _restore_containers(value) for key, value in state.items()}, files)


def _find_chunks(folder: Folder, metadata: Any) -> _Chunks:
    open_file = functools.cache(folder.data)
    chunks: _Chunks = {}
    for index, stored in metadata.storage_data.items():
        if stored.fields.get("transform_descriptors"):
            raise Unsupported(f"was written with {stored.transform_descriptors}, which cannot be read")
        offsets = index.fields.get("offset")
        place = folder.place(stored.relative_path)
        with reading(place):
            window = Window(open_file(stored.relative_path), stored.offset, stored.length)
        chunks[index.fqn, None if offsets is None else tuple(offsets)] = _Chunk(window, place)
    return chunks


def _insert(state: dict[Any, Any], path: Any, value: Any) -> None:
    *parents, last = path
    container = state
    for key in parents:
        container = container.setdefault(key, _Container())
    container[last] = value


def _restore_containers(value: Any) -> Any:
    if not isinstance(value, _Container):
        return value
    if all(isinstance(key, int) for key in value) and max(value) < len(value) + _MAX_LIST_GAPS:
        return [_restore_containers(value.get(position)) for position in range(max(value) + 1)]
    return {key: _restore_containers(item) for key, item in value.items()}


def _tensor(entry: Any, name: str, chunks: _Chunks, place: str) -> Lazy:
    """Check that the chunks make up the tensor, and return one that is put together when it is read."""
    properties = entry.properties.fields
    dtype = properties["__state__"][0] if "__state__" in properties else properties["dtype"]
    shape = checked_shape(entry.size)
    boxes = [(checked_shape(chunk.offsets), checked_shape(chunk.sizes)) for chunk in entry.chunks]
    boxes = [box for box in boxes if volume(box)]
    if sum(map(volume, boxes)) != math.prod(shape) or any(overlap(box, whole(shape)) != box for box in boxes):
        raise Malformed(f"the chunks of {name} do not cover it")
    pieces = [((offsets, sizes), chunks[name, offsets]) for offsets, sizes in boxes]
    if any(len(chunk.data) < volume(box) * dtype.itemsize for box, chunk in pieces):
        raise Malformed(f"{name} is larger than its data")
    return Lazy(dtype_name(dtype), shape, _Assembled(shape, dtype.itemsize, pieces, place))


class _Assembled:
    """The bytes of a tensor. Reading a range of them reads only that range of its chunks."""

    def __init__(self, shape: tuple[int, ...], width: int, pieces: list[tuple[Box, _Chunk]], place: str) -> None:
        # With the bytes of an element as one more dimension, any range of bytes is a few boxes.
        self._whole = whole((*shape, width))
        self._chunks = {((*offsets, 0), (*sizes, width)): chunk for (offsets, sizes), chunk in pieces}
        self._opened: dict[Box, Bytes] = {}
        self._place = place

    def __len__(self) -> int:
        return volume(self._whole)

    def __getitem__(self, span: slice, /) -> memoryview:
        start, stop, _ = span.indices(len(self))
        result = np.empty(max(0, stop - start), np.uint8)
        done = 0
        with reading(self._place):
            for wanted in cover(self._whole, start, stop):
                _, sizes = wanted
                self._fill(result[done : done + volume(wanted)].reshape(sizes), wanted)
                done += volume(wanted)
        return result.data

    def _fill(self, target: np.ndarray[Any, Any], wanted: Box) -> None:
        """The wanted box is one range of the tensor, so what a chunk has of it is one range of that chunk."""
        for box in self._chunks:
            shared = overlap(wanted, box)
            if shared:
                first, last = extent(shared, box)
                _, sizes = shared
                target[slices(shared, wanted)] = np.frombuffer(self._data(box)[first:last], np.uint8).reshape(sizes)

    def _data(self, box: Box) -> Bytes:
        if box not in self._opened:
            chunk = self._chunks[box]
            data = chunk.read().value.data
            if len(data) != volume(box):
                raise Malformed(f"a chunk in {chunk.place} has {len(data):,} bytes of {volume(box):,}")
            self._opened.setdefault(box, data)  # Threads must share one, since it adds up the CRC of what they read.
        return self._opened[box]
