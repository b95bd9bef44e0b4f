"""Plan the restore of a tensor subclass, such as a quantized weight or the state of an 8-bit optimizer."""

from typing import Any

import torch

from tensorkeep.errors import UnsupportedValueError
from tensorkeep.format.tree import SUBCLASS_CONTEXT, Array, Entries, Node, arrays, fields, is_subclass_node
from tensorkeep.state.plan import Plan
from tensorkeep.tensors import memory, shards
from tensorkeep.tensors.subclasses import subclass_fields, subclass_in
from tensorkeep.values.classes import class_name
from tensorkeep.values.compare import small_values
from tensorkeep.values.encode import Encoder


def bind_subclass(plan: Plan, node: Node, live: Any) -> bool:
    """Arrange for the inner tensors to be read in place. Returns False unless nothing else differs between the two."""
    pairs = _inner_pairs(node, live)
    return pairs is not None and all(plan.bind(array, tensor) for array, tensor in pairs)


def new_subclass(plan: Plan, node: Node, template: Any) -> torch.Tensor:
    """A new tensor from the node, on the device of `template` and sharded as that is."""
    live = subclass_in(template)
    if live is not None:
        plan.decoder.known_classes.add(type(live))
    outer_device, plan.decoder.device = plan.decoder.device, template.device
    tensor: torch.Tensor = plan.decoder.value(node)
    plan.decoder.device = outer_device
    return shards.sharded_like(tensor, template) if shards.is_dtensor(template) else tensor


def local_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """The shape that is stored. A subclass cannot be cut anew, so each rank stores its part as a tensor of its own."""
    subclass = subclass_in(tensor)
    return tuple((tensor if subclass is None else subclass).shape)


def _inner_pairs(node: Node, live: Any) -> list[tuple[Array, torch.Tensor]] | None:
    subclass = subclass_in(live)
    if subclass is None:
        if not (isinstance(node, Array) and isinstance(live, torch.Tensor)):
            return None
        return [(node, live)] if (node.shape, node.dtype) == (live.shape, memory.dtype_name(live.dtype)) else None
    if not (isinstance(node, Entries) and is_subclass_node(node) and node.extra == class_name(type(subclass))):
        return None
    stored, current = fields(node), subclass_fields(subclass)
    inner = fields(stored["tensors"])
    if inner.keys() != current["tensors"].keys() or not _same_context(stored[SUBCLASS_CONTEXT], current):
        return None
    pairs = []
    for name, tensor in current["tensors"].items():
        found = _inner_pairs(inner[name], tensor)
        if found is None:
            return None
        pairs += found
    return pairs


def _same_context(stored: Node, current: dict[str, Any]) -> bool:
    try:
        live = Encoder().encode(current[SUBCLASS_CONTEXT])
    except UnsupportedValueError:
        return False
    return not arrays(stored) and list(small_values(stored)) == list(small_values(live))
