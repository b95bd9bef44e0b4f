"""Open a checkpoint as one of its ranks saved it."""

from functools import cached_property

from tensorkeep.format.notes import Entry
from tensorkeep.format.tree import Node, Path, dict_node, fields
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.interface import Storage
from tensorkeep.writing.team import Team


class _RankView(InRun):
    @cached_property
    def tree(self) -> Node:
        own = fields(self.contents.index.tree)
        return dict_node({part: own.get(part, node) for part, node in fields(super().tree).items()})

    def warn_of_conflicts(self, path: Path, node: Node) -> None:
        """Nothing conflicts within one rank."""

    def afresh(self) -> InRun:
        return _RankView(self.storage, self.entry, rank=self._rank)


def open_for_rank(storage: Storage, entry: Entry, team: Team) -> InRun:
    """Open it with this rank's part of the index, or with rank 0's if it was saved by another number of ranks."""
    return InRun(storage, entry, rank=team.rank if entry.record.ranks == team.size else 0)


def as_saved_by_this_rank(opened: InRun, team: Team) -> InRun:
    """A view in which `load` and `load_into` find this rank's own values, where they would otherwise find rank 0's.

    On another number of ranks there is no such view, and all get the same values.
    """
    if team.size == 1 or team.size != opened.entry.record.ranks:
        return opened
    return _RankView(opened.storage, opened.entry, rank=team.rank)
