"""Suggest what a mistyped name may have meant."""

import difflib
import os
from collections.abc import Collection

from tensorkeep.errors import CheckpointError, NotFoundError
from tensorkeep.messages import choices
from tensorkeep.sources.parts import did_you_mean
from tensorkeep.sources.runs import split_source
from tensorkeep.storage.locations import open_storage, stat_of


def nearest_names(name: str, names: Collection[str]) -> str:
    """The sentences that follow the refusal of an unknown name."""
    return f"{did_you_mean(difflib.get_close_matches(name, names))} Choose from: {choices(names)}."


def with_nearest_paths(error: NotFoundError, source: str) -> NotFoundError:
    """The same error, with a suggestion if the source's path does not exist and others are like it."""
    location, _ = split_source(source)
    try:
        similar = [] if stat_of(location) else _similar_paths(location)
    except (CheckpointError, OSError):  # This must not hide the error that it adds to.
        similar = []
    return NotFoundError(f"{error}{did_you_mean(similar)}")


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
