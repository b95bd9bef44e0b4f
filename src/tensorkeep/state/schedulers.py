"""A scheduler takes any dict for its state, and with it the settings that it was made with."""

from collections.abc import Iterator, Mapping
from typing import Any

from tensorkeep.blocks.tree import Path, path_text
from tensorkeep.errors import ConfigChanged, bullet_lines
from tensorkeep.state.plan import Plan

_SETTINGS = (
    "T_max", "T_0", "T_mult", "eta_min", "total_steps", "total_iters", "total_size", "step_size", "gamma", "power",
    "milestones", "_milestones", "factor", "start_factor", "end_factor", "patience", "cooldown", "threshold", "mode",
)  # fmt: skip
"""Of torch's schedulers. Unlike the rest of their state, these never change by themselves."""


def check_scheduler(plan: Plan, scheduler: Any, saved: Any, path: Path) -> None:
    if not isinstance(saved, Mapping):
        raise plan.mismatch(path, ["the saved value is no scheduler's state"], "Check the part's name.")
    live = scheduler.state_dict()
    if new := sorted(name for name in live.keys() - saved.keys() if not name.startswith("_")):
        doubt = f"which keep their live values. Was it a {type(scheduler).__name__}?"
        plan.warnings.append(UserWarning(f"{path_text(path)} was saved without {new}, {doubt}"))
    if plan.resuming and (changed := list(_changed_settings(saved, live))):
        plan.warnings.append(
            ConfigChanged(
                f"{path_text(path)} was made otherwise than in {plan.contents.place}:{bullet_lines(changed)}\n"
                "The saved values are in force. For another schedule, track a new scheduler under another name."
            )
        )


def _changed_settings(saved: Mapping[str, Any], live: Mapping[str, Any]) -> Iterator[str]:
    for name in _SETTINGS:
        if name in saved and name in live and not hasattr(live[name], "shape") and saved[name] != live[name]:
            yield f"{name}: saved {saved[name]}, now {live[name]}"
    for inner, now in zip(saved.get("_schedulers") or (), live.get("_schedulers") or (), strict=False):
        if isinstance(inner, Mapping) and isinstance(now, Mapping):
            yield from _changed_settings(inner, now)
