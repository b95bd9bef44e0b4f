"""Put stored values into a live tensor: straight into its memory, through a copy on the host, or as a subclass."""

import functools
from typing import Any

import torch

from tensorkeep.errors import UnsupportedValueError
from tensorkeep.format.boxes import overlap, slices, whole
from tensorkeep.format.tree import SUBCLASS_CONTEXT, Array, Entries, KeyPath, Node, arrays, fields, is_subclass_node
from tensorkeep.state.restore.live_tensors import is_dense, is_meta, same_bytes
from tensorkeep.state.restore.plan import MODULES, Plan
from tensorkeep.tensors import memory, private_torch, shards
from tensorkeep.tensors.subclasses import subclass_fields, subclass_in
from tensorkeep.values.classes import class_name
from tensorkeep.values.compare import small_values
from tensorkeep.values.encode import Encoder


def decode_on_host(plan: Plan, node: Node) -> torch.Tensor:
    """A new tensor with the stored values. It is kept on the host until it is copied, to spare the GPU's memory."""
    if isinstance(node, Array) and node.kind == "ndarray":
        return torch.from_numpy(plan.decoder.value(node))
    value: torch.Tensor = plan.decoder.tensor(node, "cpu") if isinstance(node, Array) else plan.decoder.value(node)
    return value


def fill_live(plan: Plan, node: Node, live: Any, path: KeyPath) -> None:
    """Plan to overwrite a live tensor. The caller has checked that the shapes agree."""
    if is_meta(live):
        raise meta_device_error(plan, path)
    if isinstance(node, Array) and plan.bind(node, live, cast=True):
        return
    if is_subclass_node(node):
        if not bind_subclass(plan, node, live):
            plan.later(functools.partial(live.copy_, new_subclass(plan, node, live)), MODULES)
        return
    value = decode_on_host(plan, node)
    if shards.is_sharded(live):
        plan.later(functools.partial(copy_overlap, plan, live, value), MODULES)
        return
    if value.layout != live.layout or value.is_quantized != live.is_quantized:
        lines = [f"saved {_layout_name(value)}, live {_layout_name(live)}"]
        raise plan.mismatch(path, lines, "Make the live tensor as it was saved.")
    if is_dense(live) and memory.is_expanded(live):
        _fill_expanded(plan, value, live, path)
    else:
        plan.later(functools.partial(_copy, live, value), MODULES)


def meta_device_error(plan: Plan, path: KeyPath) -> Exception:
    return plan.mismatch(path, ["the live tensor is on the meta device"], "Give it memory first, as with to_empty().")


def _fill_expanded(plan: Plan, value: torch.Tensor, live: torch.Tensor, path: KeyPath) -> None:
    """An expanded tensor shows the same memory many times, so it can only take values that repeat in the same way."""
    plan.read_new()
    distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in live.stride())
    if not same_bytes(value[distinct].expand_as(value), value):
        lines = ["the live tensor is expanded, and the saved values do not repeat that way"]
        raise plan.mismatch(path, lines, "Make it contiguous() first.")
    plan.later(functools.partial(_copy, live.detach()[distinct], value[distinct]), MODULES)


def _copy(target: torch.Tensor, value: torch.Tensor) -> None:
    if target.layout not in (torch.strided, torch.sparse_coo):
        # The compressed sparse layouts can copy only between tensors with equally many entries.
        target.resize_as_sparse_(value.to(target.device))
    target.copy_(value)


def copy_overlap(plan: Plan, live: Any, value: torch.Tensor) -> None:
    """Copy the elements that both shapes have. A sharded tensor takes only those that this rank holds."""
    if not live.shape:
        value = value.reshape(())
    pieces = (
        shards.local_pieces(live, plan.policy.uneven_boxes) if shards.is_sharded(live) else [(live, whole(live.shape))]
    )
    value_box = whole(value.shape)
    for local, live_box in pieces:
        common = overlap(live_box, value_box)
        if common:
            local[slices(common, live_box)].copy_(value[slices(common, value_box)])


def _layout_name(tensor: torch.Tensor) -> str:
    return "quantized" if tensor.is_quantized else str(tensor.layout)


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
    return private_torch.sharded_like(tensor, template) if shards.is_dtensor(template) else tensor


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
