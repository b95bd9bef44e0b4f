"""The state of a DeepSpeed engine, and the plan for its restore. Its form is the same for any stage and ranks."""

import functools
from collections.abc import Callable
from typing import Any

from tensorkeep.errors import StateWarning, warn
from tensorkeep.format.tree import KeyPath, Node, State, fields, path_text
from tensorkeep.state.deepspeed import internals
from tensorkeep.state.deepspeed.optimizer import REMEDY, OptimizerRestore, named_state
from tensorkeep.state.deepspeed.weights import EngineWeights
from tensorkeep.state.optimizer_capture import settings_of
from tensorkeep.state.optimizer_matching import HOW_TO_CHANGE_A_SETTING
from tensorkeep.state.plan import CHECK_THE_NAME, Merge, Plan


def engine_state(engine: Any) -> dict[str, Any]:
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


def warn_of_unsaved_gradients(engine: Any, place: str) -> None:
    if internals.accumulated_batches(engine):
        warn(
            StateWarning(
                f"{place} is saved between two updates, and its accumulated gradients are left out. A resume begins "
                "that update anew. For an exact one, run all micro-batches of an update within one step of the run."
            )
        )


def plan_engine(plan: Plan, engine: Any, node: Node, path: KeyPath, restore: Callable[..., Any], merge: Merge) -> None:
    """`restore` is `Restore.value`, which plans the live objects that the engine holds."""
    if internals.accumulated_batches(engine):
        lines = ["the live engine has accumulated gradients, which would be added to the restored weights"]
        raise plan.mismatch(path, lines, "Finish its update first.")
    weights = EngineWeights(engine, engine.module)
    if isinstance(node, State) and node.kind == "module":
        # Earlier versions stored an engine as a module, and knew its parameters by the engine's names for them.
        plan.names.add_module("/".join(path), engine)
        restore(weights, node, path)
        message = f"{path_text(path)} was saved as weights alone, without the engine's optimizer and counters."
        plan.warnings.append(StateWarning(message))
        return
    stored = fields(node)
    if not {"module", "counters"} <= stored.keys():
        raise plan.mismatch(path, ["the saved value is not the state of a DeepSpeed engine"], CHECK_THE_NAME)
    restore(weights, stored["module"], (*path, "module"))

    optimizer = internals.inner_optimizer(engine)
    if _both_have(plan, optimizer, stored, "optimizer", path):
        _check_settings(plan, optimizer, plan.decoder.load(stored["optimizer_settings"]), (*path, "optimizer"))
        OptimizerRestore(plan, merge, weights, stored["module"], (*path, "optimizer")).prepare(stored["optimizer"])
    for name, live in internals.stateful_objects(engine).items():
        if _both_have(plan, live, stored, name, path):
            restore(live, stored[name], (*path, name))
    scaler = internals.dynamic_loss_scaler(engine)
    if _both_have(plan, scaler, stored, "loss_scale", path):
        plan.later(functools.partial(_set_attributes, scaler, plan.decoder.load(stored["loss_scale"])))
    plan.later(functools.partial(_set_attributes, engine, _read_counters(plan, engine, stored)))


def _both_have(plan: Plan, live: Any, stored: dict[str, Node], name: str, path: KeyPath) -> bool:
    """Whether both the checkpoint and the live engine have this. It warns if only one of them does."""
    is_saved = stored.get(name) is not None
    if is_saved and live is None:
        plan.warnings.append(StateWarning(f"{path_text(path)} has no {name}, so the saved one is not used."))
    if not is_saved and live is not None:
        plan.warnings.append(
            StateWarning(f"{path_text(path)} was saved with no {name}, so the live one starts afresh.")
        )
    return is_saved and live is not None


def _check_settings(plan: Plan, optimizer: Any, saved: dict[str, str], path: KeyPath) -> None:
    live = settings_of(optimizer)
    saved_class, live_class = saved.pop("class"), live.pop("class")
    if saved_class != live_class and {saved_class, live_class} != internals.ADAM_CLASSES:
        raise plan.mismatch(path, [f"saved {saved_class}, live {live_class}"], REMEDY)
    changed = [f"{name}: saved {saved[name]}, now {now}" for name, now in live.items() if saved.get(name, now) != now]
    if changed:
        plan.warn_of_changed_settings(path, changed, HOW_TO_CHANGE_A_SETTING)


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
