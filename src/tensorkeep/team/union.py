"""Make the root of the index from what the ranks hold: how tensors are split, and where the ranks differ."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from tensorkeep.errors import UnsupportedValueError
from tensorkeep.format.boxes import Box, volume, whole
from tensorkeep.format.index import Root, Union
from tensorkeep.format.record import is_reserved
from tensorkeep.format.tree import Array, KeyPath, Node, dict_node, fields, path_text
from tensorkeep.team.holdings import Holdings
from tensorkeep.team.merging import Merger, Variant

_Boxes = tuple[Box, ...]
"""What one rank holds of an array."""
_Layout = tuple[tuple[int, ...], tuple[_Boxes, ...]]
"""Some ranks, and the boxes of each."""
_Source = tuple[Variant, Array]
"""An array as some of the ranks have it, before the merge."""
_Places = list[tuple[int, int]]
"""Where a merged array lies: numbers of layouts, each with the array's position in the tables of those ranks."""


class Joined(NamedTuple):
    root: Root
    """Without its tables."""
    trees: list[bytes]
    """For each rank, the section of its table that holds trees."""


def join(tree: Node, ranks: Sequence[Holdings]) -> Joined:
    """`tree` is rank 0's. The root gets a union only if the ranks hold different keys or split a tensor irregularly."""
    variants = _variants(tree, ranks)
    merger, splits = Merger(), _Splits(ranks)
    merged = {
        part: merger.merge([(variant, variant.node) for variant in found], (part,))
        for part, found in variants.items()
        if not is_reserved(part)
    }
    splits.place_all(merger, variants)
    root = Root(tree, [], varies=sorted(merger.varies | splits.varies), conflicts=sorted(splits.conflicts))
    have_same_parts = all(holdings.trees.keys() == ranks[0].trees.keys() for holdings in ranks)
    if have_same_parts and not merger.uneven and splits.add_if_regular(root):
        return Joined(root, [_json_object(holdings.trees) for holdings in ranks])
    # Of the ranks that have the same tree for a part, the lowest stores it.
    holders = {part: [-1] * len(ranks) for part in variants}
    for part, found in variants.items():
        for variant in found:
            for rank in variant.ranks:
                holders[part][rank] = variant.ranks[0]
    layouts = [[(rank, list(boxes)) for rank, boxes in zip(*layout, strict=True)] for layout in splits.layouts]
    root.union = Union(dict_node(merged), layouts, splits.places, holders, merger.uneven)
    stored = [
        {part: text for part, text in holdings.trees.items() if holders[part][rank] == rank}
        for rank, holdings in enumerate(ranks)
    ]
    return Joined(root, list(map(_json_object, stored)))


def _variants(tree: Node, ranks: Sequence[Holdings]) -> dict[str, list[Variant]]:
    """The distinct trees of each part. The parts are in the order of `in_leaders_order`."""
    leader = fields(tree)
    names = [*leader, *sorted({part for holdings in ranks for part in holdings.trees} - leader.keys())]
    found: dict[str, dict[bytes | None, Variant]] = {part: {} for part in names}
    for rank, holdings in enumerate(ranks):
        offset = len(holdings.boxes)
        for part, text in holdings.trees.items():
            if text not in found[part]:
                found[part][text] = Variant(leader[part] if text is None else msgspec.json.decode(text, type=Node))
            variant = found[part][text]
            variant.ranks.append(rank)
            variant.offsets.append(offset)
            offset += len(variant.unsharded)
    return {part: list(by_text.values()) for part, by_text in found.items()}


def _json_object(trees: dict[str, bytes | None]) -> bytes:
    present = {part: msgspec.Raw(text) for part, text in trees.items() if text is not None}
    return msgspec.json.encode(present) if present else b""


class _Splits:
    """Finds the boxes of each merged array, and compares the bytes of the ranks that hold the same box."""

    def __init__(self, ranks: Sequence[Holdings]) -> None:
        self._ranks = ranks
        self.layouts: dict[_Layout, int] = {}
        """Ranks and their boxes, numbered. Layers repeat, so there are few distinct layouts."""
        self.places: list[_Places] = []
        self.varies: set[KeyPath] = set()
        self.conflicts: set[KeyPath] = set()
        self._boxes: list[tuple[_Boxes, ...]] = []
        """Those of each layout, by its number."""
        self._covers: dict[tuple[int, ...], tuple[int, bool]] = {}
        """The results of `_cover`, by the numbers of the layouts."""
        self._sharded: list[tuple[Array, _Places]] = []
        self._placed: set[_Source] = set()
        """The sharded sources that have their places."""

    def place_all(self, merger: Merger, variants: dict[str, list[Variant]]) -> None:
        self.places = [self._place(array, path, sources) for array, (path, sources) in merger.sources.items()]
        for path, source in merger.misshapen:
            self._note_varying(path, [source])
        # A sharded array that the merge has left out is still needed by the ranks that saved it.
        for part, found in variants.items():
            for variant in found:
                for array, path in variant.paths.items():
                    if array.shard is not None and (variant, array) not in self._placed:
                        self.places.append(self._place(array, (part, *path), [(variant, array)]))

    def add_if_regular(self, root: Root) -> bool:
        """Give the root its layouts and return True, if each sharded array is one box at one position on every rank."""
        rank_count, layouts = len(self._ranks), list(self.layouts)
        numbers: dict[tuple[int, ...], int] = {}
        regular: list[list[Box]] = []
        by_position = {}
        for array, places in self._sharded:
            key = (*(layout for layout, _ in places), len(array.shape))
            if key not in numbers:
                held = {rank: boxes for layout, _ in places for rank, boxes in zip(*layouts[layout], strict=True)}
                box_counts = set(map(len, held.values()))
                # A rank without a box is given an empty one, which a tensor without dimensions cannot have.
                allowed_counts = {0, 1} if array.shape else {1}
                if len(held) < rank_count or not box_counts <= allowed_counts:
                    return False
                nothing = whole((0,) * len(array.shape))
                numbers[key] = len(regular)
                regular.append([held[rank][0] if held[rank] else nothing for rank in range(rank_count)])
            if len({position for _, position in places}) > 1:
                return False
            by_position[places[0][1]] = numbers[key]
        if any(len(holdings.boxes) != len(by_position) for holdings in self._ranks):
            return False
        root.layouts, root.sharded = regular, [by_position[position] for position in sorted(by_position)]
        return True

    def _place(self, array: Array, path: KeyPath, sources: list[_Source]) -> _Places:
        """Find where a merged array lies. Raises if the ranks do not hold all of it between them."""
        is_sharded = any(source.shard is not None for _, source in sources)
        places = [self._place_of(variant, source) for variant, source in sources]
        held, has_replicas = self._cover(places)
        if held > volume(whole(array.shape)) and len(sources) > 1:  # They are split in ways that cannot be compared.
            self._note_varying(path, sources)
            return self._place(array, path, sources[:1])
        if held != volume(whole(array.shape)):
            raise UnsupportedValueError(
                f"The ranks of this Run do not hold {path_text(path)} exactly once between them. Track it on all "
                "ranks that have a shard of it, and pass as group= a process group that includes them."
            )
        if has_replicas and self._replicas_differ(sources, places):
            self._note_varying(path, sources)
        if is_sharded:
            self._sharded.append((array, places))
            self._placed.update(sources)
        return places

    def _place_of(self, variant: Variant, array: Array) -> tuple[int, int]:
        """The number of the array's layout, and its position. One that is not sharded lies in its lowest rank."""
        layout: _Layout
        if array.shard is None:
            layout = (variant.ranks[0],), ((whole(array.shape),),)
            position = variant.offsets[0] + variant.unsharded[array]
        else:
            layout = tuple(variant.ranks), tuple(self._ranks[rank].boxes[array.shard] for rank in variant.ranks)
            position = array.shard
        number = self.layouts.setdefault(layout, len(self.layouts))
        if number == len(self._boxes):
            self._boxes.append(layout[1])
        return number, position

    def _cover(self, places: _Places) -> tuple[int, bool]:
        """How many elements the distinct boxes hold, and whether several ranks may have the same ones."""
        key = tuple(layout for layout, _ in places)
        if key not in self._covers:
            shares = [boxes for layout in key for boxes in self._boxes[layout] if boxes]
            distinct = {box for boxes in shares for box in boxes}
            has_replicas = len(distinct) < sum(map(len, shares)) or any(len(self._boxes[layout]) == 1 for layout in key)
            self._covers[key] = sum(map(volume, distinct)), has_replicas
        return self._covers[key]

    def _replicas_differ(self, sources: list[_Source], places: _Places) -> bool:
        contents: dict[_Boxes, bytes] = {}
        for (variant, array), (layout, _) in zip(sources, places, strict=True):
            shares = self._boxes[layout]
            if array.shard is None:  # Its layout names only the lowest rank, but each rank has the same box.
                shares = shares * len(variant.ranks)
            for rank, position, boxes in zip(variant.ranks, variant.positions(array), shares, strict=True):
                content = self._ranks[rank].contents[position]
                if contents.setdefault(boxes, content) != content:
                    return True
        return False

    def _note_varying(self, path: KeyPath, sources: list[_Source]) -> None:
        self.varies.add(path)
        variant, array = sources[0]
        if self._ranks[variant.ranks[0]].are_parameters[variant.positions(array)[0]]:
            self.conflicts.add(path)
