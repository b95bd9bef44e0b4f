"""Check a learning rate scheduler's saved state against the live scheduler.

A scheduler's `load_state_dict` accepts any dict, and silently overwrites the settings that the scheduler was made with.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from tensorkeep.errors import ConfigChanged, StateWarning, bullet_lines
from tensorkeep.format.tree import Path, path_text
from tensorkeep.state.plan import Plan

_SETTINGS = (
    "T_max", "T_0", "T_mult", "eta_min", "total_steps", "total_iters", "total_size", "step_size", "gamma", "power",
    "milestones", "_milestones", "factor", "start_factor", "end_factor", "patience", "cooldown", "threshold", "mode",
)  # fmt: skip
"""The settings of torch's schedulers. Unlike the rest of their state, these do not change during training."""


def check_scheduler(plan: Plan, scheduler: Any, saved: Any, path: Path) -> None:
    if not isinstance(saved, Mapping):
        raise plan.mismatch(path, ["the saved value is no scheduler's state"], "Check the part's name.")
    live = scheduler.state_dict()
    unsaved = sorted(name for name in live.keys() - saved.keys() if not name.startswith("_"))
    if unsaved:
        plan.warnings.append(
            StateWarning(
                f"{path_text(path)} was saved without {unsaved}, which keep their live values. "
                f"Was it a {type(scheduler).__name__}?"
            )
        )
    if not plan.resuming:
        return
    changed = list(_changed_settings(saved, live))
    if changed:
        plan.warnings.append(
            ConfigChanged(
                f"{path_text(path)} was made otherwise than in {plan.contents.place}:{bullet_lines(changed)}\n"
                "The saved values are in force. For another schedule, track a new scheduler under another name."
            )
        )


def _changed_settings(saved: Mapping[str, Any], live: Mapping[str, Any]) -> Iterator[str]:
    for name in _SETTINGS:
        if name not in saved or name not in live or hasattr(live[name], "shape"):  # Arrays do not compare with `!=`.
            continue
        if saved[name] != live[name]:
            yield f"{name}: saved {saved[name]}, now {live[name]}"
    # `SequentialLR` and `ChainedScheduler` hold the states of other schedulers.
    saved_children = saved.get("_schedulers") or ()
    live_children = live.get("_schedulers") or ()
    for saved_child, live_child in zip(saved_children, live_children, strict=False):
        if isinstance(saved_child, Mapping) and isinstance(live_child, Mapping):
            yield from _changed_settings(saved_child, live_child)
