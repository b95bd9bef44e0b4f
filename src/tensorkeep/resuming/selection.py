"""Choose what one rank takes of a checkpoint, by comparing the stored tree with the tree of its live objects."""

import enum
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from tensorkeep.format.index import Root
from tensorkeep.format.optimizer_state import PARTITIONED, OptimizerState, put_together, taken_apart
from tensorkeep.format.tree import (
    Array,
    Entries,
    Items,
    KeyPath,
    Node,
    State,
    arrays,
    entries_by_name,
    rewrapped,
    unwrap,
)


class Absent(enum.Enum):
    """Stands for no value at all, since None is a value that can be stored."""

    ABSENT = enum.auto()


ABSENT = Absent.ABSENT


class Values(NamedTuple):
    """What lies at one path."""

    whole: Node
    """What all ranks saved, joined into one tree."""
    own: Node | Absent
    """What this rank saved. It is absent unless as many ranks resume as saved."""
    live: Node
    """What this rank's live objects hold now."""


def lacking(whole: Node, live: Node, path: KeyPath) -> list[KeyPath]:
    """The stored keys that the live tree does not have. What lies below one is not listed."""
    stored, present = entries_by_name(whole), _live_entries(live)
    missing: list[KeyPath] = []
    if stored is None or present is None or taken_apart(whole):
        for name, (stored_item, live_item) in _paired_items(whole, live):
            missing += lacking(stored_item, live_item, (*path, name))
        return missing
    for name, (_, node) in stored.items():
        if name in present:
            missing += lacking(node, present[name][1], (*path, name))
        else:
            missing.append((*path, name))
    return missing


def is_split_anew(values: Values, path: KeyPath, unclaimed: Collection[KeyPath], *, in_object: bool = False) -> bool:
    """Whether this rank holds other tensors than it saved. Entries of plain dicts may come and go without that."""
    whole, own, live = values
    if own is ABSENT:
        return False
    kind = live.kind if isinstance(live, State) else None
    in_object |= kind == "object"
    stored, saved, present = entries_by_name(whole), entries_by_name(own), _live_entries(live)
    if stored is None or saved is None or present is None or taken_apart(whole):
        inner = _item_values(values)
    else:
        gained = [name for name in present.keys() - saved.keys() if name in stored and arrays(stored[name][1])]
        lost = saved.keys() - present.keys()
        # An object's state dict may hold a module's, whose tensors have gone to another rank.
        moved = [name for name in lost if arrays(saved[name][1]) and not is_within((*path, name), unclaimed)]
        if gained or (lost and kind == "module") or (moved and in_object):
            return True
        inner = {
            name: Values(stored[name][1], saved[name][1], present[name][1])
            for name in saved
            if name in present and name in stored
        }
    return any(is_split_anew(inner[name], (*path, name), unclaimed, in_object=in_object) for name in inner)


def on_every_list(lists: Sequence[Collection[KeyPath]]) -> set[KeyPath]:
    """The paths that every rank has named, by themselves or through a path above them."""
    distinct = set(map(frozenset, lists))
    return {path for path in set().union(*distinct) if all(is_within(path, paths) for paths in distinct)}


def is_within(path: KeyPath, paths: Collection[KeyPath]) -> bool:
    return any(path[:length] in paths for length in range(1, len(path) + 1))


class Selection:
    """A rank takes what it saved itself where it can, and leaves the keys that other ranks hold to them."""

    def __init__(
        self,
        root: Root,
        *,
        ranks: int,
        is_as_saved: bool,
        unclaimed: Collection[KeyPath],
        aliases: Callable[[str], Iterable[str]],
        has_moved: Callable[[Array, Array], bool],
    ) -> None:
        """`is_as_saved` says that every rank holds what it saved. `unclaimed` has the keys that no live object has.

        `aliases` gives all the names of a live parameter.
        `has_moved` says whether a live array is split otherwise than this rank's stored one.
        """
        self._ranks, self._unclaimed, self._aliases, self._has_moved = ranks, unclaimed, aliases, has_moved
        self._is_as_saved = is_as_saved
        self._stored_ties = _ties_by_name(root.union.tree if root.union else root.tree)
        self._uneven = set(root.union.uneven if root.union else ())
        self._varies = set(root.varies)
        self._varies_below: dict[KeyPath, list[KeyPath]] = {}
        for path in root.varies:
            for length in range(1, len(path) + 1):
                self._varies_below.setdefault(path[:length], []).append(path)
        self.left: list[KeyPath] = []
        """The stored keys that this rank does not take."""
        self.regrouped: list[KeyPath] = []
        """The optimizers whose groups are put together anew."""
        self.from_other_ranks: list[KeyPath] = []
        """The values that differ between the saving ranks, and of which this rank takes another rank's."""

    def choose(self, values: Values, path: KeyPath) -> Node:
        """The stored value to restore at this path. Containers are put together from what is chosen inside them."""
        whole, own, live = values
        stored_optimizer, live_optimizer = taken_apart(whole), taken_apart(live)
        if stored_optimizer and live_optimizer:
            return self._optimizer(stored_optimizer, values, live_optimizer, path)
        if own is ABSENT and path in self._varies:
            return self._take(values, path)
        base = whole if own is ABSENT else own
        if all(entries_by_name(node) is not None for node in (whole, base, live)):
            return self._dict(values, base, path)
        items, inner = _item_values(values), unwrap(base)
        if not (items and isinstance(inner, Items)):
            return self._take(values, path)
        chosen = [self.choose(item, (*path, name)) for name, item in items.items()]
        return base if _are_same(chosen, inner.items) else rewrapped(base, Items(inner.kind, chosen, inner.extra))

    def _take(self, values: Values, path: KeyPath) -> Node:
        """Take a value as it is: this rank's own if that will do, and otherwise the joined one."""
        whole, own, live = values
        if own is ABSENT:
            self.from_other_ranks += self._varies_below.get(path, ())
            return whole
        if path in self._varies and isinstance(own, Array) and isinstance(live, Array) and self._has_moved(own, live):
            self.from_other_ranks.append(path)
            return whole
        return own

    def _dict(self, values: Values, base: Node, path: KeyPath) -> Node:
        whole, live = entries_by_name(values.whole) or {}, _live_entries(values.live) or {}
        own = {} if values.own is ABSENT else entries_by_name(values.own) or {}
        is_module = isinstance(values.live, State) and values.live.kind == "module"
        # If every rank holds what it saved, each takes its own keys and no others.
        is_exact = self._is_as_saved and values.own is not ABSENT
        entries = own | {name: entry for name, entry in whole.items() if name not in own}
        keys, chosen = [], []
        for name, (key, node) in entries.items():
            inner_path = (*path, name)
            here = Values(
                whole=whole[name][1] if name in whole else node,
                own=node if name in own else ABSENT,
                live=live[name][1] if name in live else None,
            )
            if is_exact and name not in own:
                self.left.append(inner_path)
            elif name in live:
                keys.append(key)
                chosen.append(self.choose(here, inner_path))
            elif is_exact or self._keeps(here, inner_path, is_module=is_module):
                keys.append(key)
                chosen.append(self._take(here, inner_path))
            else:
                self.left.append(inner_path)
        inner, whole_inner = unwrap(base), unwrap(values.whole)
        assert isinstance(inner, Entries) and isinstance(whole_inner, Entries)
        if _are_same(chosen, inner.values) and not self._uneven:
            return base
        extra = whole_inner.extra if values.own is ABSENT or is_module else inner.extra
        node = rewrapped(base, Entries(inner.kind, keys, chosen, extra))
        if isinstance(node, State) and isinstance(values.whole, State):
            known = (values.whole.frozen or {}) | (node.frozen or {})
            node.frozen = {name: fingerprint for name, fingerprint in known.items() if name in live} or None
        return node

    def _keeps(self, values: Values, path: KeyPath, *, is_module: bool) -> bool:
        """Whether to take a key that the live object lacks, as a dict does whose entries are made on first use."""
        if not is_within(path, self._unclaimed):  # Another rank holds it.
            if values.own is ABSENT or is_module:
                return False
            return path in self._varies_below or not arrays(values.own)
        if is_module and values.own is not ABSENT:  # The module may add the key as it loads.
            return True
        return self._ranks == 1 or path[:-1] not in self._uneven

    def _optimizer(self, whole: OptimizerState, values: Values, live: OptimizerState, path: KeyPath) -> Node:
        """This rank's own state if it still has the same parameters, and otherwise one made for those that it has."""
        own = None if values.own is ABSENT else taken_apart(values.own)
        own_names = [self._stored_name(name, own, {}) for name in live.parameters] if own else []
        is_partitioned = own is not None and PARTITIONED in (own.node.settings or ())
        if own and not is_partitioned and set(own_names) == own.parameters.keys():
            self.left += [(*path, name) for name in whole.parameters if name not in own.parameters]
            return own.node
        names = [self._stored_name(name, whole, self._stored_ties) for name in live.parameters]
        are_comparable = (whole.is_named and live.is_named) or whole.parameters.keys() == live.parameters.keys()
        groups = _groups_for(whole, live, names) if are_comparable and whole.parameters.keys() >= set(names) else None
        if groups is None:  # The restore will say what does not fit.
            return self._take(values, path)
        self.regrouped.append(path)
        taken = {*names, *(alias for name in live.parameters for alias in self._aliases(name))}
        self.left += [(*path, name) for name in whole.parameters if name not in taken]
        if path in self._varies:
            self.from_other_ranks.append(path)
        for number in set(groups):
            self.from_other_ranks += self._varies_below.get((*path, "param_groups", str(number)), ())
        for name in whole.other_state:
            self.from_other_ranks += self._varies_below.get((*path, "state", name), ())
        parameters = []
        for name, live_parameter in zip(names, live.parameters.values(), strict=True):
            parameter = whole.parameters[name]
            mine = own.parameters[name].state if own and name in own.parameters else None
            state = self._take(Values(parameter.state, mine or ABSENT, None), (*path, "state", parameter.key))
            description = live_parameter.description[0], *parameter.description[1:]
            parameters.append(parameter._replace(description=description, group=live_parameter.group, state=state))
        settings = {name: value for name, value in (whole.node.settings or {}).items() if " of group " not in name}
        return put_together(
            msgspec.structs.replace(whole.node, settings=settings),
            [whole.groups[number] for number in groups],
            parameters,
            whole.other_state,
        )

    def _stored_name(self, name: str, stored: OptimizerState, ties: Mapping[str, list[str]]) -> str:
        """A pipeline stage may have a weight under a name that was tied to the stored one."""
        candidates = [*self._aliases(name), *ties.get(name, ())]
        return next((alias for alias in candidates if alias in stored.parameters), name)


def _ties_by_name(tree: Node) -> dict[str, list[str]]:
    by_tie: dict[int, list[str]] = {}
    for array, path in arrays(tree).items():
        if array.tie is not None:
            by_tie.setdefault(array.tie, []).append("/".join(path))
    return {name: names for names in by_tie.values() for name in names}


def _live_entries(live: Node) -> dict[str, tuple[Node, Node]] | None:
    """A live module also holds the weights that a save of it would leave out."""
    entries = entries_by_name(live)
    if entries is not None and isinstance(live, State):
        entries |= {name: (name, None) for name in live.frozen or ()}
    return entries


def _groups_for(whole: OptimizerState, live: OptimizerState, names: list[str]) -> list[int] | None:
    """For each live group, the stored one that its parameters were in. None if they were in several."""
    found: list[set[int]] = [set() for _ in live.groups]
    for name, parameter in zip(names, live.parameters.values(), strict=True):
        found[parameter.group].add(whole.parameters[name].group)
    if any(len(numbers) > 1 for numbers in found):
        return None
    # A pipeline stage may have no parameter for one of the script's groups.
    return [min(numbers, default=min(position, len(whole.groups) - 1)) for position, numbers in enumerate(found)]


def _paired_items(first: Node, second: Node) -> list[tuple[str, tuple[Node, Node]]]:
    """Empty unless both are sequences of one length."""
    first, second = unwrap(first), unwrap(second)
    if not (isinstance(first, Items) and isinstance(second, Items) and len(first.items) == len(second.items)):
        return []
    return [(str(position), pair) for position, pair in enumerate(zip(first.items, second.items, strict=True))]


def _item_values(values: Values) -> dict[str, Values]:
    """The values at each position of a sequence. Empty unless all that are present are sequences of one length."""
    whole, own, live = values
    items = _paired_items(whole, live)
    if own is ABSENT:
        return {name: Values(stored, ABSENT, present) for name, (stored, present) in items}
    own_items = dict(_paired_items(own, live))
    if not own_items:
        return {}
    return {name: Values(stored, own_items[name][0], present) for name, (stored, present) in items}


def _are_same(first: Sequence[Node], second: Sequence[Node]) -> bool:
    return len(first) == len(second) and all(one is other for one, other in zip(first, second, strict=True))
