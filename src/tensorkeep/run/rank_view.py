"""A checkpoint as one of its ranks saved it, for `load` and `load_into`, which otherwise give rank 0's values."""

from functools import cached_property

from tensorkeep.format.tree import Node, Path, dict_node, fields
from tensorkeep.sources.stored import InRun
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


def as_saved_by_this_rank(opened: InRun, team: Team) -> InRun:
    """On another number of ranks there is no such view, and all get the same."""
    if team.size == 1 or team.size != opened.entry.record.ranks:
        return opened
    return _RankView(opened.storage, opened.entry, rank=team.rank)
