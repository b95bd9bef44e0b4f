"""Merge the trees that the ranks have of one part. Dicts are joined by key, and optimizers by parameter name."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from tensorkeep.format.optimizer_state import OptimizerState, Parameter, put_together, taken_apart
from tensorkeep.format.tree import (
    Array,
    Entries,
    Items,
    KeyPath,
    Node,
    State,
    arrays,
    children,
    entries_by_name,
    rewrapped,
    unwrap,
)


@dataclass(eq=False)
class Variant:
    """A part's tree, as some of the ranks have it."""

    node: Node
    ranks: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    """For each of the ranks, the position in its table of this part's first array that is not sharded."""

    def __post_init__(self) -> None:
        self.paths = arrays(self.node)
        unsharded = [array for array in self.paths if array.shard is None]
        self.unsharded = {array: number for number, array in enumerate(unsharded)}

    def positions(self, array: Array) -> list[int]:
        """For each of the ranks, the array's position in its table."""
        if array.shard is not None:
            return [array.shard] * len(self.ranks)
        return [offset + self.unsharded[array] for offset in self.offsets]


Held = list[tuple[Variant, Node]]
"""What each variant has at one path, beginning with the lowest rank's."""
_HeldParameter = list[tuple[Variant, Parameter]]
"""One parameter of an optimizer, in each variant that has it."""


class Merger:
    """Merges one part after another, and collects where the ranks differ."""

    def __init__(self) -> None:
        self.sources: dict[Array, tuple[KeyPath, list[tuple[Variant, Array]]]] = {}
        """For each array of the merged trees, its path and the arrays that it stands for."""
        self.varies: set[KeyPath] = set()
        """The paths at which the trees disagree. The bytes of arrays are not compared here."""
        self.misshapen: list[tuple[KeyPath, tuple[Variant, Array]]] = []
        """The arrays whose shapes or dtypes differ between the ranks, as the lowest rank has them."""
        self.uneven: list[KeyPath] = []
        """The dicts and optimizers whose keys differ between the ranks."""
        self._ties: dict[tuple[int, int], int] = {}

    def merge(self, held: Held, path: KeyPath) -> Node:
        first = held[0][1]
        inner = [unwrap(node) for _, node in held]
        if all(isinstance(node, Array) for node in inner):
            return rewrapped(first, self._array(held, path))
        if len(held) > 1:
            optimizer = self._optimizer(held, path)
            if optimizer is not None:
                return optimizer
        if all(entries_by_name(node) is not None for node in inner):
            return _with_all_fingerprints(rewrapped(first, self._dict(held, path)), held)
        if len({_outline(node) for node in inner}) > 1:
            return self._conflict(held, path)
        return rewrapped(first, self._alike(held, path))

    def _conflict(self, held: Held, path: KeyPath) -> Node:
        """Where nodes cannot be merged, the lowest rank's is taken."""
        self.varies.add(path)
        return self.merge(held[:1], path)

    def _array(self, held: Held, path: KeyPath) -> Array:
        unwrapped = [(variant, unwrap(node)) for variant, node in held]
        found = [(variant, node) for variant, node in unwrapped if isinstance(node, Array)]
        variant, first = found[0]
        if any((array.dtype, array.shape) != (first.dtype, first.shape) for _, array in found):
            self.varies.add(path)
            self.misshapen.append((path, found[0]))
            found = found[:1]
        merged = msgspec.structs.replace(first, shard=len(self.sources))
        if first.tie is not None:  # Negative, so that a resume can mix these arrays with a rank's own.
            merged.tie = self._ties.setdefault((variant.ranks[0], first.tie), -1 - len(self._ties))
        self.sources[merged] = path, found
        return merged

    def _dict(self, held: Held, path: KeyPath) -> Entries:
        keys: dict[str, Node] = {}
        values: dict[str, Held] = {}
        for variant, node in held:
            for name, (key, value) in (entries_by_name(node) or {}).items():
                keys.setdefault(name, key)
                values.setdefault(name, []).append((variant, value))
        if any(len(found) < len(held) for found in values.values()):
            self.uneven.append(path)
        merged = [self.merge(found, (*path, name)) for name, found in values.items()]
        first = unwrap(held[0][1])
        assert isinstance(first, Entries)
        return Entries(first.kind, list(keys.values()), merged, self._extra(held, path))

    def _alike(self, held: Held, path: KeyPath) -> Node:
        """Merge nodes that have the same children."""
        first = unwrap(held[0][1])
        if not isinstance(first, (Entries, Items)):
            return first
        variants = [variant for variant, _ in held]
        merged = []
        for siblings in zip(*(children(node) for _, node in held), strict=True):
            name, _ = siblings[0]
            nodes = [child for _, child in siblings]
            merged.append(self.merge(list(zip(variants, nodes, strict=True)), (*path, name)))
        if isinstance(first, Items):
            return Items(first.kind, merged, self._extra(held, path))
        keys = [self.merge([(variants[0], key)], (*path, "<key>")) for key in first.keys]
        return Entries(first.kind, keys, merged, self._extra(held, path))

    def _extra(self, held: Held, path: KeyPath) -> Node:
        extras = [(variant, getattr(unwrap(node), "extra", None)) for variant, node in held]
        _, first = extras[0]
        if not isinstance(first, (Entries, Items)):  # A class's name, which `_outline` has compared, or a tie.
            return first
        return self.merge(extras, (*path, "<extra>"))

    def _optimizer(self, held: Held, path: KeyPath) -> Node:
        """Join optimizers that have different parameters, by name. Returns None for anything else.

        Optimizers with the same parameters number them alike, so they can be merged like any other dicts.
        """
        states = []
        for variant, node in held:
            state = taken_apart(node)
            if state is None:
                return None
            states.append((variant, state))
        if len({tuple(state.parameters) for _, state in states}) == 1:
            return None
        if not all(state.is_named for _, state in states):
            return self._conflict(held, path)
        self.uneven.append(path)
        groups, members = _joined_groups(states)
        parameters = self._parameters(list(members.values()), path)
        other_state = self._other_state(states, path)
        merged_groups = [self.merge(group, (*path, "param_groups", str(number))) for number, group in enumerate(groups)]
        _, first = states[0]
        return put_together(first.node, merged_groups, parameters, other_state)

    def _parameters(self, members: list[_HeldParameter], path: KeyPath) -> list[Parameter]:
        """Merge each parameter's state. They are put in the order of the groups that their lowest ranks give them."""
        parameters = []
        for position, found in enumerate(sorted(members, key=lambda found: found[0][1].group)):
            if len({parameter.group for _, parameter in found}) > 1:
                self.varies.add(path)
            with_state: Held = [(variant, parameter.state) for variant, parameter in found if parameter.state]
            merged = self.merge(with_state, (*path, "state", str(position))) if with_state else None
            _, first = found[0]
            parameters.append(first._replace(state=merged))
        return parameters

    def _other_state(self, states: list[tuple[Variant, OptimizerState]], path: KeyPath) -> dict[str, tuple[Node, Node]]:
        """Merge the state that belongs to no parameter."""
        keys: dict[str, Node] = {}
        values: dict[str, Held] = {}
        for variant, state in states:
            for name, (key, value) in state.other_state.items():
                keys[name] = key
                values.setdefault(name, []).append((variant, value))
        return {name: (keys[name], self.merge(found, (*path, "state", name))) for name, found in values.items()}


def _joined_groups(
    states: Sequence[tuple[Variant, OptimizerState]],
) -> tuple[list[Held], dict[str, _HeldParameter]]:
    """Groups with the same settings become one. Returns them, and by name each parameter with its new group."""
    groups: dict[tuple[bytes, int], Held] = {}
    members: dict[str, _HeldParameter] = {}
    for variant, state in states:
        seen: Counter[bytes] = Counter()
        numbers = []
        for group in state.groups:
            settings = msgspec.json.encode(group)
            seen[settings] += 1  # Groups that one rank keeps apart stay apart.
            groups.setdefault((settings, seen[settings]), []).append((variant, group))
            numbers.append(list(groups).index((settings, seen[settings])))
        for name, parameter in state.parameters.items():
            members.setdefault(name, []).append((variant, parameter._replace(group=numbers[parameter.group])))
    return list(groups.values()), members


def _with_all_fingerprints(merged: Node, held: Held) -> Node:
    """Give a module the fingerprints of all ranks' frozen weights. The lowest rank's win."""
    if isinstance(merged, State):
        frozen = [node.frozen for _, node in reversed(held) if isinstance(node, State) and node.frozen]
        merged.frozen = {name: value for found in frozen for name, value in found.items()} or None
    return merged


def _outline(node: Node) -> object:
    """Equal for nodes that differ at most in their children."""
    if isinstance(node, (Entries, Items)):
        class_name = node.extra if isinstance(node.extra, str) else None
        return type(node), node.kind, class_name, tuple(name for name, _ in children(node))
    return Array if isinstance(node, Array) else msgspec.json.encode(node)
