"""Make the root of the index from what the ranks hold: how tensors are split, and where the ranks differ."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from tensorkeep.errors import UnsupportedValueError
from tensorkeep.format.boxes import Box, volume, whole
from tensorkeep.format.index import Layout, Root, Union
from tensorkeep.format.record import is_reserved
from tensorkeep.format.tree import Array, KeyPath, Node, dict_node, fields, path_text
from tensorkeep.team.holdings import Holder, Holdings
from tensorkeep.team.merging import Merger, Variant

_Boxes = tuple[Box, ...]
"""What one rank holds of an array."""
_Layout = tuple[tuple[int, ...], tuple[_Boxes, ...]]
"""Some ranks, and the boxes of each."""
_Source = tuple[Variant, Array]
"""An array as some of the ranks have it, before the merge."""
_Places = list[tuple[int, int]]
"""Where a merged array lies: numbers of layouts, each with the array's position in the tables of those ranks."""
Trees = dict[str, dict[bytes | None, list[int]]]
"""For each part, its distinct trees as JSON, each with the ranks that have it. None stands for rank 0's."""


class Placement(NamedTuple):
    """Where the merged arrays lie, and which of them differ. It is made from every shard of every rank."""

    outline: object
    """Of the merged trees that it was made for."""
    varies: set[KeyPath]
    conflicts: set[KeyPath]
    witnesses: list[tuple[Holder, Holder]]
    """For each array whose replicas differ, two that do."""
    regular: tuple[list[list[Box]], list[int]] | None
    """The root's `layouts` and `sharded`, unless it needs a union."""
    layouts: list[Layout]
    places: list[_Places]


def trees_of(rank: int, trees: Mapping[str, bytes | None]) -> Trees:
    return {part: {text: [rank]} for part, text in trees.items()}


def joined_trees(of_ranks: Iterable[Trees]) -> Trees:
    joined: Trees = {}
    for trees in of_ranks:
        for part, by_text in trees.items():
            for text, ranks in by_text.items():
                joined.setdefault(part, {}).setdefault(text, []).extend(ranks)
    return joined


def trees_section(trees: Mapping[str, bytes | None], stored: Iterable[str]) -> bytes:
    """The section of a rank's table that holds the trees of these parts."""
    present = {part: msgspec.Raw(text) for part in stored if (text := trees[part])}
    return msgspec.json.encode(present) if present else b""


class Merged:
    """The trees of all ranks, as one. The work grows with the distinct trees, not with the ranks that have them."""

    def __init__(self, tree: Node, trees: Trees, rank_count: int) -> None:
        """`tree` is rank 0's."""
        self._tree, self._rank_count, self._merger = tree, rank_count, Merger()
        leader = fields(tree)
        self._variants = {
            part: [
                Variant(leader[part] if text is None else msgspec.json.decode(text, type=Node), ranks)
                for text, ranks in trees[part].items()
            ]
            for part in [*leader, *sorted(trees.keys() - leader.keys())]  # This is the order of `in_leaders_order`.
        }
        self._parts = {
            part: self._merger.merge([(variant, variant.node) for variant in found], (part,))
            for part, found in self._variants.items()
            if not is_reserved(part)
        }

    def place(self, ranks: Sequence[Holdings]) -> tuple[Placement, Iterator[list[Holder]]]:
        """Also gives, for each box of each merged array, its holders.

        A union is needed only if the ranks hold different keys or split a tensor irregularly.
        """
        offsets = [len(holdings.boxes) for holdings in ranks]
        for found in self._variants.values():
            for variant in found:
                variant.offsets = [offsets[rank] for rank in variant.ranks]
                for rank in variant.ranks:
                    offsets[rank] += len(variant.unsharded)
        splits = _Splits(ranks)
        splits.place_all(self._merger, self._variants)
        have_same_parts = all(holdings.trees.keys() == ranks[0].trees.keys() for holdings in ranks)
        regular = splits.regular() if have_same_parts and not self._merger.uneven else None
        outline = self._outline(is_regular=regular is not None)
        layouts = [] if regular else [_as_stored(layout) for layout in splits.layouts]
        placement = Placement(
            outline, splits.varies, splits.conflicts, splits.witnesses, regular, layouts, splits.places
        )
        return placement, splits.holders_by_box()

    def fits(self, placement: Placement) -> bool:
        """Whether an earlier placement holds, if each rank has the arrays that it had then."""
        return placement.outline == self._outline(is_regular=placement.regular is not None)

    def join(self, placement: Placement) -> tuple[Root, list[list[str]]]:
        """The root without its tables, and for each rank the parts whose trees it stores."""
        varies = sorted(self._merger.varies | placement.varies)
        root = Root(self._tree, [], varies=varies, conflicts=sorted(placement.conflicts))
        stored: list[list[str]] = [[] for _ in range(self._rank_count)]
        for part, found in self._variants.items():
            for variant in found[1:] if found[0].ranks[0] == 0 else found:  # The root has rank 0's.
                # In a union, only the lowest of the ranks that have the same tree stores it.
                for rank in variant.ranks if placement.regular else variant.ranks[:1]:
                    stored[rank].append(part)
        if placement.regular:
            root.layouts, root.sharded = placement.regular
        else:
            holders = {part: self._lowest_ranks(found) for part, found in self._variants.items()}
            tree = dict_node(self._parts)
            root.union = Union(tree, placement.layouts, placement.places, holders, self._merger.uneven)
        return root, stored

    def _lowest_ranks(self, variants: list[Variant]) -> list[int]:
        """For each rank, the lowest that has the same tree, or -1 if it has none."""
        lowest = [-1] * self._rank_count
        for variant in variants:
            for rank in variant.ranks:
                lowest[rank] = variant.ranks[0]
        return lowest

    def _outline(self, *, is_regular: bool) -> object:
        """What a placement depends on, beside each rank's arrays. Only a union says which ranks have the same tree."""
        merger = self._merger
        compared = [(path, sum(len(variant.ranks) for variant, _ in held)) for path, held in merger.sources.values()]
        outline = compared, [path for path, _ in merger.misshapen], bool(merger.uneven)
        if is_regular:
            return outline
        sources = [
            (array.shape, [(variant.ranks[0], variant.paths[source]) for variant, source in held])
            for array, (_, held) in merger.sources.items()
        ]
        teams = [
            variant.ranks
            for part, found in self._variants.items()
            for variant in found
            if len(variant.paths) > (len(variant.unsharded) if is_reserved(part) else 0)
        ]
        return outline, sources, teams


def _as_stored(layout: _Layout) -> Layout:
    return [(rank, list(boxes)) for rank, boxes in zip(*layout, strict=True)]


class _Splits:
    """Finds the boxes of each merged array, and compares the bytes of the ranks that hold the same box."""

    def __init__(self, ranks: Sequence[Holdings]) -> None:
        self._ranks = ranks
        self.layouts: dict[_Layout, int] = {}
        """Ranks and their boxes, numbered. Layers repeat, so there are few distinct layouts."""
        self.places: list[_Places] = []
        self.varies: set[KeyPath] = set()
        self.conflicts: set[KeyPath] = set()
        self.witnesses: list[tuple[Holder, Holder]] = []
        self._merged: list[tuple[KeyPath, list[_Source], _Places]] = []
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
            left: dict[tuple[KeyPath, object], list[_Source]] = {}
            for variant in found:
                for array, path in variant.paths.items():
                    if array.shard is not None and (variant, array) not in self._placed:
                        # A reserved part is never merged, so its ranks may share an array although their trees differ.
                        together = (array.dtype, array.shape) if is_reserved(part) else (variant, array)
                        left.setdefault((path, together), []).append((variant, array))
            self.places += [self._place(held[0][1], (part, *path), held) for (path, _), held in left.items()]

    def holders_by_box(self) -> Iterator[list[Holder]]:
        """Holders that differ rightly, as they may except in a parameter, are given one by one."""
        for path, sources, places in self._merged:
            are_apart = path in self.varies and path not in self.conflicts
            by_box: dict[object, list[Holder]] = {}
            for holder, boxes in self._holders(sources, places):
                by_box.setdefault(holder if are_apart else boxes, []).append(holder)
            yield from by_box.values()

    def regular(self) -> tuple[list[list[Box]], list[int]] | None:
        """The root's `layouts` and `sharded`, if each sharded array is one box at one position on every rank."""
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
                    return None
                nothing = whole((0,) * len(array.shape))
                numbers[key] = len(regular)
                regular.append([held[rank][0] if held[rank] else nothing for rank in range(rank_count)])
            if len({position for _, position in places}) > 1:
                return None
            by_position[places[0][1]] = numbers[key]
        if any(len(holdings.boxes) != len(by_position) for holdings in self._ranks):
            return None
        return regular, [by_position[position] for position in sorted(by_position)]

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
        if has_replicas and (pair := self._differing_replicas(sources, places)):
            self._note_varying(path, sources)
            self.witnesses.append(pair)
        self._merged.append((path, sources, places))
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

    def _holders(self, sources: list[_Source], places: _Places) -> Iterator[tuple[Holder, _Boxes]]:
        for (variant, array), (layout, _) in zip(sources, places, strict=True):
            shares = self._boxes[layout]
            if array.shard is None:  # Its layout names only the lowest rank, but each rank has the same box.
                shares = shares * len(variant.ranks)
            yield from zip(zip(variant.ranks, variant.positions(array), strict=True), shares, strict=True)

    def _differing_replicas(self, sources: list[_Source], places: _Places) -> tuple[Holder, Holder] | None:
        first: dict[_Boxes, Holder] = {}
        for holder, boxes in self._holders(sources, places):
            (rank, position), (other, at) = holder, first.setdefault(boxes, holder)
            if self._ranks[rank].contents[position] != self._ranks[other].contents[at]:
                return (other, at), holder
        return None

    def _note_varying(self, path: KeyPath, sources: list[_Source]) -> None:
        self.varies.add(path)
        variant, array = sources[0]
        if self._ranks[variant.ranks[0]].are_parameters[variant.positions(array)[0]]:
            self.conflicts.add(path)
