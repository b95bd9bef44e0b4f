"""A fingerprint of the batches of an epoch, which shows whether a replay gives what the training had.

It samples a few values of each batch. It leaves out whatever may differ between two jobs that read the same data: the
order of a dict's keys, sets, objects' addresses and the folders in a path.
"""

import itertools
import marshal
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from tensorkeep.errors import StateWarning, warn

_ELEMENTS = 64
"""About how many elements of an array are read, or characters of a text."""
_ITEMS = 16
"""About how many items of a list are read."""
_LEAVES = 128
_DEPTH = 5


class _Mark(NamedTuple):
    digest: int = 0
    on_device: bool = False
    """Whether some tensors were not read, because that would wait for their device."""


def record(detail: dict[str, Any], batch: Any) -> None:
    """Add a batch to the `mark` of a position's detail. Do so before the training has it, which may change it."""
    mark = _Mark(*detail.get("mark") or ())
    leaves = list(itertools.islice(_leaves(batch, _DEPTH), _LEAVES))
    # Later versions of this format depend on which objects are shared.
    digest = xxhash.xxh3_64_intdigest(marshal.dumps(leaves, 2), seed=mark.digest) >> 1
    detail["mark"] = [digest, mark.on_device or None in leaves]


def replay(batches: Iterable[Any], count: int, detail: dict[str, Any]) -> str | None:
    """Throw away the `count` batches that the training has had. Returns how they differ from those, if they do."""
    again: dict[str, Any] = {"mark": None}
    discarded = 0
    for batch in itertools.islice(batches, count):
        record(again, batch)
        discarded += 1
    saved, detail["mark"] = detail.get("mark"), again["mark"]
    if discarded < count:
        return (
            f"The data ended after {discarded} of the {count} batches that were to be replayed, so the rest of this "
            "epoch is skipped."
        )
    if not saved or not count:
        return None
    before, now = _Mark(*saved), _Mark(*again["mark"])
    if before.on_device != now.on_device or before == now:
        return None
    return (
        f"The {count} batches that were replayed are not those that the training had, so rows of this epoch may "
        "repeat or be missed."
    )


def warn_of_difference(difference: str | None) -> None:
    if difference:
        warn(
            StateWarning(
                f"{difference} A replay needs data that gives the same batches each time it is read. Let its order "
                "depend on a fixed seed and set_epoch, or give it state_dict and load_state_dict."
            )
        )


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    """Plain values that stand for this one. None stands for a tensor on a device."""
    if isinstance(value, torch.Tensor):
        yield from _tensor_leaves(value)
    elif isinstance(value, (np.ndarray, np.generic)):
        sample = _sample(np.asarray(value))
        if value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
            yield value.shape, sample
        elif depth:
            yield from _leaves(sample, depth - 1)
    elif isinstance(value, str):
        yield value.rpartition("/")[2][-_ELEMENTS:]  # The data may lie in another folder for the next job.
    elif isinstance(value, bytes):
        yield value[:: len(value) // _ELEMENTS + 1]
    elif type(value) in (bool, int, float):
        yield value
    elif depth:
        for item in _items(value):
            yield from _leaves(item, depth - 1)


def _tensor_leaves(tensor: torch.Tensor) -> Iterator[Any]:
    if tensor.is_nested:
        return
    yield tuple(tensor.shape)
    if not tensor.is_cpu:
        yield None
    elif tensor.layout is torch.strided and not tensor.is_quantized:
        # A subclass that dispatches for itself, such as DTensor, may have no memory of its own.
        has_memory = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if has_memory:
            yield _sample(tensor.as_subclass(torch.Tensor))


def _sample(array: Any) -> Any:
    """A grid of elements, away from the edges, which are often padding. Nothing else is read or copied."""
    long_axes = sum(length > 1 for length in array.shape)
    if not long_axes:
        return array.tolist()
    per_axis = round(_ELEMENTS ** (1 / long_axes))
    strides = [max(1, -(-length // per_axis)) for length in array.shape]
    return array[tuple(slice(stride // 2, None, stride) for stride in strides)].tolist()


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, (list, tuple)):
        return itertools.islice(value, 0, None, len(value) // _ITEMS + 1)
    if isinstance(value, Mapping):
        keys = [key for key in value.keys() if isinstance(key, (str, int))]  # noqa: SIM118 (TensorDict iterates rows.)
        return (value[key] for key in sorted(keys, key=str))
    # Of any other object, only arrays and lists are likely to be data.
    attributes = sorted(getattr(value, "__dict__", {}).items())
    return [item for _, item in attributes if isinstance(item, (torch.Tensor, np.ndarray, list))]
