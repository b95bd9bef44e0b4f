"""Say at a save what the checkpoint leaves out, and what a resume would not be able to put back."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tensorkeep.errors import StateWarning
from tensorkeep.format.record import is_reserved
from tensorkeep.format.tree import KeyPath, State, dict_node, fields, path_text
from tensorkeep.messages import bullet_lines
from tensorkeep.state import graph
from tensorkeep.state.capture import Capture, Rehearsal
from tensorkeep.state.held import held_by, is_network
from tensorkeep.state.kinds import Kind, is_code, kind_of
from tensorkeep.state.lenient import LenientCapture
from tensorkeep.state.live_tensors import is_dense
from tensorkeep.state.metrics import is_group_of_metrics
from tensorkeep.state.optimizer_capture import parameters_of
from tensorkeep.state.recurrent import CUDNN_DROPOUT, layers_with_cudnn_dropout
from tensorkeep.tensors import shards
from tensorkeep.values.classes import attributes_of, class_name, has_custom_encoding, is_plain_class, is_registered
from tensorkeep.values.secrets import paths_of_secrets, secrets_warning

_TENSORS = graph.Search(lambda value: isinstance(value, (dict, list, tuple)), max_depth=5, max_items=100)
_TENSORS_SAMPLED = 4
"""How many of an object's tensors are looked at, to tell whether it is saved or has changed."""


class _FreshCapture(Rehearsal):
    """Finds the live objects before training, and asks only modules and optimizers for their state.

    Asking another object could change it: torch's `get_state_dict` takes a step with an optimizer that has taken none.
    """

    def _state_dict(self, live: Any, kind: Kind) -> State:
        return super()._state_dict(live, kind) if kind in ("module", "optimizer") else State(kind, None)


class Audit:
    """Follows the saves of one job, and gives each warning once.

    A resume fills in the objects that a fresh start has made. It can add to them only instances of registered classes.
    So the audit compares each save with the tracked parts as they were at the start.
    """

    def __init__(self) -> None:
        self._at_start: set[object] = set()
        """What a fresh start has: the paths of its live objects, and the classes of its other objects."""
        self._has_resumed = False
        self._audited_parts: set[str] = set()
        self._fresh_parts: set[str] = set()
        """The parts that were seen before any training."""
        self._reported: set[str] = set()
        self._parts_with_secrets: set[str] = set()
        self._sums: dict[int, list[float]] = {}
        """By the id of each network that is not saved, what some of its weights summed to when it was first seen."""

    def begin(self, parts: Mapping[str, Any], *, has_resumed: bool) -> None:
        """Call this before any training."""
        self._has_resumed = has_resumed
        self._at_start = set()
        self._audited_parts = set()
        self._fresh_parts = set()
        if has_resumed:
            return
        with contextlib.suppress(Exception):  # Some objects have no state before their first use.
            capture = _FreshCapture()
            capture.draft(dict(parts))
            self._at_start = {_key_for(path, value) for path, value in capture.met.items()}
            self._fresh_parts = set(parts)

    def rehearse(self, parts: Mapping[str, Any]) -> list[Warning]:
        """Go through a save without copying or writing anything."""
        capture = Rehearsal()
        try:
            capture.draft(dict(parts))
        except Exception as error:
            capture.refusals.append(f"{type(error).__name__}: {error}")
        failing = self._once("As things stand, the first save will fail:", capture.refusals)
        return failing + self.review(capture, parts, thorough=True)

    def review(self, capture: Capture, parts: Mapping[str, Any], *, thorough: bool) -> list[Warning]:
        """`capture` has made a draft of the tracked `parts`. With `thorough`, look for what is left out of it too."""
        met = {path: value for path, value in capture.met.items() if path[0] in parts}
        for path, value in met.items():
            if path[0] not in self._audited_parts and self._may_have_been_fresh(path, met):
                self._at_start.add(_key_for(path, value))
        self._audited_parts.update(parts)
        added = {path: value for path, value in met.items() if _key_for(path, value) not in self._at_start}
        warnings = self._once("A fresh start lacks these, so a resume would fail:", list(_remedies(added)))
        if thorough:
            warnings += self._once(
                "These hold state that is not saved. Track each as a part, or track an Attributes of its owner:",
                list(self._left_out(capture, met)),
            )
            warnings += self._once(CUDNN_DROPOUT, list(_cudnn_dropouts(met)))
        return warnings + self._new_secrets(capture)

    def review_values(self, capture: LenientCapture) -> list[Warning]:
        stand_ins = self._once("These will not come back from the checkpoint as they are:", capture.stand_ins)
        return stand_ins + self._new_secrets(capture)

    def _new_secrets(self, capture: Capture) -> list[Warning]:
        """A part is reported once, since the paths in a buffer change from save to save."""
        parts = fields(capture.tree)
        unreported = [name for name in parts if not is_reserved(name) and name not in self._parts_with_secrets]
        paths = paths_of_secrets(dict_node({name: parts[name] for name in unreported}))
        self._parts_with_secrets.update(path[0] for path in paths)
        return secrets_warning(paths)

    def _may_have_been_fresh(self, path: KeyPath, met: Mapping[KeyPath, Any]) -> bool:
        """Whether an object that a part has at its first save or rehearsal may have been there from the start."""
        if self._has_resumed:
            return True
        owners = [kind_of(met.get(path[:length])) for length in range(1, len(path))]
        if "optimizer" in owners:  # An optimizer begins without state.
            return False
        # `begin` has not seen a part that was tracked later, nor what is inside an object or an engine.
        return path[0] not in self._fresh_parts or "object" in owners or "engine" in owners

    def _left_out(self, capture: Capture, met: Mapping[KeyPath, Any]) -> Iterator[str]:
        """A line for each live object that a module or an optimizer holds, and whose state the save lacks."""
        seen = set(map(id, [*met.values(), *capture.excluded]))
        optimizers = [live for live in met.values() if isinstance(live, torch.optim.Optimizer)]
        optimized = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
        for path, holder in met.items():
            if kind_of(holder) not in ("module", "optimizer"):
                continue
            for name, held in held_by(holder):
                if id(held) in seen or _is_covered(held, holder, capture):
                    continue
                seen.add(id(held))
                if not is_network(held) or self._is_changing(held, optimized):
                    yield f"{path_text(path)}.{name}, a {type(held).__name__}"

    def _is_changing(self, network: torch.nn.Module, optimized: set[int]) -> bool:
        """Whether an unsaved network trains. One that does not is often left out on purpose, as a frozen teacher is."""
        if any(id(parameter) in optimized or parameter.grad is not None for parameter in network.parameters()):
            return True
        sums = [float(tensor.detach().abs().sum()) for tensor in _sample_tensors(network) if is_dense(tensor)]
        return self._sums.setdefault(id(network), sums) != sums

    def _once(self, heading: str, lines: list[str]) -> list[Warning]:
        """A warning of the lines that have not been reported yet, in a list that is otherwise empty."""
        lines = [line for line in lines if line not in self._reported]
        self._reported.update(lines)
        return [StateWarning(heading + bullet_lines(lines))] if lines else []


def _key_for(path: KeyPath, value: Any) -> object:
    """A live object must be at the same path in a fresh start. For any other, an instance of its class is enough."""
    return path if kind_of(value) else type(value)


def _remedies(added: Mapping[KeyPath, Any]) -> Iterator[str]:
    """A line for each object that has appeared since the start, and that a resume could not make."""
    for path, value in added.items():
        kind, cls = kind_of(value), type(value)
        if kind is None and is_plain_class(cls) and any(map(is_code, attributes_of(value).values())):
            if not has_custom_encoding(value):
                yield f"{path_text(path)} is a {class_name(cls)} that holds code: register it with encode= and decode="
        elif kind is None and not is_registered(cls):
            yield f"{path_text(path)} is a {class_name(cls)}: call tensorkeep.register({cls.__name__})"
        elif kind not in (None, "generator") and "." not in path[-1]:  # For a dotted name, a resume only warns.
            yield f"{path_text(path)} is a {cls.__name__}: create it before resuming"


def _cudnn_dropouts(met: Mapping[KeyPath, Any]) -> Iterator[str]:
    for path, value in met.items():
        if isinstance(value, torch.nn.Module):
            yield from layers_with_cudnn_dropout(value, path_text(path))


def _is_covered(held: Any, holder: Any, capture: Capture) -> bool:
    """Whether the save has this object's state after all, as when a wrapper's `state_dict` includes it."""
    if isinstance(held, torch.nn.Module) and is_group_of_metrics(held):
        return False
    if isinstance(held, torch.optim.Optimizer) and not isinstance(holder, torch.optim.Optimizer):
        return False  # It may have no state yet.
    if kind_of(held) == "generator":
        return False
    tensors = _sample_tensors(held)
    if tensors or kind_of(held) in ("module", "optimizer"):
        return all(_is_saved(tensor, capture) for tensor in tensors)
    # Plain values cannot be recognised in the draft. An override of `state_dict` is trusted to include them.
    return type(holder).state_dict not in (torch.nn.Module.state_dict, torch.optim.Optimizer.state_dict)


def _sample_tensors(held: Any) -> list[torch.Tensor]:
    """A few of the object's tensors, which stand for all of its state."""
    if isinstance(held, torch.optim.Optimizer):
        state = list(held.state.values())
    elif isinstance(held, torch.nn.Module):
        state = list(held.parameters())
    else:
        state = [held.state_dict()]
    found = (value for value, _, _ in graph.walk(state, _TENSORS) if isinstance(value, torch.Tensor))
    plain = (tensor for tensor in found if tensor.dim() and (is_dense(tensor) or shards.is_sharded(tensor)))
    return list(itertools.islice(plain, _TENSORS_SAMPLED))


def _is_saved(tensor: torch.Tensor, capture: Capture) -> bool:
    """Whether the draft has this tensor, or an equal one, since a `state_dict` may hand out copies."""
    if capture.holds(tensor):
        return True
    form = tensor.shape, tensor.dtype, tensor.device
    alike = (other for other in capture.tensors_so_far() if (other.shape, other.dtype, other.device) == form)
    return is_dense(tensor) and any(is_dense(other) and torch.equal(other, tensor) for other in alike)
