"""What each rank holds, as rank 0 is told of it."""

from collections.abc import Mapping, Set

import msgspec

from tensorkeep.blocks.hashing import HashedDraft
from tensorkeep.blocks.payload import Draft
from tensorkeep.format.boxes import Box
from tensorkeep.format.seal import digest
from tensorkeep.format.tree import Node, arrays, dict_node, fields
from tensorkeep.team.replicas import Replica, replicas_in

Holder = tuple[int, int]
"""A rank, and the position of an array among its holdings."""


class Holdings(msgspec.Struct, frozen=True):
    """The first six lists have an item for each array, in table order."""

    contents: list[bytes]
    """Equal for arrays with equal bytes."""
    sizes: list[int]
    borrowable: list[bool]
    """Whether the rank could borrow some of the array's blocks."""
    parts: list[str]
    are_parameters: list[bool]
    are_stable: list[bool]
    boxes: list[tuple[Box, ...]]
    """For each sharded array. These come first in table order."""
    trees: dict[str, bytes | None]
    """As `differing_trees` gives them."""
    in_file_groups: list[int] = []
    """The positions of the arrays that this rank must write itself, each in a place of its own."""
    replicas: list[Replica] = []


def part_hashes(tree: Node) -> dict[str, bytes]:
    return {part: digest(msgspec.json.encode(node)) for part, node in fields(tree).items()}


def number_sharded_arrays(draft: Draft) -> None:
    """Number them in the order of the tree. The nodes are changed in place."""
    if any(payload.boxes is not None for payload in draft.payloads.values()):
        sharded = [array for array in arrays(draft.tree) if array.shard is not None]
        for number, array in enumerate(sharded):
            array.shard = number


def in_leaders_order(draft: Draft, leader_parts: Mapping[str, bytes]) -> Draft:
    """Put the parts that rank 0 has first, in its order, and then the others by name."""
    parts = fields(draft.tree)
    names = [name for name in leader_parts if name in parts] + sorted(parts.keys() - leader_parts.keys())
    return Draft(dict_node({name: parts[name] for name in names}), draft.payloads)


def differing_trees(tree: Node, leader_parts: Mapping[str, bytes] | None) -> dict[str, bytes | None]:
    """The tree of each part as JSON, or None if it is the same as rank 0's. Rank 0 has no `leader_parts`."""
    trees: dict[str, bytes | None] = dict.fromkeys(fields(tree))
    if leader_parts is not None:
        for part, node in fields(tree).items():
            text = msgspec.json.encode(node)
            trees[part] = None if digest(text) == leader_parts.get(part) else text
    return trees


def describe_holdings(draft: HashedDraft, borrowable: Set[bytes], trees: dict[str, bytes | None]) -> Holdings:
    """`borrowable` has the hashes of the blocks that this rank need not write."""
    boxes = [item.payload.boxes for item in draft.arrays if item.payload.boxes is not None]
    distinct = {held: held for held in boxes}  # One object is sent once.
    return Holdings(
        contents=[content_key(item.hashes) for item in draft.arrays],
        sizes=[len(item.payload.data) for item in draft.arrays],
        borrowable=[not borrowable.isdisjoint(item.hashes) for item in draft.arrays],
        parts=[item.path[0] for item in draft.arrays],
        are_parameters=[item.payload.is_parameter for item in draft.arrays],
        are_stable=[item.payload.stable for item in draft.arrays],
        boxes=[distinct[held] for held in boxes],
        trees=trees,
        in_file_groups=[position for position, item in enumerate(draft.arrays) if item.file_group],
        replicas=replicas_in(draft),
    )


def content_key(hashes: list[bytes]) -> bytes:
    """Most arrays are one block. The key of any other is a byte longer, so the two kinds cannot collide."""
    return hashes[0] if len(hashes) == 1 else b"*" + digest(b"".join(hashes))
