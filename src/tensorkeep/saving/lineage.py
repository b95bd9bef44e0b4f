"""What a job's saves go on from, as their records and their provenance tell it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import msgspec

from tensorkeep.format.record import Record
from tensorkeep.format.tree import Node, dict_node, fields
from tensorkeep.sources.opened import Opened


@dataclass(frozen=True)
class Lineage:
    start: Record | None
    """The checkpoint of the run from which this job went on, whether or not it restored it."""
    has_new_config: bool = False
    """Whether the job's config is not that checkpoint's."""
    started_from: Node = None
    """What the provenance says of the source that the run was branched from."""
    branch_source: Opened | None = None
    """That source, in the job that made the branch. The first save shares its files."""
    is_broken: bool = False
    """The next save does not go on from the trained state."""
    since: int = 0
    """The sequence from which the job's own line runs, after such a break."""

    def at_save(self, parent: Record | None) -> Lineage:
        """A break takes effect, and lasts even if this save fails."""
        return replace(self, is_broken=False, since=parent.sequence + 1 if parent else 0) if self.is_broken else self

    def complete(self, summary: Record) -> Record:
        start = self.start
        return msgspec.structs.replace(
            summary,
            since=self.since,
            before_new_config=[start.save_id] if start and self.has_new_config else [],
            again=start is not None and start.step == summary.step,
            retreats=max(summary.retreats, start.retreats if start else 0),
            rewinds=summary.rewinds or (start.rewinds if start else []),
        )

    def added_to(self, provenance: Node, parent: Record | None) -> Node:
        told = {"continues": _reference_to(parent), "resumed_from": _reference_to(self.start)}
        if self.started_from:
            told["started_from"] = self.started_from
        return dict_node(fields(provenance) | told)


def _reference_to(record: Record | None) -> Node:
    return dict_node({"number": record.number, "step": record.step, "id": record.save_id}) if record else None
