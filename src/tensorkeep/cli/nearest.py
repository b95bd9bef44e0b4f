"""Suggest what a mistyped name may have meant."""

import difflib
import os
from collections.abc import Collection

from tensorkeep.errors import CheckpointError, choices
from tensorkeep.storage.locations import open_storage, stat_of


def nearest_names(name: str, names: Collection[str]) -> str:
    """The sentences that follow the refusal of an unknown name."""
    return f"{_suggestion(difflib.get_close_matches(name, names))} Choose from: {choices(names)}."


def nearest_paths(location: str) -> str:
    """The sentence that follows the refusal of a path. It is empty if the path exists, or if none is like it."""
    try:
        return "" if stat_of(location) else _suggestion(_similar_paths(location))
    except (CheckpointError, OSError):  # This must not hide the error that it adds to.
        return ""


def _similar_paths(missing: str) -> list[str]:
    """The mistake may be in any of the folders on the way."""
    parent, name = os.path.split(missing.rstrip("/"))
    if not name or parent.endswith(":"):  # Other buckets are never asked.
        return []
    folders = [parent] if stat_of(parent or ".") else _similar_paths(parent)
    similar = []
    for folder in folders:
        matches = difflib.get_close_matches(name, open_storage(folder or ".").names(""))
        similar += [os.path.join(folder, match) for match in matches]
    return similar[:3]


def _suggestion(matches: list[str]) -> str:
    return f" Did you mean {' or '.join(map(repr, matches))}?" if matches else ""
