"""NumPy arrays: their bytes, and the names of their dtypes."""

import functools
import math
from typing import Any

import numpy as np

from tensorkeep.format.boxes import cover, slices, volume, whole


@functools.lru_cache(maxsize=256)
def dtype_name(dtype: np.dtype[Any]) -> str:
    """Numbers in this machine's byte order are named as torch names them."""
    return dtype.name if dtype.kind in "biufc" and dtype.isnative else dtype.str


def memory_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data if array.nbytes else memoryview(b"")


class GatheredArray:
    """The bytes of a strided array, gathered a range at a time."""

    def __init__(self, array: np.ndarray) -> None:
        self._bytes = array[..., np.newaxis].view(np.uint8)

    def __len__(self) -> int:
        return self._bytes.size

    def __getitem__(self, span: slice, /) -> memoryview:
        start, stop, _ = span.indices(len(self))
        flat = np.empty(stop - start, np.uint8)
        unfilled = flat
        everything = whole(self._bytes.shape)
        for box in cover(everything, start, stop):
            _, shape = box
            unfilled[: volume(box)].reshape(shape)[...] = self._bytes[slices(box, everything)]
            unfilled = unfilled[volume(box) :]
        return flat.data


def bytes_of(array: np.ndarray) -> memoryview | GatheredArray:
    return memory_of(array) if array.flags.c_contiguous or not array.nbytes else GatheredArray(array)


def allocate(name: str, shape: tuple[int, ...], nbytes: int) -> np.ndarray:
    dtype = np.dtype(name)
    if dtype.hasobject or dtype.kind == "T" or dtype.itemsize * math.prod(shape) != nbytes:
        raise ValueError(f"{nbytes} bytes are not a {name} array of shape {shape}")
    return np.empty(shape, dtype)


def record_fields(array: np.ndarray) -> dict[str, Any]:
    descriptor = np.lib.format.dtype_to_descr(array.dtype)
    return {"descr": descriptor, "aligned": array.dtype.isalignedstruct, "data": array.view(f"V{array.itemsize}")}


def build_records(fields: dict[str, Any]) -> np.ndarray:
    dtype = np.lib.format.descr_to_dtype(fields["descr"])
    if fields["aligned"]:
        # A descriptor has the offsets of an aligned dtype, but does not say that it is aligned.
        members: Any = dtype.fields
        names = dtype.names or ()
        layout: Any = {
            "names": names,
            "formats": [members[name][0] for name in names],
            "offsets": [members[name][1] for name in names],
            "itemsize": dtype.itemsize,
        }
        dtype = np.dtype(layout, align=True)
    records: np.ndarray = fields["data"].view(dtype)
    return records


def object_fields(array: np.ndarray) -> dict[str, Any]:
    return {"shape": array.shape, "items": list(array.flat)}


def build_objects(fields: dict[str, Any]) -> np.ndarray:
    return np.fromiter(fields["items"], object, len(fields["items"])).reshape(fields["shape"])
