"""A DeepSpeed engine's state, whose form is the same for any stage and ranks, and what becomes of an engine's pieces.

A piece is something that the user gives us in place of the engine, such as its model.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from tensorkeep.errors import StateWarning, UnsupportedValueError, warn
from tensorkeep.format.tree import Entries, KeyPath, Node, State, fields, path_text
from tensorkeep.state.kinds.kind import Kind, Library, kind_of
from tensorkeep.state.kinds.modules import ModuleKind
from tensorkeep.state.kinds.optimizers import settings_of
from tensorkeep.state.libraries.deepspeed import internals
from tensorkeep.state.libraries.deepspeed.optimizer import REMEDY, OptimizerRestore, named_state
from tensorkeep.state.libraries.deepspeed.weights import EngineWeights
from tensorkeep.state.restore.plan import CHECK_THE_NAME, OPTIMIZERS, Plan
from tensorkeep.values.classes import class_name

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.restore.walk import Context, Restore


_REMEDY = "Give the engine instead, as in track(engine=engine): it includes the model, the optimizer and the scheduler"


class EngineKind(Kind):
    """An engine is a module to torch, but its state dict lacks most of its state."""

    is_safe_to_ask = False

    def matches(self, cls: type) -> bool:
        return internals.is_engine_class(cls)

    def capture(self, capture: Capture, live: Any) -> Node:
        if capture.policy.weights_suffice:
            return ModuleKind().capture(capture, live)
        if capture.policy.for_resume and internals.accumulated_batches(live):
            warn(
                StateWarning(
                    f"{capture.place} is saved between two updates, and its accumulated gradients are left out. A "
                    "resume begins that update anew. For an exact one, run all micro-batches of an update within one "
                    "step of the run."
                )
            )
        state = _engine_state(live)
        weights = capture.child("module", state.pop("module"))  # A `Trainable` applies to this entry alone.
        rest = capture.within(trainable=None, is_watched=True).entries("dict", state)
        capture.met[(*map(str, capture.path), "module")] = live.module  # The audit looks for state that it leaves out.
        entries = Entries("dict", ["module", *rest.keys], [weights, *rest.values])
        return State("object", entries, settings={"class": class_name(type(live))})

    def plan(self, restore: Restore, live: Any, node: Node, context: Context) -> None:
        plan, path, engine = restore.plan, context.path, live
        if internals.accumulated_batches(engine):
            lines = ["the live engine has accumulated gradients, which would be added to the restored weights"]
            raise plan.mismatch(path, lines, "Finish its update first.")
        weights = EngineWeights(engine, engine.module)
        if isinstance(node, State) and node.kind == "module":
            # Earlier versions stored an engine as a module, and knew its parameters by the engine's names for them.
            plan.names.add_module("/".join(path), engine)
            restore.value(weights, node, context._replace(in_place=True))
            message = f"{path_text(path)} was saved as weights alone, without the engine's optimizer and counters."
            plan.warn(message)
            return
        stored = fields(node)
        if not {"module", "counters"} <= stored.keys():
            raise plan.mismatch(path, ["the saved value is not the state of a DeepSpeed engine"], CHECK_THE_NAME)
        restore.value(weights, stored["module"], context.member("module")._replace(trainable=context.trainable))

        optimizer = internals.inner_optimizer(engine)
        if _both_have(plan, optimizer, stored, "optimizer", path):
            _check_settings(plan, optimizer, plan.decoder.load(stored["optimizer_settings"]), (*path, "optimizer"))
            planner = OptimizerRestore(plan, restore.merge, weights, stored["module"], (*path, "optimizer"))
            planner.prepare(stored["optimizer"])
        for name, held in internals.stateful_objects(engine).items():
            if _both_have(plan, held, stored, name, path):
                restore.value(held, stored[name], context.member(name))
        scaler = internals.dynamic_loss_scaler(engine)
        if _both_have(plan, scaler, stored, "loss_scale", path):
            plan.later(functools.partial(_set_attributes, scaler, plan.decoder.load(stored["loss_scale"])))
        plan.later(functools.partial(_set_attributes, engine, _read_counters(plan, engine, stored)))


def _engine_state(engine: Any) -> dict[str, Any]:
    """A dict of live objects and of views of the engine's tensors, with None for whatever the engine lacks."""
    weights = EngineWeights(engine, engine.module)
    optimizer = internals.inner_optimizer(engine)
    scaler = internals.dynamic_loss_scaler(engine)
    counters = {name: getattr(engine, name) for name in internals.COUNTERS}
    if engine.managed_gradient_accumulation():
        counters["micro_steps"] -= internals.accumulated_batches(engine)
    return {
        "module": weights,
        "optimizer": named_state(optimizer, weights) if optimizer else None,
        "optimizer_settings": settings_of(optimizer) if optimizer else None,
        **internals.stateful_objects(engine),
        "loss_scale": {name: getattr(scaler, name) for name in internals.LOSS_SCALE_FIELDS} if scaler else None,
        "counters": counters,
        "gradient_accumulation_steps": engine.gradient_accumulation_steps(),
    }


def _both_have(plan: Plan, live: Any, stored: dict[str, Node], name: str, path: KeyPath) -> bool:
    """Whether both the checkpoint and the live engine have this. It warns if only one of them does."""
    is_saved = stored.get(name) is not None
    if is_saved and live is None:
        plan.warn(f"{path_text(path)} has no {name}, so the saved one is not used.")
    if not is_saved and live is not None:
        plan.warn(f"{path_text(path)} was saved with no {name}, so the live one starts afresh.")
    return is_saved and live is not None


def _check_settings(plan: Plan, optimizer: Any, saved: dict[str, str], path: KeyPath) -> None:
    live = settings_of(optimizer)
    saved_class, live_class = saved.pop("class"), live.pop("class")
    if saved_class != live_class and {saved_class, live_class} != internals.ADAM_CLASSES:
        raise plan.mismatch(path, [f"saved {saved_class}, live {live_class}"], REMEDY)
    if plan.policy.script:
        plan.policy.script.compare_optimizer(optimizer, saved, path)


def _read_counters(plan: Plan, engine: Any, stored: dict[str, Node]) -> dict[str, int]:
    counters: dict[str, int] = plan.decoder.load(stored["counters"])
    saved_per_update = plan.decoder.load(stored["gradient_accumulation_steps"])
    live_per_update = engine.gradient_accumulation_steps()
    if saved_per_update != live_per_update:
        # The engine updates whenever this count is a multiple of its micro-batches per update.
        counters["micro_steps"] = counters["micro_steps"] // saved_per_update * live_per_update
    restored = {name: counters[name] for name in internals.COUNTERS}
    return restored | {internals.RESTORED_MICRO_STEPS: counters["micro_steps"]}


def _set_attributes(target: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(target, name, value)


class DeepSpeed(Library):
    def obstacle(self, live: Any, *, weights_suffice: bool) -> str | None:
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
            cause = "under ZeRO, an optimizer holds nameless pieces that only the DeepSpeed engine can place"
            return f"{cause}. {_REMEDY}"
        return None

    def target_of_load(self, target: Any) -> Any:
        """The masters must be filled, or the target would keep the weights only until the next step."""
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

    def network_in(self, module: Any) -> Any:
        return module.module if internals.is_engine_class(type(module)) else module

    def unused_in(self, module: Any) -> list[Any]:
        """Only the engine can tell, since some of its wrappers take a step to make the optimizer's state."""
        if not internals.is_engine_class(type(module)) or internals.obstacle(module) or module.global_steps:
            return []
        return [internals.inner_optimizer(module), module.lr_scheduler]

    def plan_follow_up(self, plan: Plan, live: Any, node: Node) -> None:
        """Keep an engine's masters in step with a model that is restored without the engine."""
        if internals.engine_class() is None or isinstance(live, EngineWeights):
            return
        if isinstance(kind_of(live), ModuleKind) and any(parameter.itemsize == 2 for parameter in live.parameters()):
            for engine in _engines_that_hold(live):
                plan.later(functools.partial(_update_masters, engine, live), OPTIMIZERS)


def _is_optimizer_under_zero(live: Any) -> bool:
    if not isinstance(live, torch.optim.Optimizer):
        return internals.is_zero_optimizer(live)
    # ZeRO replaces the parameters by plain tensors. Looking for that first spares most optimizers the search.
    if any(isinstance(tensor, torch.nn.Parameter) for group in live.param_groups for tensor in group["params"]):
        return False
    engines = [engine for engine in internals.live_engines() if internals.is_zero_optimizer(engine.optimizer)]
    optimizers = filter(None, map(internals.inner_optimizer, engines))
    return any(optimizer.param_groups[0] is live.param_groups[0] for optimizer in optimizers)


def _engines_that_hold(module: torch.nn.Module) -> list[Any]:
    """The engines that keep the true values of some of the module's parameters elsewhere."""
    wrapping = [engine for engine in internals.live_engines() if engine.optimizer is not engine.basic_optimizer]
    wanted = set(map(id, module.parameters())) if wrapping else set()
    return [engine for engine in wrapping if not wanted.isdisjoint(map(id, engine.module.parameters()))]


def _update_masters(engine: Any, module: torch.nn.Module) -> None:
    """Without ZeRO a 16-bit model may be tracked by itself. Its masters must follow, or a step would undo the resume.

    If the engine's optimizer is tracked too, it is loaded later, and overwrites them with the saved ones.
    """
    restored = set(map(id, module.parameters()))
    for parameter, copy in internals.unsplit_copies(engine):
        if id(parameter) in restored:
            copy.copy_(parameter)
