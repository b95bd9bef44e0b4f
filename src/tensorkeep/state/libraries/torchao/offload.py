"""Save and restore a `CPUOffloadOptimizer`.

It copies the weights to the host once, leaves the copies out of its state dict, and writes them over the weights at
every step. So they need not be stored, but whatever restores the weights must reach them too.
"""

from __future__ import annotations

import functools
import inspect
import sys
from typing import TYPE_CHECKING, Any

import torch

from tensorkeep.format.optimizer_state import is_standard_state
from tensorkeep.format.tree import KeyPath, Node, fields
from tensorkeep.state.kinds.kind import Library
from tensorkeep.state.kinds.optimizers import OptimizerKind
from tensorkeep.state.libraries.torchao.joined import MODULE, Joined, in_usual_form, is_offloading
from tensorkeep.state.restore.plan import MODULES, Plan
from tensorkeep.tensors import private_torch

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.restore.walk import Context, Restore


class OffloadKind(OptimizerKind):
    def matches(self, cls: type) -> bool:
        return is_offloading(cls)

    def capture(self, capture: Capture, live: Any) -> Node:
        usual = in_usual_form(live)
        capture.names.add_copies(live.param_d2h_map)
        return super().capture(capture, usual)

    def plan(self, restore: Restore, live: Any, node: Node, context: Context) -> None:
        plan, usual = restore.plan, in_usual_form(live)
        plan.names.add_copies(live.param_d2h_map)
        # Another tool's file has the optimizer's own state dict.
        super().plan(restore, usual if is_standard_state(node) else live, node, context)
        # This comes after the optimizer's own restore, which fills the weights outside any module, and the gradients.
        restore.postpone(lambda: plan.later(functools.partial(_copy_weights_to_host, live)))
        if plan.policy.resuming:
            plan.later(functools.partial(_forget_unfinished_step, live), MODULES)
            restore.postpone(lambda: plan.later(functools.partial(_queue_gradients, live)))


class Torchao(Library):
    def in_usual_form(self, optimizer: Any) -> Any:
        return in_usual_form(optimizer)

    def weights_behind(self, optimizer: Any, held: list[torch.Tensor]) -> list[torch.Tensor]:
        return [optimizer.weights.get(one, one) for one in held] if isinstance(optimizer, Joined) else held

    def is_own_state_of(self, optimizer: Any, node: Node) -> bool:
        return is_offloading(type(optimizer)) and "offloaded" in fields(node)

    def plan_extension(self, plan: Plan, module: torch.nn.Module, node: Node, path: KeyPath) -> Node:
        """The optimizer may be no part of this restore, as when it starts afresh or only the model is loaded."""
        if MODULE in sys.modules:
            for optimizer in _offloaders_of(module):
                plan.later(functools.partial(_copy_weights_to_host, optimizer))
        return node


def _offloaders_of(module: torch.nn.Module) -> set[Any]:
    """Only the hook that sends a weight's gradient to the host leads from the weight to its optimizer."""
    hooks = {hook for parameter in module.parameters() for hook in private_torch.gradient_hooks(parameter)}
    own = [hook for hook in hooks if inspect.isfunction(hook) and hook.__module__ == MODULE]
    held = [value for hook in own for value in inspect.getclosurevars(hook).nonlocals.values()]
    return {value for value in held if is_offloading(type(value))}


def _copy_weights_to_host(optimizer: Any) -> None:
    for weight, on_host in optimizer.param_d2h_map.items():
        on_host.copy_(weight)


def _queue_gradients(optimizer: Any) -> None:
    """It steps only the weights whose gradients it has sent to the host. The rest of an accumulation may miss some."""
    for weight, on_host in optimizer.param_d2h_map.items():
        if weight.grad is not None:
            on_host.grad.copy_(weight.grad)
            optimizer.queue[weight] = optimizer.stream.record_event()


def _forget_unfinished_step(optimizer: Any) -> None:
    private_torch.mark_as_stepped(optimizer)
    optimizer.queue.clear()
    for weight in optimizer.param_d2h_map:
        weight.grad = None  # As its own zero_grad does.
