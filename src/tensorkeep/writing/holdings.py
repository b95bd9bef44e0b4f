"""What each rank holds, and what follows for the index: how tensors are split, and where the ranks differ."""

from collections.abc import Mapping, Sequence, Set

import msgspec

from tensorkeep.blocks.hashing import HashedDraft
from tensorkeep.errors import UnsupportedValueError
from tensorkeep.format.boxes import Box, volume, whole
from tensorkeep.format.index import Root, table_order
from tensorkeep.format.seal import digest
from tensorkeep.format.tree import Array, Node, Path, arrays, children, fields, path_text, unwrap


class Holdings(msgspec.Struct, frozen=True):
    """What one rank holds. The first four lists have an item for each array, in table order."""

    contents: list[bytes]
    """Equal for arrays with equal bytes."""
    sizes: list[int]
    borrowable: list[bool]
    parts: list[str]
    boxes: list[Box]
    """One for each sharded array. These come first in table order."""
    own_trees: bytes
    """The parts whose tree is not rank 0's, as JSON, or nothing."""


def part_hashes(tree: Node) -> dict[str, bytes]:
    return {part: digest(msgspec.json.encode(node)) for part, node in fields(tree).items()}


def describe_holdings(draft: HashedDraft, borrowable: Set[bytes], own_trees: bytes) -> Holdings:
    return Holdings(
        contents=[_content_key(item.hashes) for item in draft.arrays],
        sizes=[len(item.payload.data) for item in draft.arrays],
        borrowable=[not borrowable.isdisjoint(item.hashes) for item in draft.arrays],
        parts=[item.path[0] for item in draft.arrays],
        boxes=[item.payload.box for item in draft.arrays if item.payload.box is not None],
        own_trees=own_trees,
    )


def own_trees(tree: Node, leader_hashes: Mapping[str, bytes]) -> bytes:
    """The parts whose tree is not rank 0's, as JSON, or nothing."""
    hashes = part_hashes(tree)
    if hashes.keys() != leader_hashes.keys():
        raise UnsupportedValueError(
            f"The ranks save different parts: {sorted(hashes.keys() ^ leader_hashes.keys())} are not on all of them. "
            "Track the same names on every rank, or pass group=False for a run that one rank uses alone."
        )
    own = {part: node for part, node in fields(tree).items() if hashes[part] != leader_hashes[part]}
    return msgspec.json.encode(own) if own else b""


def shared_root(tree: Node, ranks: Sequence[Holdings]) -> Root:
    """The root, without its tables. `tree` is rank 0's."""
    if len({len(holdings.boxes) for holdings in ranks}) > 1:
        raise _different_shards()
    boxes_by_array = list(zip(*(holdings.boxes for holdings in ranks), strict=True))
    layouts: dict[tuple[Box, ...], int] = {}  # Layers repeat, so there are few distinct layouts.
    layout_numbers = [layouts.setdefault(boxes, len(layouts)) for boxes in boxes_by_array]
    distinct_boxes = [set(layout) for layout in layouts]
    paths = arrays(tree)
    varying = _varying_values(tree, ranks)
    for position, array in enumerate(table_order(paths)[: len(layout_numbers)]):
        boxes = distinct_boxes[layout_numbers[position]]
        if sum(map(volume, boxes)) != volume(whole(array.shape)):
            raise UnsupportedValueError(
                f"The ranks of this Run do not hold all of {path_text(paths[array])} between them. "
                "Pass as group= a process group that covers the tensor's mesh."
            )
        if len(boxes) < len(ranks) and _replicas_differ(position, len(boxes), ranks):
            varying.add(paths[array])
    return Root(tree, [], [list(layout) for layout in layouts], layout_numbers, sorted(varying))


def _content_key(hashes: list[bytes]) -> bytes:
    """Most arrays are one block. The key of any other is a byte longer, so the two kinds cannot collide."""
    return hashes[0] if len(hashes) == 1 else b"*" + digest(b"".join(hashes))


def _replicas_differ(position: int, distinct_boxes: int, ranks: Sequence[Holdings]) -> bool:
    return len({(holdings.boxes[position], holdings.contents[position]) for holdings in ranks}) > distinct_boxes


def _varying_values(tree: Node, ranks: Sequence[Holdings]) -> set[Path]:
    """The paths at which some rank has another value than rank 0. Sharded arrays are left out."""
    nodes = fields(tree)
    arrays_by_part = {part: arrays(node, (part,)) for part, node in nodes.items()}
    unsharded_by_part = {part: _unsharded(found) for part, found in arrays_by_part.items()}
    sharded_count = len(ranks[0].boxes)
    expected = dict(zip(_unsharded(arrays(tree)), ranks[0].contents[sharded_count:], strict=True))
    varying: set[Path] = set()
    for holdings in ranks[1:]:
        own_nodes = msgspec.json.decode(holdings.own_trees or b"{}", type=dict[str, Node])
        paths: list[Path] = []
        for part, node in nodes.items():
            if part not in own_nodes:
                paths += unsharded_by_part[part]
                continue
            own_arrays = arrays(own_nodes[part], (part,))
            if _shards(own_arrays) != _shards(arrays_by_part[part]):
                raise _different_shards()
            varying.update(_differences(node, own_nodes[part], (part,)))
            paths += _unsharded(own_arrays)
        for path, content in zip(paths, holdings.contents[sharded_count:], strict=True):
            if expected.get(path) != content:
                varying.add(path)
    return varying


def _unsharded(found: dict[Array, Path]) -> list[Path]:
    return [path for array, path in found.items() if array.shard is None]


def _shards(found: dict[Array, Path]) -> list[object]:
    return [(path, array.shard, array.shape) for array, path in found.items() if array.shard is not None]


def _differences(ours: Node, theirs: Node, path: Path) -> list[Path]:
    """The deepest paths at which two trees differ."""
    if msgspec.json.encode(ours) == msgspec.json.encode(theirs):
        return []
    left, right = dict(children(ours)), dict(children(theirs))
    if type(unwrap(ours)) is not type(unwrap(theirs)) or list(left) != list(right):
        return [path]
    deeper = [found for name in left for found in _differences(left[name], right[name], (*path, name))]
    return deeper or [path]


def _different_shards() -> UnsupportedValueError:
    return UnsupportedValueError(
        "The ranks hold different DTensors, as under pipeline parallelism. "
        "Give each stage a Run of its own, with group= that stage's process group."
    )
