"""DDP sorts its gradient buckets after its first step, and their layout decides the last bit of each sum.

A resumed run's first step is its DDP's first too, so it is shown the order that the saved one had found.
"""

import re
import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

_known: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def _wrappers(module: torch.nn.Module) -> list[Any]:
    return [child for child in module.modules() if isinstance(child, DistributedDataParallel)]


def bucket_orders(module: torch.nn.Module) -> dict[str, str] | None:
    orders = {}
    for number, wrapper in enumerate(_wrappers(module)):
        if order := _known.get(wrapper) or _logged_order(wrapper):
            orders[f"buckets {number}"] = _known[wrapper] = order
    return orders or None


def _logged_order(wrapper: Any) -> str | None:
    if wrapper.logger is None or wrapper.static_graph or wrapper.find_unused_parameters:
        return None
    wrapper.logger.set_runtime_stats_and_log()  # DDP itself does this only as its next step begins
    data = wrapper._get_ddp_logging_data()
    order: str | None = data.get("rebuilt_per_bucket_param_indices")
    return order or data.get("prev_iteration_grad_ready_order_indices")


def replay_bucket_orders(module: torch.nn.Module, orders: dict[str, str]) -> None:
    """Collective: it reduces one set of empty gradients. A communication hook might count that, so none may be set."""
    for number, wrapper in enumerate(_wrappers(module)):
        order = [int(index) for index in re.findall(r"\d+", orders.get(f"buckets {number}", ""))]
        fixed = wrapper._has_rebuilt_buckets or wrapper.static_graph or wrapper.find_unused_parameters
        if (
            order
            and not (fixed or wrapper._comm_hooks)
            and sorted(order) == list(range(len(wrapper._build_params_for_reducer()[0])))
        ):
            _mark_ready(wrapper, order)
            _known[wrapper] = orders[f"buckets {number}"]


def _mark_ready(wrapper: Any, order: list[int]) -> None:
    if not (rebuilt := wrapper.reducer._rebuild_buckets()):  # it may have had its first step already
        with torch.enable_grad():
            wrapper.reducer.prepare_for_backward([])
            trigger = torch.zeros((), requires_grad=True)  # the reducer only works inside a backward pass
            trigger.register_hook(lambda _: [wrapper.reducer._autograd_hook(index) for index in order] and None)
            trigger.backward()
        rebuilt = wrapper.reducer._rebuild_buckets()
    wrapper._has_rebuilt_buckets = rebuilt
    wrapper.zero_grad(set_to_none=True)
