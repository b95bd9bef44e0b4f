"""Warn of uses that are allowed, but are more often mistakes that would cost someone their training."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from tensorkeep.errors import StateWarning, UsageWarning, choices, warn
from tensorkeep.format.suffixes import CHECKPOINT_SUFFIXES
from tensorkeep.state.attributes import Attributes
from tensorkeep.storage.interface import Storage

_TRAINER_FOLDER = re.compile(r"checkpoint-\d+")


def warn_of_foreign_checkpoints(storage: Storage) -> None:
    """For a folder in which a resume has found no run."""
    names = sorted(storage.names(""))
    found = [name for name in names if name.endswith(CHECKPOINT_SUFFIXES) or _TRAINER_FOLDER.fullmatch(name)]
    if found:
        warn(
            UsageWarning(
                f"{storage.location} starts at step 0, although it holds {choices(found, 4)}. To go on from those, run "
                f"`tensorkeep import {storage.location} NEW_FOLDER` now, and train there."
            )
        )


def warn_of_missing_resume(place: str, step: int) -> None:
    warn(
        UsageWarning(
            f"{place} is at step {step} and was not resumed, so this save continues it with whatever the "
            "tracked objects hold. Call resume() first, or choose another folder."
        )
    )


def warn_of_late_parts(tracked: Collection[str], added: Collection[str], resumed: Collection[str]) -> None:
    late = [name for name in resumed if name in added and name not in tracked]
    if late:
        warn(UsageWarning(f"{choices(late)} is tracked after the resume, so it was not restored. Call track first."))


def warn_of_replaced_parts(tracked: Mapping[str, Any], added: Mapping[str, Any]) -> None:
    """This happens when a notebook's cell builds the model again."""
    replaced = [name for name, part in added.items() if name in tracked and not _share_state(tracked[name], part)]
    if replaced:
        warn(
            UsageWarning(
                f"{choices(replaced)} is now another object, which was not restored, and the next save takes it as "
                "it is. Call resume() first to go on from the checkpoint."
            )
        )


def warn_of_dropped_parts(resumed: Collection[str], saved: Collection[str], source: str) -> None:
    dropped = [name for name in resumed if name not in saved]
    if dropped:
        warn(
            StateWarning(
                f"{source} has {choices(dropped)}, which is not tracked now. It was not restored, and later "
                "checkpoints will lack it."
            )
        )


def warn_of_unsaved_logs(*, has_resumed: bool, has_schedule: bool) -> None:
    """For a run that was logged to, but neither saved nor ended a step."""
    if not has_resumed:
        warn(
            UsageWarning(
                "What was logged is not stored, since this Run neither resumed nor saved. To score a checkpoint "
                "from outside its training, use Checkpoint.add_metrics."
            )
        )
    elif has_schedule:
        warn(
            UsageWarning("Nothing was saved: save_every takes effect in steps() or end_step(), and neither was called.")
        )


def _share_state(old: Any, new: Any) -> bool:
    old, new = (part.obj if isinstance(part, Attributes) else part for part in (old, new))
    if isinstance(old, torch.nn.Module) and isinstance(new, torch.nn.Module):  # One may wrap the other.
        return old is new or not set(old.parameters()).isdisjoint(new.parameters())
    return old is new
