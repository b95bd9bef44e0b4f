"""Repeat the last save's assignment while it still holds, which spares rank 0 a look at every array of every rank.

It holds while the ranks have the same arrays, the arrays that were equal are equal, and the replicas that differed
differ. Each rank checks the first itself. For the second, one number is added up over the ranks. For the third, two
ranks show their hashes.
"""

from collections.abc import Mapping, Sequence, Set
from functools import partial
from typing import NamedTuple

import msgspec

from tensorkeep.blocks.hashing import HashedArray, HashedDraft
from tensorkeep.format.record import ABOUT_PART, HISTORY_PART
from tensorkeep.format.seal import digest
from tensorkeep.team.assign import TINY, Assignment, assign, everything, with_own_arrays
from tensorkeep.team.holdings import Holder, content_key, describe_holdings, differing_trees
from tensorkeep.team.team import Team, in_lengths
from tensorkeep.team.union import Merged, Trees, joined_trees, trees_of, trees_section

_StoredParts = Sequence[list[str]]
"""For each of some ranks, the parts whose trees it stores."""


class _Precedent(NamedTuple):
    save_id: str
    outline: object
    assignment: Assignment


class _Claim(NamedTuple):
    """Some ranks say that they have the same arrays as in an earlier save."""

    save_id: str
    ranks: int
    trees: Trees
    balance: int
    shown: dict[Holder, bytes]
    """The contents of the witnesses."""


class Assigner:
    def __init__(self) -> None:
        self._precedent: _Precedent | None = None

    def assign(
        self, team: Team, save_id: str, draft: HashedDraft, borrowable: Set[bytes], leader_parts: Mapping[str, bytes]
    ) -> Assignment:
        """`borrowable` has the hashes of the blocks that this rank need not write. Collective."""
        if team.size == 1 and all(item.payload.boxes is None for item in draft.arrays):
            return everything(draft)
        trees = differing_trees(draft.tree, leader_parts if team.rank > 0 else None)
        count = _count_without_notes(draft.arrays)
        shared = msgspec.structs.replace(draft, arrays=draft.arrays[:count])
        outline = _outline(shared.arrays, trees)
        assignment = self._repeat(team, shared, outline, trees)
        if assignment is None:
            assignment = team.exchange(describe_holdings(shared, borrowable, trees), partial(assign, draft.tree))
            self._precedent = _Precedent(save_id, outline, assignment) if assignment.may_repeat else None
        return with_own_arrays(assignment, team.rank, draft)

    def _repeat(
        self, team: Team, draft: HashedDraft, outline: object, trees: dict[str, bytes | None]
    ) -> Assignment | None:
        """The last assignment with today's trees, if it holds on all ranks."""
        precedent, root = self._precedent, None
        placement = precedent.assignment.placement if precedent else None

        def judge(claim: _Claim | None) -> _StoredParts | None:
            nonlocal root
            if claim is None or placement is None or claim.balance:
                return None
            if any(claim.shown[one] == claim.shown[other] for one, other in placement.witnesses):
                return None
            merged = Merged(draft.tree, claim.trees, team.size)
            if not merged.fits(placement):
                return None
            root, stored = merged.join(placement)
            return stored

        claim = _claim(precedent, team.rank, draft, trees) if precedent and precedent.outline == outline else None
        stored = team.reduce(claim, _together, judge, _for_each)
        if stored is None or precedent is None:
            return None
        return msgspec.structs.replace(precedent.assignment, trees=trees_section(trees, stored[0]), root=root)


def _count_without_notes(items: list[HashedArray]) -> int:
    """The curves and the provenance end a table. They grow from save to save, and no two ranks share them."""
    count = len(items)
    while count and items[count - 1].path[0] in (HISTORY_PART, ABOUT_PART) and items[count - 1].payload.boxes is None:
        count -= 1
    return count


def _outline(items: list[HashedArray], trees: Mapping[str, object]) -> object:
    """All that an assignment depends on and that one rank can see.

    That includes how many of its arrays differ, so that one which has become a copy of another is stored once.
    """
    contents = {content_key(item.hashes) for item in items if len(item.payload.data) > TINY}
    return list(trees), list(map(_outline_of_array, items)), len(contents)


def _outline_of_array(item: HashedArray) -> object:
    payload = item.payload
    split = None if payload.boxes is None else (payload.boxes, item.array.shape)
    return item.path, len(item.hashes), split, payload.is_parameter, payload.replicated_in, payload.stable


def _claim(precedent: _Precedent, rank: int, draft: HashedDraft, trees: dict[str, bytes | None]) -> _Claim:
    def content(position: int) -> bytes:
        return content_key(draft.arrays[position].hashes)

    balance = sum(
        weight * int.from_bytes(digest(b"%d:%b" % (group, content(position))), "little")
        for position, group, weight in precedent.assignment.weights
    )
    shown = {(rank, position): content(position) for position in precedent.assignment.witnesses}
    return _Claim(precedent.save_id, 1, trees_of(rank, trees), balance, shown)


def _together(offers: list[_Claim | None]) -> _Claim | None:
    claims = [claim for claim in offers if claim]
    if len(claims) < len(offers) or len({claim.save_id for claim in claims}) > 1:
        return None
    return _Claim(
        claims[0].save_id,
        ranks=sum(claim.ranks for claim in claims),
        trees=joined_trees(claim.trees for claim in claims),
        balance=sum(claim.balance for claim in claims),
        shown={holder: content for claim in claims for holder, content in claim.shown.items()},
    )


def _for_each(stored: _StoredParts | None, claims: list[_Claim | None]) -> Sequence[_StoredParts | None]:
    if stored is None:
        return [None] * len(claims)
    return in_lengths(stored, (claim.ranks for claim in claims if claim))
