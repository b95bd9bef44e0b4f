"""Breaks in a training: the next save does not go on from the trained state, and so begins a new line.

Each function returns the warning for one kind of break, in a list that is empty if there is no such break.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from tensorkeep.errors import DamagedError, StateWarning, UsageWarning
from tensorkeep.format.tree import Node
from tensorkeep.messages import choices
from tensorkeep.sources.stored import InRun
from tensorkeep.state.attributes import Attributes
from tensorkeep.state.trainable import Trainable
from tensorkeep.values.settings import config_change

_KEPT = "The latest and the best checkpoint from before this are kept."


def missing_resume(place: str, step: int) -> list[Warning]:
    return [
        UsageWarning(
            f"{place} is at step {step} and was not resumed, so this save continues it with whatever the "
            f"tracked objects hold. Call resume() first, or choose another folder. {_KEPT}"
        )
    ]


def changed_config(saved: Node, live: Node, place: str) -> list[Warning]:
    return config_change(saved, live, place, _KEPT)


def changed_config_without_resume(latest: InRun, live: Node) -> list[Warning]:
    try:
        return changed_config(latest.about_node("config"), live, latest.source)
    except DamagedError:  # There is no config to compare.
        return []


def late_parts(tracked: Collection[str], added: Collection[str], resumed: Collection[str]) -> list[Warning]:
    late = [name for name in resumed if name in added and name not in tracked]
    if not late:
        return []
    return [
        UsageWarning(f"{choices(late)} is tracked after the resume, so it was not restored. Call track first. {_KEPT}")
    ]


def replaced_parts(tracked: Mapping[str, Any], added: Mapping[str, Any]) -> list[Warning]:
    """This happens when a notebook's cell builds the model again."""
    replaced = [name for name, part in added.items() if name in tracked and not _share_state(tracked[name], part)]
    if not replaced:
        return []
    return [
        UsageWarning(
            f"{choices(replaced)} is now another object, which was not restored, and the next save takes it as "
            f"it is. Call resume() first to go on from the checkpoint. {_KEPT}"
        )
    ]


def dropped_parts(resumed: Collection[str], saved: Collection[str], source: str, *, is_break: bool) -> list[Warning]:
    dropped = [name for name in resumed if name not in saved]
    if not dropped:
        return []
    message = (
        f"{source} has {choices(dropped)}, which is not tracked now. It was not restored, and later checkpoints will "
        "lack it."
    )
    return [StateWarning(f"{message} {_KEPT}" if is_break else message)]


def _share_state(old: Any, new: Any) -> bool:
    old, new = (part.obj if isinstance(part, Attributes) else part for part in (old, new))
    old, new = (part.module if isinstance(part, Trainable) else part for part in (old, new))
    if isinstance(old, torch.nn.Module) and isinstance(new, torch.nn.Module):  # One may wrap the other.
        return old is new or not set(old.parameters()).isdisjoint(new.parameters())
    return old is new
