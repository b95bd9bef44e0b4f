"""Put stored values into a live tensor, through a copy on the host if they cannot be read straight into it."""

import functools
from typing import Any

import torch

from tensorkeep.format.boxes import overlap, slices, whole
from tensorkeep.format.tree import Array, KeyPath, Node, is_subclass_node
from tensorkeep.state.live_tensors import is_dense, is_meta, same_bytes
from tensorkeep.state.plan import MODULES, Plan
from tensorkeep.state.subclasses import bind_subclass, new_subclass
from tensorkeep.tensors import memory, shards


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
    pieces = shards.local_pieces(live, plan.uneven_boxes) if shards.is_sharded(live) else [(live, whole(live.shape))]
    value_box = whole(value.shape)
    for local, live_box in pieces:
        common = overlap(live_box, value_box)
        if common:
            local[slices(common, live_box)].copy_(value[slices(common, value_box)])


def _layout_name(tensor: torch.Tensor) -> str:
    return "quantized" if tensor.is_quantized else str(tensor.layout)
