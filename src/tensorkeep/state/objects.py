"""Plan the restore of a generator, and of any object of which only its own `load_state_dict` is known."""

import functools
from typing import Any

import torch

from tensorkeep.errors import StateWarning
from tensorkeep.format.tree import (
    Node,
    Path,
    State,
    fields,
    path_text,
    unwrap,
)
from tensorkeep.state import generators
from tensorkeep.state.in_place import keeping_identities
from tensorkeep.state.kinds import Kind
from tensorkeep.state.optimizers import finish_resume
from tensorkeep.state.plan import (
    CHECK_THE_NAME,
    MODULES,
    THE_REST,
    Merge,
    Plan,
)
from tensorkeep.state.schedulers import check_scheduler
from tensorkeep.tensors import private_torch


def plan_generator(plan: Plan, live: Any, node: Node, path: Path) -> None:
    state = plan.decoder.load(unwrap(node))
    try:
        generators.set_state(generators.blank_like(live), state)
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
        lines = [f"the saved state is another generator's ({error})"]
        raise plan.mismatch(path, lines, "Use the sort that was saved.") from None
    plan.later(functools.partial(generators.set_state, live, state))


def plan_state_dict(plan: Plan, live: Any, kind: Kind, node: Node, path: Path, merge: Merge) -> None:
    current = live.state_dict()
    if kind == "optimizer" and not _may_be_state_of(live, current, node):
        raise plan.mismatch(path, ["the saved value is not this optimizer's state"], CHECK_THE_NAME)
    state = merge(current, unwrap(node), path)
    check_scheduler(plan, live, node, state, path)
    plan.later(functools.partial(_load_state_dict, plan, live, state), MODULES if kind == "module" else THE_REST)
    if isinstance(live, torch.amp.GradScaler):
        plan.later(functools.partial(_reset_scaler, plan, live, path))


def _load_state_dict(plan: Plan, live: Any, state: Any) -> None:
    with keeping_identities(live):
        live.load_state_dict(state)
    if plan.resuming and isinstance(live, torch.optim.Optimizer):
        finish_resume(live)


def _reset_scaler(plan: Plan, scaler: torch.amp.GradScaler, path: Path) -> None:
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
    saved_class = (node.settings or {}).get("class") if isinstance(node, State) else None
    return saved_class == type(optimizer).__name__ or fields(node).keys() == current.keys()
