"""What happens when the user gives us a piece of an engine, such as its model, and not the engine."""

import functools
from typing import Any

import torch

from tensorkeep.errors import UnsupportedValueError
from tensorkeep.format.tree import KeyPath, path_text
from tensorkeep.state.deepspeed import internals
from tensorkeep.state.deepspeed.weights import EngineWeights
from tensorkeep.state.kinds import kind_of
from tensorkeep.state.plan import OPTIMIZERS, Plan

_REMEDY = "Give the engine instead, as in track(engine=engine): it includes the model, the optimizer and the scheduler"


def deepspeed_obstacle(live: Any, *, weights_suffice: bool = False) -> str | None:
    """Why DeepSpeed keeps this object from being saved and resumed, with the remedy. None if it does not.

    With `weights_suffice`, a model need only hold its weights, in whatever precision.
    """
    if internals.engine_class() is None or isinstance(live, EngineWeights):
        return None
    if isinstance(live, torch.nn.Module) and weights_suffice:
        if any(map(internals.is_partitioned, live.parameters())):
            return "ZeRO-3 has split its weights over the ranks. Save the engine in a Run, and export that"
    elif internals.is_engine_class(type(live)):
        return internals.obstacle(live)
    elif isinstance(live, torch.nn.Module):
        if any(map(internals.is_under_zero, live.parameters())):
            return f"under ZeRO, a model's true weights are in the DeepSpeed engine. {_REMEDY}"
    elif not weights_suffice and _is_optimizer_under_zero(live):
        return f"under ZeRO, an optimizer holds nameless pieces that only the DeepSpeed engine can place. {_REMEDY}"
    return None


def _is_optimizer_under_zero(live: Any) -> bool:
    if not isinstance(live, torch.optim.Optimizer):
        return internals.is_zero_optimizer(live)
    # ZeRO replaces the parameters by plain tensors. Looking for that first spares most optimizers the search.
    if any(isinstance(tensor, torch.nn.Parameter) for group in live.param_groups for tensor in group["params"]):
        return False
    engines = [engine for engine in internals.live_engines() if internals.is_zero_optimizer(engine.optimizer)]
    optimizers = filter(None, map(internals.inner_optimizer, engines))
    return any(optimizer.param_groups[0] is live.param_groups[0] for optimizer in optimizers)


def target_of_load(target: Any) -> Any:
    """What `load_into` must fill so that the target gets the weights, and keeps them past the next step."""
    if internals.engine_class() is None or not isinstance(target, torch.nn.Module):
        return target
    module: Any
    if internals.is_engine_class(type(target)):
        engines, module = [target], target.module
    else:
        engines, module = _engines_that_hold(target), target
    if not engines and not any(map(internals.is_under_zero, module.parameters())):
        return target
    if len(engines) != 1:
        obstacle: str | None = (
            "DeepSpeed holds its weights, but no engine or several were found for it. "
            "Call load_into on the engine that deepspeed.initialize returns"
        )
    else:
        obstacle = internals.obstacle(engines[0])
    if obstacle:
        raise UnsupportedValueError(f"Cannot load into this {type(target).__name__}: {obstacle}.")
    return EngineWeights(engines[0], module)


def _engines_that_hold(module: torch.nn.Module) -> list[Any]:
    """The engines that keep the true values of some of the module's parameters elsewhere."""
    wrapping = [engine for engine in internals.live_engines() if engine.optimizer is not engine.basic_optimizer]
    wanted = set(map(id, module.parameters())) if wrapping else set()
    return [engine for engine in wrapping if not wanted.isdisjoint(map(id, engine.module.parameters()))]


def plan_piece(plan: Plan, live: Any, path: KeyPath) -> None:
    """Refuse a live object whose true state is in an engine, and keep an engine's masters in step with its model.

    Call this for each live object of a restore, since any may belong to an engine.
    """
    if internals.engine_class() is None or isinstance(live, EngineWeights):
        return
    obstacle = deepspeed_obstacle(live)
    if obstacle:
        raise UnsupportedValueError(f"Cannot restore {path_text(path)}: {obstacle}.")
    if kind_of(live) == "module" and any(parameter.itemsize == 2 for parameter in live.parameters()):
        for engine in _engines_that_hold(live):
            plan.later(functools.partial(_update_masters, engine, live), OPTIMIZERS)


def _update_masters(engine: Any, module: torch.nn.Module) -> None:
    """Without ZeRO a 16-bit model may be tracked by itself. Its masters must follow, or a step would undo the resume.

    If the engine's optimizer is tracked too, it is loaded later, and overwrites them with the saved ones.
    """
    restored = set(map(id, module.parameters()))
    for parameter, copy in internals.unsplit_copies(engine):
        if id(parameter) in restored:
            copy.copy_(parameter)
