"""Decide which rank writes what. Rank 0 does this, from the holdings of all ranks."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import msgspec

from tensorkeep.blocks.hashing import HashedDraft
from tensorkeep.format.index import BLOCK_SIZE, Root, block_count
from tensorkeep.format.tree import Node
from tensorkeep.team.holdings import Holder, Holdings
from tensorkeep.team.replicas import Vote, vote
from tensorkeep.team.union import Merged, Placement, joined_trees, trees_of, trees_section

TINY = BLOCK_SIZE >> 8


class Assignment(msgspec.Struct):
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
    may_repeat: bool = False
    """Whether later saves may use it too. They may not while replicas are in dispute."""
    weights: list[tuple[int, int, int]] = []
    """For each array that is equal to others: its position, a number for them all, and a weight.

    The weights of equal arrays add up to 0. So their weighted hashes do too, for as long as they stay equal.
    """
    witnesses: list[int] = []
    """The positions of this rank's arrays among the placement's `witnesses`."""
    placement: Placement | None = None
    """For rank 0."""


def assign(tree: Node, ranks: Sequence[Holdings]) -> list[Assignment]:
    """Give each distinct array to one of the ranks that hold it. `tree` is rank 0's."""
    votes, is_unanimous = vote([holdings.replicas for holdings in ranks], [holdings.contents for holdings in ranks])
    ranks = list(map(_as_voted, ranks, votes))
    trees = joined_trees(trees_of(rank, holdings.trees) for rank, holdings in enumerate(ranks))
    merged = Merged(tree, trees, len(ranks))
    placement, holders_by_box = merged.place(ranks)
    groups = _equal_arrays(ranks, holders_by_box if is_unanimous else ())
    assignments = [
        Assignment([], [(0, 0)] * len(holdings.contents), [], outcome, may_repeat=is_unanimous)
        for holdings, outcome in zip(ranks, votes, strict=True)
    ]
    _share_out(groups, ranks, assignments)
    for number, ((rank, position), *others) in enumerate(held for held in groups if len(held) > 1):
        assignments[rank].weights.append((position, number, -len(others)))
        for other, at in others:
            assignments[other].weights.append((at, number, 1))
    for rank, position in itertools.chain(*placement.witnesses):
        assignments[rank].witnesses.append(position)
    root, stored = merged.join(placement)
    for assignment, holdings, parts in zip(assignments, ranks, stored, strict=True):
        assignment.trees = trees_section(holdings.trees, parts)
    assignments[0].root, assignments[0].placement = root, placement
    return assignments


def everything(draft: HashedDraft) -> Assignment:
    """For one process without shards. The table keeps the order of the tree."""
    nothing = Assignment(owned=[], starts=[], also_for=[], vote=Vote({}, []), root=Root(draft.tree, []))
    return with_own_arrays(nothing, 0, draft)


def with_own_arrays(assignment: Assignment, rank: int, draft: HashedDraft) -> Assignment:
    """Give a rank the arrays of its draft that come after those which the assignment covers."""
    block_counts = [len(item.hashes) for item in draft.arrays]
    added = range(len(assignment.starts), len(block_counts))
    taken = sum(block_counts[position] for position in assignment.owned)
    *first_rows, _ = itertools.accumulate(block_counts[added.start :], initial=taken)
    starts = assignment.starts + [(rank, row) for row in first_rows]
    return msgspec.structs.replace(assignment, owned=[*assignment.owned, *added], starts=starts)


def _equal_arrays(ranks: Sequence[Holdings], holders_by_box: Iterable[list[Holder]]) -> list[list[Holder]]:
    """What is stored once. Tiny arrays are often equal by chance, and not for long, so only their replicas count."""
    keys: list[list[Hashable]] = [list(holdings.contents) for holdings in ranks]
    for number, holders in enumerate(holders_by_box):
        for rank, position in holders:
            if ranks[rank].sizes[position] <= TINY:
                keys[rank][position] = number, ranks[rank].contents[position]
    groups: dict[Hashable, list[Holder]] = defaultdict(list)
    for rank, of_rank in enumerate(keys):
        for position, key in enumerate(of_rank):
            groups[key].append((rank, position))
    return list(groups.values())


def _share_out(groups: list[list[Holder]], ranks: Sequence[Holdings], assignments: list[Assignment]) -> None:
    """Choose an owner for each group of equal arrays."""
    # The bytes that each rank has to write. Later saves write only those that are not stable, so both are evened out.
    loads = {is_stable: [0] * len(ranks) for is_stable in (False, True)}
    rows = [0] * len(ranks)  # The length of each rank's table.

    def give(rank: int, position: int, held: list[Holder]) -> tuple[int, int]:
        """Add an array to the table of a rank that holds it. Returns the rank, and the array's first row."""
        holdings, start = ranks[rank], (rank, rows[rank])
        if len(held) > 1:
            other_parts = {ranks[other].parts[at] for other, at in held} - {holdings.parts[position]}
            assignments[rank].also_for.extend((position, part) for part in other_parts)
        assignments[rank].owned.append(position)
        rows[rank] += block_count(holdings.sizes[position])
        if not holdings.borrowable[position]:
            loads[holdings.are_stable[position]][rank] += holdings.sizes[position]
        return start

    def turn(held: list[Holder]) -> tuple[bool, bool, int]:
        """What leaves no choice is counted first, and the rest then evens out the loads, largest first."""
        rank, position = held[0]
        return in_file_groups.isdisjoint(held), len(held) > 1, -ranks[rank].sizes[position]

    in_file_groups = {(0, position) for position in ranks[0].in_file_groups}
    for held in sorted(groups, key=turn):
        # Each array in a file group has rows of its own, even if another array has the same bytes.
        owners = [holder for holder in held if holder in in_file_groups] if in_file_groups else []
        starts = {owner: give(*owner, held) for owner in owners or [_choose_owner(held, ranks, assignments, loads)]}
        first = next(iter(starts.values()))
        for rank, position in held:
            assignments[rank].starts[position] = starts.get((rank, position), first)


def _as_voted(holdings: Holdings, outcome: Vote) -> Holdings:
    """An outvoted array refers to the majority's blocks, as if it had the same bytes."""
    if not outcome.outvoted:
        return holdings
    contents = [outcome.outvoted.get(position, content) for position, content in enumerate(holdings.contents)]
    in_file_groups = [position for position in holdings.in_file_groups if position not in outcome.outvoted]
    return msgspec.structs.replace(holdings, contents=contents, in_file_groups=in_file_groups)


def _choose_owner(
    held: list[Holder], ranks: Sequence[Holdings], assignments: list[Assignment], loads: dict[bool, list[int]]
) -> Holder:
    """A rank that can borrow the array comes first, and then the one with the least to write."""
    if len(held) == 1:
        return held[0]
    held = [(rank, position) for rank, position in held if position not in assignments[rank].vote.outvoted]
    candidates = [(rank, position) for rank, position in held if ranks[rank].borrowable[position]] or held
    rank, position = candidates[0]
    if ranks[rank].sizes[position] <= TINY:  # Tiny arrays stay together, so that a reader needs few tables.
        return rank, position
    of_its_kind = loads[ranks[rank].are_stable[position]]
    return min(candidates, key=lambda holder: of_its_kind[holder[0]])
