"""The running state of torchmetrics' metrics, which their `state_dict` leaves out unless it is made persistent."""

import copy
import functools
import sys
from typing import Any

import torch

from tensorkeep.format.tree import Entries, KeyPath, Node, fields, path_text, rewrapped, unwrap
from tensorkeep.state.kinds.kind import Library
from tensorkeep.state.libraries.private import require_names
from tensorkeep.state.restore.plan import Plan
from tensorkeep.tensors import private_torch

_COUNTERS = ("_update_count", "_num_vals_seen")
_OTHER_ATTRIBUTES = "tensorkeep"
"""The key in a metric's metadata that holds its counters and other tensors. In the state dict itself, they would make
a strict load fail."""


class Torchmetrics(Library):
    def keeps_state_in(self, module: torch.nn.Module) -> bool:
        return _is_group_of_metrics(module)

    def extend_state_dict(self, module: torch.nn.Module, state: dict[str, Any]) -> None:
        """Add to the module's state dict what it would hold if its metrics were persistent."""
        if not _is_group_of_metrics(module):
            return
        metadata = private_torch.metadata_of(state) or {}
        for name, metric in _metrics_in(module).items():
            running = metric.metric_state
            state.update({_key(name, key): value for key, value in running.items()})
            others = {
                key: value
                for key, value in vars(metric).items()
                if key in _COUNTERS or (torch.is_tensor(value) and key not in running and not key.startswith("_"))
            }
            metadata[name] = metadata.get(name, {}) | {_OTHER_ATTRIBUTES: others}

    def plan_extension(self, plan: Plan, module: torch.nn.Module, node: Node, path: KeyPath) -> Node:
        entries, stored = unwrap(node), fields(node)
        if not (isinstance(entries, Entries) and _is_group_of_metrics(module)):
            return node
        metadata = fields(fields(entries.extra).get("_metadata"))
        for name, child in list(module.named_modules()):
            # A tracker gains a copy of its metric at each epoch.
            while (
                isinstance(child, sys.modules["torchmetrics"].MetricTracker) and _key(name, str(len(child))) in metadata
            ):
                child.increment()
        persistent = module.state_dict().keys()
        lacks_state = False
        for name, metric in _metrics_in(module).items():
            nodes = fields(fields(metadata.get(name)).get(_OTHER_ATTRIBUTES))
            for key in metric.metric_state:
                if _key(name, key) in persistent:
                    continue
                if _key(name, key) in stored:
                    nodes[key] = stored.pop(_key(name, key))
                else:
                    lacks_state = True
            values = {key: plan.decoder.value(child) for key, child in nodes.items()}
            plan.later(functools.partial(_set_state, metric, values))
        if lacks_state:
            lack = "was saved without the running state of its metrics, which keep their live values"
            plan.warn(f"{path_text(path)} {lack}.")
        rest = Entries(entries.kind, list(stored), list(stored.values()), entries.extra)
        return rewrapped(node, rest)


def _is_metric(value: object) -> bool:
    torchmetrics = sys.modules.get("torchmetrics")
    return torchmetrics is not None and isinstance(value, torchmetrics.Metric)


def _is_group_of_metrics(module: torch.nn.Module) -> bool:
    """Whether this is a metric, or a container that holds nothing else, as against a network that has a metric."""
    if _is_metric(module):
        return True
    if "torchmetrics" not in sys.modules or next(module.parameters(recurse=False), None) is not None:
        return False
    children = list(module.children())
    return bool(children) and all(map(_is_group_of_metrics, children))


def _metrics_in(module: torch.nn.Module) -> dict[str, Any]:
    metrics = {name: child for name, child in module.named_modules() if _is_metric(child)}
    running = getattr(sys.modules.get("torchmetrics.wrappers"), "Running", ())
    for metric in metrics.values():
        require_names("torchmetrics", metric, "_update_count", "_computed")
        if isinstance(metric, running):
            require_names("torchmetrics", metric, "_num_vals_seen")
    return metrics


def _set_state(metric: Any, values: dict[str, Any]) -> None:
    """Each metric gets copies. The saved metrics of a collection shared tensors, and would count each batch twice."""
    for key, value in values.items():
        if isinstance(value, list):
            setattr(metric, key, [_copy_to(metric.device, item) for item in value])
        else:
            setattr(metric, key, _copy_to(metric.device, value))
    metric._computed = None


def _copy_to(device: torch.device, value: Any) -> Any:
    return value.to(device, copy=True) if torch.is_tensor(value) else copy.deepcopy(value)


def _key(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key
