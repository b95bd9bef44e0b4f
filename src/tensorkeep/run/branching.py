"""Start an empty run from a checkpoint that lies elsewhere."""

from collections.abc import Collection
from typing import NamedTuple

from tensorkeep.errors import choices
from tensorkeep.sources.checkpoint import Source

STEP = "step"


class Branch(NamedTuple):
    source: Source
    fresh: list[str]
    """The parts that keep their live state, and perhaps `STEP`."""


def checked_branch(source: Source | None, fresh: list[str], tracked: Collection[str]) -> Branch | None:
    if source is None:
        if fresh:
            raise ValueError(
                "fresh= goes with start_from=. For parts that the run's checkpoint lacks, use missing_ok=."
            )
        return None
    unknown = [name for name in fresh if name != STEP and name not in tracked]
    if unknown:
        raise ValueError(
            f"fresh names {choices(unknown)}, which is not tracked. Choose from {choices([*tracked, STEP])}."
        )
    return Branch(source, fresh)
