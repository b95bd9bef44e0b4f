"""What makes a checkpoint unhealthy: NaN or infinity in a tensor that did not hold it from the start.

A parameter never does. Of a buffer, the start is known if the checkpoint before has it, or if the live object was
seen before it trained. Of any other tensor, it is guessed from where the tensor lies.
"""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from tensorkeep.blocks.non_finite import INFINITIES, NOTHING
from tensorkeep.blocks.payload import Draft, NonFinite, Payload
from tensorkeep.format.record import FOLDER_PART, HELD_PART, MOST_NAMES, Unhealthy
from tensorkeep.format.tree import Array, Entries, KeyPath, Node, arrays, fields, is_optimizer, path_text, unwrap, walk

_NAMED = 3
_STATISTIC = re.compile(r"running_(mean|var)")
_NEVER_A_MASK = re.compile(rf"(\w+_proj_)?weight(_[gv]|_orig|_[ih]h\w*)?|{_STATISTIC.pattern}|\w*exp_avg\w*|square_avg")


class Earlier(NamedTuple):
    """What the checkpoint before says."""

    from_start: Mapping[str, Sequence[str]]
    paths: Callable[[], Container[KeyPath]]
    """Of its arrays. This may read its index, so it is called only when a tensor is in doubt."""


class Findings(NamedTuple):
    """Of one rank's arrays."""

    unhealthy: list[KeyPath]
    """The optimizers' come last."""
    from_start: dict[str, NonFinite]


class _Tensor(NamedTuple):
    array: Array
    path: KeyPath
    payload: Payload


def examine(
    draft: Draft, non_finite: Mapping[Payload, NonFinite], earlier: Earlier | None = None, *, only_models: bool = False
) -> Findings:
    """With `only_models`, a tensor that is not seen to be a model's or an optimizer's may hold anything."""
    findings = Findings([], {})
    inherited = earlier.from_start if earlier else {}
    if not (non_finite or inherited or any(payload.at_start for payload in draft.payloads.values())):
        return findings
    places = _Places(draft.tree)
    for item in _watched(draft):
        payload, name = item.payload, path_text(item.path)
        found, allowed = non_finite.get(payload, NOTHING), frozenset(inherited.get(name, ()))
        if found and places.is_data(item, only_models=only_models):
            continue
        is_new = not allowed.issuperset(found | (payload.at_start or NOTHING))
        if payload.is_parameter and not payload.stable:
            allowed = NOTHING
        elif is_new and not (earlier and item.path in earlier.paths()):
            allowed |= _at_start(item, found, places)
        if allowed:
            findings.from_start[name] = allowed
        if not found <= allowed:
            findings.unhealthy.append(item.path)
    findings.unhealthy.sort(key=places.is_in_optimizer)
    return findings


def summarize(paths: Sequence[KeyPath]) -> Unhealthy | None:
    """Each part is named, so that a reader of one part can tell whether it is affected."""
    distinct = list(dict.fromkeys(paths))
    first_of_part = {path[:1]: path for path in reversed(distinct)}
    named = [path for at, path in enumerate(distinct) if at < _NAMED or first_of_part[path[:1]] == path]
    return Unhealthy(list(map(path_text, named[:MOST_NAMES])), len(distinct)) if distinct else None


def _watched(draft: Draft) -> list[_Tensor]:
    """Each under its first name. A model folder has only copies, and what a callback holds may rightly be NaN."""
    tensors: dict[Payload, _Tensor] = {}
    for array, path in arrays(draft.tree).items():
        payload = draft.payloads[array]
        if payload.is_watched and path[:1] not in ((FOLDER_PART,), (HELD_PART,)):
            tensors.setdefault(payload, _Tensor(array, path, payload))
    return list(tensors.values())


class _Places:
    """What the tree says of a tensor. It is walked only if a tensor is not finite."""

    def __init__(self, tree: Node) -> None:
        self._tree = tree
        self._nodes: dict[KeyPath, Node] = {}

    def _node(self, path: KeyPath) -> Node:
        self._nodes = self._nodes or dict(walk(self._tree))
        return self._nodes.get(path)

    def is_in_optimizer(self, path: KeyPath) -> bool:
        return any(is_optimizer(self._node(path[:length])) for length in range(len(path)))

    def is_named_as_weight(self, path: KeyPath) -> bool:
        """A plain state dict does not say which of its tensors are parameters. A `bias` without a weight is a mask."""
        if _attribute(path) == "bias":
            return self._node((*path[:-1], path[-1].removesuffix("bias") + "weight")) is not None
        return bool(_NEVER_A_MASK.fullmatch(_attribute(path)))

    def is_data(self, item: _Tensor, *, only_models: bool) -> bool:
        """Whether it is no part of a model or an optimizer. A lone number, such as a loss, is taken not to be."""
        if item.payload.is_parameter or item.payload.at_start is not None:
            return False
        if item.array.shape and not only_models:
            return False
        owner = unwrap(self._node(item.path[:-1]))
        is_in_state_dict = isinstance(owner, Entries) and "_metadata" in fields(owner.extra)
        return not (is_in_state_dict or self.is_named_as_weight(item.path) or self.is_in_optimizer(item.path))


def _attribute(path: KeyPath) -> str:
    return path[-1].rpartition(".")[2] if path else ""


def _at_start(item: _Tensor, found: NonFinite, places: _Places) -> NonFinite:
    """What a tensor held at the start, if no earlier checkpoint has it."""
    payload, path = item.payload, item.path
    if payload.at_start is not None:  # The script may have loaded bad statistics before it handed the model over.
        return NOTHING if _STATISTIC.fullmatch(_attribute(path)) else payload.at_start
    if places.is_named_as_weight(path) or (item.array.shape and places.is_in_optimizer(path)):
        return NOTHING
    if payload.is_parameter or item.array.kind == "parameter":  # A frozen one may serve as a mask.
        return NOTHING if item.array.grad else found & {"-inf"}
    return found & INFINITIES
