"""Put stored values into a live tensor that cannot simply be read into."""

import torch

from tensorkeep.blocks.boxes import overlap, slices, whole
from tensorkeep.blocks.tree import Array, Node, Path
from tensorkeep.state.plan import MODULES, Plan, is_dense
from tensorkeep.values import memory, shards


def decode_on_host(plan: Plan, node: Node) -> torch.Tensor:
    """A new tensor with the stored values. One of another dtype waits on the host, to spare the GPU's memory."""
    if isinstance(node, Array) and node.kind == "ndarray":
        return torch.from_numpy(plan.decoder.value(node))
    value: torch.Tensor = plan.decoder.tensor(node, "cpu") if isinstance(node, Array) else plan.decoder.value(node)
    return value


def fill_live(plan: Plan, node: Node, live: torch.Tensor, path: Path) -> None:
    """The shapes are known to agree."""
    if live.is_meta:
        raise plan.mismatch(
            path, ["the live tensor is on the meta device"], "Give it memory first, as with to_empty()."
        )
    if isinstance(node, Array) and plan.bind(node, live):
        return
    value = decode_on_host(plan, node)
    if value.layout != live.layout or value.is_quantized != live.is_quantized:
        raise plan.mismatch(
            path, [f"saved {_sort(value)}, live {_sort(live)}"], "Make the live tensor as it was saved."
        )
    target = live
    if is_dense(live) and memory.is_expanded(live):
        plan.read_new()
        once = tuple(slice(1 if stride == 0 else None) for stride in live.stride())
        if not same_bytes(value[once].expand_as(value), value):
            lines = ["the live tensor is expanded, and the saved values do not repeat that way"]
            raise plan.mismatch(path, lines, "Make it contiguous() first.")
        target, value = live.detach()[once], value[once]
    plan.later(lambda: _copy(target, value), MODULES)


def same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dtype == second.dtype and memory.bytes_of(first)[:] == memory.bytes_of(second)[:]


def _copy(target: torch.Tensor, value: torch.Tensor) -> None:
    if target.layout not in (torch.strided, torch.sparse_coo):  # these copy only between equal numbers of entries
        target.resize_as_sparse_(value.to(target.device))
    if shards.is_sharded(target):
        copy_overlap(target, value)
    else:
        target.copy_(value)


def copy_overlap(live: torch.Tensor, value: torch.Tensor) -> None:
    """Copy what both shapes have, of which a sharded tensor takes its own box."""
    value = value if live.dim() else value.reshape(())
    local, box = shards.local_share(live) if shards.is_sharded(live) else (live, whole(live.shape))
    if common := overlap(box, whole(value.shape)):
        local[slices(common, box)].copy_(value[slices(common, whole(value.shape))])


def _sort(tensor: torch.Tensor) -> str:
    return "quantized" if tensor.is_quantized else str(tensor.layout)
