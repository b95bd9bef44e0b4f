"""Find the weights in a folder that its layout does not cover, so that they are not passed over in silence."""

import re
from collections.abc import Collection

from tensorkeep.foreign.deepspeed.rank_files import is_tag
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.layouts.layout import ForeignCheckpoint
from tensorkeep.messages import choices

_FURTHER_MODEL = re.compile(r"(pytorch_)?model_\d\.(safetensors|bin)")
"""Accelerate's names for the models after the first."""
_SIGN_OF_WEIGHTS = re.compile(r".*\.(distcp|safetensors)|(pytorch|adapter)_model.*|latest")


def holding_weights(folder: Folder, names: Collection[str]) -> list[str]:
    """Return those of the names that are a further model, or a folder with weights."""
    subfolders = [name for name in folder.subfolders() if name in names]
    files = [name for name in names if _FURTHER_MODEL.fullmatch(name)]
    return files + [name for name in subfolders if _has_weights(folder.inside(name).names())]


def note_unread(found: ForeignCheckpoint, folder: Folder, names: Collection[str]) -> None:
    """`names` are what the layout does not read. Add those that hold weights to the checkpoint's `left_out`."""
    unread = holding_weights(folder, names)
    if unread:
        found.left_out.append(f"the weights in {choices(unread, 8)} of {folder.label}. Name one of those to read it")


def _has_weights(names: list[str]) -> bool:
    return is_tag(names) or any(map(_SIGN_OF_WEIGHTS.fullmatch, names))
