"""Fingerprints of tensors that do not depend on how the tensors are sharded.

A fingerprint is a sum, modulo 2^64, of each element's bits times a weight that follows from its position. So every
rank can sum its own part, on its own device, and the parts add up. Like the hashes of blocks, it detects accidents.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from tensorkeep.format.boxes import Box, cover, slices, volume, whole, with_last_dimension
from tensorkeep.format.seal import digest
from tensorkeep.tensors import memory, shards
from tensorkeep.tensors.subclasses import subclass_fields, subclass_in

_MODULUS = 1 << 64
_SAMPLES = 64
_ELEMENTS_ON_HOST, _ELEMENTS_ON_DEVICE = 1 << 17, 1 << 21
"""How many are summed at a time. Each takes 8 bytes while that lasts."""


def plain_parts(value: Any) -> list[Any]:
    """The dense or sharded tensors that make up a value. It is empty for one that cannot have a fingerprint."""
    subclass = subclass_in(value)
    if subclass is not None:
        return [part for inner in subclass_fields(subclass)["tensors"].values() for part in plain_parts(inner)]
    if shards.is_sharded(value):
        return [] if shards.is_uneven(value) else [value]
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return []
    is_dense = value.layout == torch.strided and not (value.is_quantized or value.is_meta or value.is_nested)
    return [value] if is_dense else []


def local_sum(value: Any) -> int:
    """This rank's share of the fingerprint."""
    total = 0
    for number, part in enumerate(plain_parts(value)):
        pieces = shards.local_pieces(part) if shards.is_sharded(part) else [(part, whole(part.shape))]
        total += (2 * number + 1) * sum(_box_sum(tensor, box, tuple(part.shape)) for tensor, box in pieces)
    return total % _MODULUS


def quick_hash(value: Any) -> object:
    """A hash that tells whether this rank's part has changed, at a tenth of the cost of `local_sum`.

    None unless that part is contiguous and on the host.
    """
    tensors = [shards.held_here(part) for part in plain_parts(value)]
    if not all(map(memory.is_flat, tensors)):
        return None
    return [digest(memory.memory_of(tensor)) for tensor in tensors if tensor.numel()]


def samples(values: Mapping[str, Any]) -> dict[str, bytes]:
    """A few elements from all over this rank's part of each value. They leave a device in one copy for each dtype."""
    alike: dict[object, list[tuple[str, torch.Tensor]]] = defaultdict(list)
    for name, value in values.items():
        for tensor in map(shards.held_here, plain_parts(value)):
            if tensor.numel():
                sample = _spread_over(memory.copyable(tensor))
                alike[sample.device, sample.dtype].append((name, sample))
    found = dict.fromkeys(values, b"")
    for taken in alike.values():
        joined = torch.cat([sample for _, sample in taken]).cpu()
        data = memory.bytes_of(joined)[:]
        for name, sample in taken:
            found[name] += data[: sample.nbytes]
            data = data[sample.nbytes :]
    return found


def fingerprints(values: Mapping[str, Any], sums: Mapping[str, int]) -> dict[str, str]:
    """Add up the ranks' `local_sum` of each value. For sharded values this is collective on their process groups."""
    by_groups: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for name, value in values.items():
        by_groups[shards.splitting_groups(value)].append(name)
    totals: dict[str, int] = {}
    for groups, names in by_groups.items():
        vector = torch.from_numpy(np.array([sums[name] for name in names], np.uint64).view(np.int64))
        for group in groups:
            vector = vector.to("cpu" if "gloo" in dist.get_backend(group) else torch.accelerator.current_accelerator())
            dist.all_reduce(vector, group=group)
        totals.update(zip(names, vector.tolist(), strict=True))
    return {
        name: f"{memory.dtype_name(value.dtype)} {tuple(value.shape)} {totals[name] % _MODULUS:016x}"
        for name, value in values.items()
    }


def _spread_over(tensor: torch.Tensor) -> torch.Tensor:
    """A view of evenly spaced elements of its memory. An odd step reaches different columns of the usual widths."""
    extent = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    step = extent // _SAMPLES | 1
    return tensor.as_strided((1 + (extent - 1) // step,), (step,))


def _box_sum(tensor: torch.Tensor, box: Box, shape: tuple[int, ...]) -> int:
    if not tensor.numel():
        return 0
    words = _as_words(tensor.detach().resolve_conj().resolve_neg())
    count = words.shape[-1]
    box, shape = with_last_dimension(box, count), (*shape, count)
    weights = [_weights(dimension, size, words.device) for dimension, size in enumerate(shape)]
    step = _ELEMENTS_ON_HOST if words.is_cpu else _ELEMENTS_ON_DEVICE
    total = torch.zeros((), dtype=torch.int64, device=words.device)
    for start in range(0, volume(box), step):
        for piece in cover(box, start, min(start + step, volume(box))):
            terms = words[slices(piece, box)].to(torch.int64)
            # Each dimension in turn, from the last, is weighted and summed away.
            for weight, span in reversed(list(zip(weights, slices(piece, whole(shape)), strict=True))):
                terms = terms.squeeze(-1) if len(weight) == 1 else terms.mul_(weight[span]).sum(-1)
            total += terms
    return int(total)


def _as_words(tensor: torch.Tensor) -> torch.Tensor:
    """Each element as a last dimension of integers. At most 32 bits wide, so that no change of a high bit drops out."""
    dtype = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    return tensor.unsqueeze(-1).view(dtype)


@functools.lru_cache(maxsize=64)
def _weights(dimension: int, size: int, device: torch.device) -> torch.Tensor:
    """Odd numbers that look random. They are part of the format: the SplitMix64 mix of dimension and position."""
    mixed = (np.arange(1, size + 1, dtype=np.uint64) + np.uint64(dimension << 48)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy(((mixed ^ (mixed >> np.uint64(31))) | np.uint64(1)).view(np.int64)).to(device)
