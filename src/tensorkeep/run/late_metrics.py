"""Metrics that are logged for a step after its save has begun. They are added to its checkpoint as notes."""

import contextlib
from collections import defaultdict, deque

from tensorkeep.catalog import annotate
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.select import current_line
from tensorkeep.errors import NotFoundError
from tensorkeep.format.record import Record

LateMetrics = deque[tuple[int, dict[str, float]]]
"""Steps that were saved already, with the values logged for them since. One thread adds, and another takes."""


def note_late_metrics(catalog: Catalog, latest: Record | None, late: LateMetrics) -> dict[int, dict[str, float]]:
    """Empty `late` into notes on the checkpoints that lead to `latest`. Returns what was noted, by step.

    After a failure, `late` still has all its values.
    """
    count = len(late)
    by_step: dict[int, dict[str, float]] = defaultdict(dict)
    for position in range(count):
        step, values = late[position]
        by_step[step].update(values)
    line = current_line(catalog.refresh().entries_up_to(latest)) if by_step else []
    entries = {entry.record.step: entry for entry in line}
    noted = {}
    for step, values in by_step.items():
        if step in entries and not values.items() <= entries[step].metrics.items():
            with contextlib.suppress(NotFoundError):  # It was removed just now. The curves still have the values.
                annotate.add_metrics(catalog, entries[step].number, values)
                noted[step] = values
    for _ in range(count):
        late.popleft()
    return noted
