"""Warn of uses that are allowed, but are more often slips that would cost someone their training."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from tensorkeep.blocks.suffixes import CHECKPOINT_SUFFIXES
from tensorkeep.blocks.tree import Node, State, fields
from tensorkeep.errors import choices, warn
from tensorkeep.state.attributes import Attributes
from tensorkeep.storage.interface import Storage

_TRAINER_FOLDER = re.compile(r"checkpoint-\d+")


def warn_of_foreign_checkpoints(storage: Storage) -> None:
    """For a folder in which a resume has found no run."""
    names = sorted(storage.names(""))
    found = [name for name in names if name.endswith(CHECKPOINT_SUFFIXES) or _TRAINER_FOLDER.fullmatch(name)]
    if found:
        warn(
            f"{storage.location} starts at step 0, although it holds {choices(found, 4)}. To go on from those, run "
            f"`tensorkeep import {storage.location} NEW_FOLDER` now, and train there."
        )


def warn_of_replaced(tracked: Mapping[str, Any], parts: Mapping[str, Any]) -> None:
    """As when a notebook's cell builds the model again."""
    if names := [name for name, part in parts.items() if name in tracked and not _same_state(tracked[name], part)]:
        warn(
            f"{choices(names)} is now another object, which was not restored, and the next save takes it as it is. "
            "Call resume() first to go on from the checkpoint."
        )


def _same_state(old: Any, new: Any) -> bool:
    old, new = (part.obj if isinstance(part, Attributes) else part for part in (old, new))
    if isinstance(old, torch.nn.Module) and isinstance(new, torch.nn.Module):  # one may wrap the other
        return old is new or not set(old.parameters()).isdisjoint(new.parameters())
    return old is new


def live_parts(tree: Node) -> list[str]:
    return [name for name, node in fields(tree).items() if isinstance(node, State)]


def warn_of_dropped(before: Collection[str], now: Collection[str], source: str) -> None:
    if dropped := [name for name in before if name not in now]:
        warn(
            f"{source} has {choices(dropped)}, which is not tracked now. It was not restored, and later checkpoints "
            "will lack it."
        )
