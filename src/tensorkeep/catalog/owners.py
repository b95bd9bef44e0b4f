"""Decide which rank writes what, by content. Rank 0 runs this on every rank's listing."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

import msgspec

from tensorkeep.blocks.boxes import Box, volume, whole
from tensorkeep.blocks.index import Root, table_order
from tensorkeep.blocks.payload import BLOCK_SIZE, Payload, block_count
from tensorkeep.blocks.seal import digest
from tensorkeep.blocks.tree import Array, Node, Path, arrays, children, fields, path_text, unwrap
from tensorkeep.errors import UnsupportedValueError


class Listing(msgspec.Struct):
    """What one rank holds: a row for each array, in table order."""

    contents: list[bytes]
    """A hash of the block hashes."""
    sizes: list[int]
    borrowable: list[bool]
    boxes: list[Box]
    """Of the sharded arrays, which come first."""
    parts: list[str]
    own_trees: bytes
    """The parts whose tree is not rank 0's, as JSON, or nothing."""


class Share(msgspec.Struct):
    """What one rank is to do."""

    owned: list[int]
    """The positions of the arrays whose blocks make up its table."""
    starts: list[tuple[int, int]]
    also_for: list[tuple[int, str]]
    """An owned array, and another part that has the same bytes on some rank."""


def list_arrays(payloads: Sequence[Payload], parts: list[str], known: Container[bytes], own_trees: bytes) -> Listing:
    return Listing(
        [digest(b"".join(payload.hashes or ())) for payload in payloads],
        [len(payload.data) for payload in payloads],
        [any(h in known for h in payload.hashes or ()) for payload in payloads],
        [payload.box for payload in payloads if payload.box is not None],
        parts,
        own_trees,
    )


def assign(listings: Sequence[Listing]) -> list[Share]:
    """Give each distinct array to one of the ranks that hold it: one that can borrow it, else the least loaded."""
    holders: dict[bytes, list[tuple[int, int]]] = defaultdict(list)
    for rank, listing in enumerate(listings):
        for position, content in enumerate(listing.contents):
            holders[content].append((rank, position))
    shares = [Share([], [], []) for _ in listings]
    loads, rows = [0] * len(listings), [0] * len(listings)
    starts: dict[bytes, tuple[int, int]] = {}
    sizes = {content: listings[held[0][0]].sizes[held[0][1]] for content, held in holders.items()}
    for content in sorted(holders, key=lambda content: (len(holders[content]) > 1, -sizes[content])):
        held, size = holders[content], sizes[content]
        rank, position = held[0]
        if len(held) > 1:
            borrowers = [(rank, position) for rank, position in held if listings[rank].borrowable[position]]
            # Tiny arrays stay with the first holder, so that a reader needs few tables.
            rank, position = min(borrowers or held, key=lambda h: loads[h[0]] if size > BLOCK_SIZE >> 8 else 0)
            others = {listings[other].parts[at] for other, at in held} - {listings[rank].parts[position]}
            shares[rank].also_for += [(position, part) for part in others]
        starts[content] = rank, rows[rank]
        shares[rank].owned.append(position)
        rows[rank] += block_count(size)
        loads[rank] += 0 if listings[rank].borrowable[position] else size
    for share, listing in zip(shares, listings, strict=True):
        share.starts = [starts[content] for content in listing.contents]
    return shares


def shared_root(tree: Node, listings: Sequence[Listing]) -> Root:
    """The root, but for its tables."""
    if len({len(listing.boxes) for listing in listings}) > 1:
        raise _different_shards()
    numbers: dict[tuple[Box, ...], int] = {}  # layers repeat, so there are few distinct layouts
    by_array = list(zip(*(listing.boxes for listing in listings), strict=True))
    sharded = [numbers.setdefault(layout, len(numbers)) for layout in by_array]
    layouts = [list(layout) for layout in numbers]
    paths = arrays(tree)
    for array in table_order(paths)[: len(sharded)]:
        if sum(map(volume, set(by_array[array.shard or 0]))) != volume(whole(array.shape)):
            raise UnsupportedValueError(
                f"The ranks of this Run do not hold all of {path_text(paths[array])} between them. "
                "Pass as group= a process group that covers the tensor's mesh."
            )
    return Root(
        tree, [], layouts, sharded, sorted(_varying(tree, listings, [len(set(boxes)) for boxes in layouts], sharded))
    )


def part_hashes(tree: Node) -> dict[str, bytes]:
    return {part: digest(msgspec.json.encode(node)) for part, node in fields(tree).items()}


def own_trees(tree: Node, leader_hashes: Mapping[str, bytes]) -> bytes:
    hashes = part_hashes(tree)
    if hashes.keys() != leader_hashes.keys():
        raise UnsupportedValueError(
            f"The ranks save different parts: {sorted(hashes.keys() ^ leader_hashes.keys())} are not on all of them. "
            "Track the same names on every rank, or pass group=False for a run that one rank uses alone."
        )
    own = {part: node for part, node in fields(tree).items() if hashes[part] != leader_hashes[part]}
    return msgspec.json.encode(own) if own else b""


def _varying(tree: Node, listings: Sequence[Listing], distinct: list[int], sharded: list[int]) -> set[Path]:
    """The values that some rank has otherwise than rank 0, or than another holder of the same shard."""
    ours, paths = fields(tree), arrays(tree)
    order, count = table_order(paths), len(sharded)
    varying = {
        paths[order[n]]
        for n in range(count)
        if distinct[sharded[n]] < len(listings)
        and len({(listing.boxes[n], listing.contents[n]) for listing in listings}) > distinct[sharded[n]]
    }
    expected = dict(zip(map(paths.get, order[count:]), listings[0].contents[count:], strict=True))
    by_part = {part: arrays(node, (part,)) for part, node in ours.items()}
    for listing in listings[1:]:
        own = msgspec.json.decode(listing.own_trees or b"{}", type=dict[str, Node])
        theirs: list[Path] = []
        for part, found in by_part.items():
            if part in own:
                varying.update(_differences(ours[part], own[part], (part,)))
                shards = _shards(found)
                found = arrays(own[part], (part,))
                if _shards(found) != shards:
                    raise _different_shards()
            theirs += [path for array, path in found.items() if array.shard is None]
        varying.update(
            p for p, content in zip(theirs, listing.contents[count:], strict=True) if expected.get(p) != content
        )
    return varying


def _shards(found: dict[Array, Path]) -> list[object]:
    return [(path, array.shard, array.shape) for array, path in found.items() if array.shard is not None]


def _differences(ours: Node, theirs: Node, path: Path) -> list[Path]:
    if msgspec.json.encode(ours) == msgspec.json.encode(theirs):
        return []
    left, right = dict(children(ours)), dict(children(theirs))
    if type(unwrap(ours)) is not type(unwrap(theirs)) or list(left) != list(right):
        return [path]
    return [found for name in left for found in _differences(left[name], right[name], (*path, name))] or [path]


def _different_shards() -> UnsupportedValueError:
    return UnsupportedValueError(
        "The ranks hold different DTensors, as under pipeline parallelism. "
        "Give each stage a Run of its own, with group= that stage's process group."
    )
