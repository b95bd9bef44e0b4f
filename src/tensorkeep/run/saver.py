"""What happens to a draft once it is taken: write, note late scores, prune."""

import logging
import math
from collections import deque

import msgspec

from tensorkeep.blocks.payload import Draft
from tensorkeep.blocks.tree import Node, dict_node, fields
from tensorkeep.catalog import annotate
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.notes import Entry
from tensorkeep.catalog.prune import prune
from tensorkeep.catalog.record import ABOUT_PART, Policy, Record, is_reserved
from tensorkeep.catalog.select import current_line, parse_best, ranked
from tensorkeep.catalog.stored import source_name
from tensorkeep.errors import CheckpointError, NotFoundError, choices
from tensorkeep.run.mirror import Mirror
from tensorkeep.run.provenance import Provenance
from tensorkeep.sources.checkpoint import Source, target_of
from tensorkeep.sources.resolve import read_source
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.failures import DiskFullError
from tensorkeep.storage.locations import open_storage
from tensorkeep.writing.borrow import Base
from tensorkeep.writing.team import Team, from_leader
from tensorkeep.writing.writer import Writer

logger = logging.getLogger("tensorkeep")

LateMetrics = deque[tuple[int, dict[str, float]]]


class Saver:
    """Used by one thread at a time: the background's, or the training's while no save is in flight."""

    def __init__(
        self, writer: Writer, policy: Policy, config: Node, mirror: Mirror | None, base: Source | None
    ) -> None:
        self.mirror, self._base = mirror, base
        self.writer, self.policy, self.config = writer, policy, config
        self.provenance = Provenance()
        self.parent: Record | None = None
        self.resumed: Record | None = None
        self.steps: set[int] = set()
        """Those that have a checkpoint, as far as is known."""
        self._scores: list[float] = []

    @property
    def catalog(self) -> Catalog:
        return self.writer.committer.catalog

    def continue_from(self, parent: Record | None) -> None:
        self.parent = self.resumed = parent
        stored = self.catalog.policy()
        if self.policy.best is None and stored.best:  # a restart that forgets `best=` must not cost the best checkpoint
            self.policy = msgspec.structs.replace(self.policy, best=stored.best, keep_best=stored.keep_best)
        self._learn_scores(
            [entry for entry in self.catalog.entries() if parent and entry.record.sequence <= parent.sequence]
        )

    def would_rank(self, score: float) -> bool:
        assert self.policy.best
        better = sum(kept <= parse_best(self.policy.best)[1] * score for kept in self._scores)
        return not math.isnan(score) and better < self.policy.keep_best

    def expect(self, step: int, metrics: dict[str, float]) -> None:
        """Count a score whose checkpoint is still on its way."""
        self.steps.add(step)
        if self.policy.best:
            metric, sign = parse_best(self.policy.best)
            self._scores = [*self._scores, sign * metrics.get(metric, math.nan)]

    def save(self, draft: Draft, summary: Record, team: Team, late: LateMetrics, *, full: bool) -> None:
        found = from_leader(team, self._find_base) if self._base is not None and self.parent is None else None
        base = Base(open_storage(found[0]), found[1]) if found else None
        parts = fields(draft.tree) | {ABOUT_PART: self._about(team) if team.rank == 0 else None}
        summary = msgspec.structs.replace(summary, policy=self.policy)
        try:
            self.parent = self.writer.write(
                Draft(dict_node(parts), draft.payloads), summary, self.parent, team, full=full, base=base
            )
        except DiskFullError as error:
            kept = {
                part: node
                for part, node in parts.items()
                if is_reserved(part) or part in (self.policy.thin_to or parts)
            }
            if len(kept) == len(parts):
                raise
            summary = msgspec.structs.replace(summary, thinned=True)
            self.parent = self.writer.write(
                Draft(dict_node(kept), draft.payloads), summary, self.parent, team, base=base
            )
            saved = source_name(self.writer.storage, self.parent.number)
            raise DiskFullError(
                f"{error} Only {choices(self.policy.thin_to or ())} fitted, and is saved as {saved}, "
                "which cannot be resumed."
            ) from error
        from_leader(team, lambda: self.tidy(late))

    def note_late(self, late: LateMetrics) -> None:
        by_step: dict[int, dict[str, float]] = {}
        while late:
            step, values = late.popleft()
            by_step.setdefault(step, {}).update(values)
        if not (by_step and self.parent):
            return
        entries = [entry for entry in self.catalog.refresh().entries() if entry.record.sequence <= self.parent.sequence]
        for step, entry in {entry.record.step: entry for entry in current_line(entries)}.items():
            if step in by_step and not by_step[step].items() <= entry.metrics.items():
                try:
                    annotate.add_metrics(self.catalog, entry.number, by_step[step])
                except NotFoundError:  # removed just now; the history has the values
                    continue
                self.expect(step, by_step[step])

    def tidy(self, late: LateMetrics) -> None:
        try:
            self.note_late(late)
            if self.policy.keep_last is not None or self.policy.thin_to or self.catalog.refresh().removed:
                prune(self.catalog, self.policy, self.mirror.in_use if self.mirror else ())
        except OSError as error:
            place = self.writer.storage.location
            raise CheckpointError(f"The checkpoint is saved, but {place} could not be pruned: {error}") from error
        self._learn_scores(self.catalog.entries())

    def _find_base(self) -> tuple[str, Record] | None:
        """A base only saves room, so a save goes on without it."""
        assert self._base is not None
        try:
            opened = read_source(target_of(self._base), lambda opened: opened)
            if isinstance(opened, InRun):
                return opened.storage.identity, opened.entry.record
            cause = f"{opened.source} is not in a run. `tensorkeep import` makes one of it"
        except CheckpointError as error:
            cause = str(error)
        logger.warning("%s is saved without its base: %s", self.writer.storage.location, cause)
        return None

    def _learn_scores(self, entries: list[Entry]) -> None:
        self.steps = {entry.record.step for entry in entries}
        if self.policy.best:
            metric, sign = parse_best(self.policy.best)
            self._scores = [
                sign * entry.metrics[metric] for entry in ranked(entries, self.policy.best)[: self.policy.keep_best]
            ]

    def _about(self, team: Team) -> Node:
        provenance = fields(self.provenance.node(team.size))
        for name, record in (("continues", self.parent), ("resumed_from", self.resumed)):
            provenance[name] = (
                dict_node({"number": record.number, "step": record.step, "id": record.save_id}) if record else None
            )
        return dict_node({"config": self.config, "provenance": dict_node(provenance)})
