"""Plan the restore of a generator, and of any object of which only its own `load_state_dict` is known."""

import functools
from typing import Any

import torch

from tensorkeep.errors import StateWarning
from tensorkeep.format.tree import KeyPath, Node, fields, path_text, unwrap
from tensorkeep.state import generators, graph
from tensorkeep.state.in_place import keeping_identities
from tensorkeep.state.kinds import Kind
from tensorkeep.state.live_tensors import is_dense, live_identity
from tensorkeep.state.nodes import saved_settings
from tensorkeep.state.optimizers import finish_resume
from tensorkeep.state.plan import CHECK_THE_NAME, MODULES, THE_REST, Merge, Plan
from tensorkeep.state.schedulers import check_scheduler, follow_groups, is_scheduler
from tensorkeep.tensors import private_torch
from tensorkeep.tensors.memory import is_expanded

_STATE_DICT = graph.Search(lambda value: isinstance(value, (dict, list, tuple)), max_depth=6, max_items=1000)


def plan_generator(plan: Plan, live: Any, node: Node, path: KeyPath) -> None:
    state = plan.decoder.load(unwrap(node))
    try:
        generators.set_state(generators.blank_like(live), state)
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
        lines = [f"the saved state is another generator's ({error})"]
        raise plan.mismatch(path, lines, "Use the sort that was saved.") from None
    plan.later(functools.partial(generators.set_state, live, state))


def plan_state_dict(plan: Plan, live: Any, kind: Kind, node: Node, path: KeyPath, merge: Merge) -> None:
    current = live.state_dict()
    if kind == "optimizer" and not _may_be_state_of(live, current, node):
        raise plan.mismatch(path, ["the saved value is not this optimizer's state"], CHECK_THE_NAME)
    state = merge(current, unwrap(node), path)
    if is_scheduler(live):
        check_scheduler(plan, live, node, state, path)
    if isinstance(live, torch.optim.lr_scheduler.LRScheduler) and live.optimizer in plan.regrouped:
        plan.later(functools.partial(follow_groups, live.optimizer, state, current))
    phase = MODULES if kind == "module" else THE_REST
    plan.later(functools.partial(_load_state_dict, plan, live, current, state), phase)
    if isinstance(live, torch.amp.GradScaler):
        plan.later(functools.partial(_reset_scaler, plan, live, path))


def _load_state_dict(plan: Plan, live: Any, before: Any, state: Any) -> None:
    """`before` is the state dict that the object gave when the restore was planned."""
    old, new = _tensors_in(before), _tensors_in(state)
    pairs = {path: (old[path], new[path]) for path in old if path in new and old[path].shape == new[path].shape}
    versions_before = [private_torch.version_of(tensor) for tensor, _ in pairs.values()]
    with keeping_identities(live):
        live.load_state_dict(state)
    versions_after = [private_torch.version_of(tensor) for tensor, _ in pairs.values()]
    if pairs and versions_after == versions_before:  # The load has written to none of the object's tensors.
        _fill_if_ignored(live, pairs)
    if plan.resuming and isinstance(live, torch.optim.Optimizer):
        finish_resume(live)


def _fill_if_ignored(live: Any, pairs: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copy the new values into the old tensors, unless the load has replaced some of those.

    `torch.distributed.checkpoint` fills a state dict in place. So the `load_state_dict` of an object that was written
    for it may ignore the tensors that it is given.
    """
    now = _tensors_in(live.state_dict())
    if all(path in now and live_identity(now[path]) == live_identity(old) for path, (old, _) in pairs.items()):
        for old, new in pairs.values():
            old.copy_(new)


def _tensors_in(state: Any) -> dict[tuple[Any, ...], torch.Tensor]:
    found = graph.walk([state], _STATE_DICT)
    return {path: value for value, path, _ in found if isinstance(value, torch.Tensor) and _is_writable(value)}


def _is_writable(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not (tensor.is_inference() or is_expanded(tensor))


def _reset_scaler(plan: Plan, scaler: torch.amp.GradScaler, path: KeyPath) -> None:
    """The live scaler may be between `unscale_` and `update`, which `load_state_dict` does not undo."""
    if not scaler.is_enabled():
        return
    try:
        private_torch.forget_unfinished_step(scaler)
    except private_torch.MissingFromTorch as error:
        message = f"{error} If {path_text(path)} was in the middle of a step, it may refuse the next one."
        plan.warnings.append(StateWarning(message))


def _may_be_state_of(optimizer: Any, current: Any, node: Node) -> bool:
    """An optimizer's own state dict may have gained keys since it was made."""
    saved_class = saved_settings(node).get("class")
    return saved_class == type(optimizer).__name__ or fields(node).keys() == current.keys()
