"""Decide which rank writes what. Rank 0 does this, from the holdings of all ranks."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from tensorkeep.format.index import BLOCK_SIZE, Root, block_count
from tensorkeep.format.tree import Node
from tensorkeep.team.holdings import Holdings
from tensorkeep.team.replicas import Vote, vote
from tensorkeep.team.union import join

_TINY = BLOCK_SIZE >> 8

_Holder = tuple[int, int]
"""A rank, and the position of an array among its holdings."""


class Assignment(msgspec.Struct, frozen=True):
    """What one rank is to write."""

    owned: list[int]
    """The positions of the arrays whose blocks make up this rank's table."""
    starts: list[tuple[int, int]]
    """For each of this rank's arrays, the rank whose table has its blocks, and the first row there."""
    also_for: list[tuple[int, str]]
    """The position of an owned array, and another part that has the same bytes on some rank."""
    vote: Vote
    trees: bytes = b""
    """The section of this rank's table that holds trees."""
    root: Root | None = None
    """For rank 0: the root of the index, without its tables."""


def assign(tree: Node, ranks: Sequence[Holdings]) -> list[Assignment]:
    """Give each distinct array to one of the ranks that hold it. `tree` is rank 0's."""
    if len(ranks) == 1 and not ranks[0].boxes:
        return [_everything(tree, ranks[0])]
    votes = vote([holdings.replicas for holdings in ranks], [holdings.contents for holdings in ranks])
    ranks = list(map(_as_voted, ranks, votes))
    holders: dict[bytes, list[_Holder]] = defaultdict(list)
    for rank, holdings in enumerate(ranks):
        for position, content in enumerate(holdings.contents):
            holders[content].append((rank, position))
    sizes: dict[bytes, int] = {}
    for content, held in holders.items():
        rank, position = held[0]
        sizes[content] = ranks[rank].sizes[position]
    owned: list[list[int]] = [[] for _ in ranks]
    also_for: list[list[tuple[int, str]]] = [[] for _ in ranks]
    loads = [0] * len(ranks)  # The bytes that each rank has to write.
    rows = [0] * len(ranks)  # The length of each rank's table.
    starts: dict[bytes, tuple[int, int]] = {}

    def give(rank: int, position: int) -> tuple[int, int]:
        """Add an array to the table of a rank that holds it. Returns the rank, and the array's first row."""
        content, start = ranks[rank].contents[position], (rank, rows[rank])
        if len(holders[content]) > 1:
            other_parts = {ranks[other].parts[at] for other, at in holders[content]} - {ranks[rank].parts[position]}
            also_for[rank] += [(position, part) for part in other_parts]
        owned[rank].append(position)
        starts.setdefault(content, start)
        rows[rank] += block_count(sizes[content])
        if not ranks[rank].borrowable[position]:
            loads[rank] += sizes[content]
        return start

    # Each array in a file group has rows of its own, even if another array has the same bytes.
    in_file_groups = {position: give(0, position) for position in ranks[0].in_file_groups}
    rest = [content for content in holders if content not in starts]
    # What only one rank holds is counted first, and the rest then evens out the loads, largest first.
    for content in sorted(rest, key=lambda content: (len(holders[content]) > 1, -sizes[content])):
        held = [(rank, position) for rank, position in holders[content] if position not in votes[rank].outvoted]
        rank, position = _choose_owner(held, sizes[content], ranks, loads) if len(held) > 1 else held[0]
        give(rank, position)
    all_starts = [[starts[content] for content in holdings.contents] for holdings in ranks]
    for position, start in in_file_groups.items():
        all_starts[0][position] = start
    root, trees = join(tree, ranks)
    return [
        Assignment(owned[rank], all_starts[rank], also_for[rank], votes[rank], trees[rank], root if rank == 0 else None)
        for rank in range(len(ranks))
    ]


def _as_voted(holdings: Holdings, outcome: Vote) -> Holdings:
    """An outvoted array refers to the majority's blocks, as if it had the same bytes."""
    if not outcome.outvoted:
        return holdings
    contents = [outcome.outvoted.get(position, content) for position, content in enumerate(holdings.contents)]
    in_file_groups = [position for position in holdings.in_file_groups if position not in outcome.outvoted]
    return msgspec.structs.replace(holdings, contents=contents, in_file_groups=in_file_groups)


def _everything(tree: Node, holdings: Holdings) -> Assignment:
    """With nothing to share out, the table keeps the order of the tree."""
    first_rows = list(itertools.accumulate(map(block_count, holdings.sizes), initial=0))[:-1]
    starts = [(0, row) for row in first_rows]
    return Assignment(
        owned=list(range(len(starts))), starts=starts, also_for=[], vote=Vote({}, []), root=Root(tree, [])
    )


def _choose_owner(held: list[_Holder], size: int, ranks: Sequence[Holdings], loads: list[int]) -> _Holder:
    """A rank that can borrow the array comes first, and then the one with the least to write."""
    candidates = [(rank, position) for rank, position in held if ranks[rank].borrowable[position]] or held
    if size <= _TINY:  # Tiny arrays stay together, so that a reader needs few tables.
        return candidates[0]
    return min(candidates, key=lambda holder: loads[holder[0]])
