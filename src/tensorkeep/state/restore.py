"""Walk a live object and its stored state together, and plan the restore of whatever is met."""

import argparse
import collections
import dataclasses
import functools
import itertools
import types
from typing import Any

import msgspec
import numpy as np
import torch

from tensorkeep.blocks.tree import Array, Entries, Items, Node, Path, State, arrays, fields, path_text, unwrap
from tensorkeep.errors import bullet_lines
from tensorkeep.state import attributes, generators
from tensorkeep.state.attributes import Attributes
from tensorkeep.state.keys import Matching
from tensorkeep.state.kinds import BundleBase, is_code, is_helper, kind_of
from tensorkeep.state.modules import plan_module
from tensorkeep.state.optimizers import is_ordinary, plan_optimizer
from tensorkeep.state.plan import Plan, is_tensor_node
from tensorkeep.state.report import LoadReport
from tensorkeep.state.tensors import fill_live, stored_shape
from tensorkeep.values import classes
from tensorkeep.values.config import Config
from tensorkeep.values.containers import MAPPINGS, SEQUENCES
from tensorkeep.values.settings import config_change, config_node

_DICTS = ("dict", "OrderedDict", "Counter", "defaultdict")
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace, Config)


def is_trackable(value: Any) -> bool:
    """Whether a restore can reach the user through this object."""
    mutable = isinstance(value, (torch.Tensor, np.ndarray, dict, list, set, collections.deque))
    return mutable or kind_of(value) is not None or _has_fields(value)


class Restore:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._optimizers: list[tuple[Any, Node, Path]] = []
        self._claimed: dict[int, tuple[Any, Node]] = {}

    def into(self, live: Any, node: Node, path: Path) -> None:
        """For an object that nobody can replace: a tracked part, or the target of a load."""
        self._learn_classes(live, 0)
        if isinstance(live, (torch.Tensor, np.ndarray)) and stored_shape(node) != tuple(live.shape):
            raise self._shape_mismatch(live, node, path)
        if isinstance(live, torch.Tensor):
            self._fill(live, node, path)
        elif (value := self.slot(live, node, path)) is not live:
            if not (isinstance(live, np.ndarray) and isinstance(value, np.ndarray) and value.dtype == live.dtype):
                saved = getattr(value, "dtype", type(value).__name__)
                lines = [f"saved {saved}, live {getattr(live, 'dtype', type(live).__name__)}"]
                raise self.plan.mismatch(path, lines, "Make the live object as it was saved.")
            self.plan.later(functools.partial(np.copyto, live, value))

    def module(self, live: torch.nn.Module, node: Node, path: Path, matching: Matching) -> LoadReport:
        return plan_module(self.plan, live, node, path, matching, self.merge)

    def bundle(self, live: BundleBase, node: Node, path: Path, only: list[str] | None = None) -> None:
        """Every member must be there, and the bundle's other attributes are none of the checkpoint's business."""
        stored = fields(node)
        if lacking := [name for name in only or live.members() if name not in stored]:
            remedy = (
                f"Load the others with from_checkpoint(only={[name for name in live.members() if name in stored]!r})."
            )
            raise self.plan.mismatch(path, [f"{name} is live, not saved" for name in lacking], remedy)
        if self.plan.resuming and isinstance(node, State):
            self.plan.warnings += config_change(node.config, config_node(live.config), self.plan.contents.place)
        current = vars(live)
        for name in only or (stored if isinstance(node, State) else live.members()):
            self._attribute(live, name, current, stored[name], path)

    def finish(self) -> Plan:
        """Optimizers wait until every parameter has its name."""
        while self._optimizers:
            plan_optimizer(self.plan, *self._optimizers.pop(0), self.merge)
        self.plan.read_new()
        return self.plan

    def merge(self, live: Any, node: Node, path: Path) -> Any:
        """Inside a state dict, only its `load_state_dict` may change the object, so containers and tensors are new."""
        self._learn_classes(live, 0)
        return self.slot(live, node, path, in_place=False)

    def slot(self, live: Any, node: Node, path: Path, *, in_place: bool = True) -> Any:
        """What should stand where `live` does: itself, if it is restored in place."""
        if (
            isinstance(node, Entries)
            and node.kind == "reference"
            and (callable(live) or kind_of(live) or is_helper(live))
        ):
            return live
        kind = None if isinstance(node, Entries) and node.kind == "custom" else kind_of(live)
        if node is None and not in_place:
            return None
        if kind or (is_helper(live) and isinstance(node, State) and node.kind == "attributes"):
            self._live_object(live, kind, node, path)
            return live
        if isinstance(node, State) and node.kind == "generator" and live is None:
            return self._new_generator(node)
        if isinstance(node, State) and isinstance(live, dict):
            node = unwrap(node)
        if isinstance(live, torch.Tensor) and stored_shape(node) is not None:
            return self._tensor(live, node, path, in_place)
        if isinstance(live, np.ndarray) and isinstance(node, Array) and node.kind == "ndarray" and in_place:
            return (
                self._shared(node, live)
                if self._is_first(node, live) and self.plan.bind(node, live)
                else self.plan.decoder.value(node)
            )
        if isinstance(node, (Entries, Items)) and live is not None:
            if in_place and id(live) in self._claimed:
                return (
                    live if _one_value(self._claimed[id(live)][1], node) else self._container(live, node, path, False)
                )
            return self._container(live, node, path, in_place)
        return self.plan.decoder.value(node)

    def _live_object(self, live: Any, kind: str | None, node: Node, path: Path) -> None:
        if isinstance(node, State) and kind in ("module", "generator") and node.kind != kind:
            raise self.plan.mismatch(
                path, [f"saved {node.kind} state, live {type(live).__name__}"], "Check the part's name."
            )
        if kind == "module":
            report = self.module(live, node, path, Matching())
            if report.cast:
                lines = (f"{name}: saved {saved}, live {now}" for name, (saved, now) in report.cast.items())
                self.plan.warnings.append(
                    UserWarning(f"{path_text(path)} was saved in other dtypes, and is cast:{bullet_lines(lines, 3)}")
                )
        elif kind == "optimizer" and is_ordinary(node):
            self._optimizers.append((live, node, path))
        elif kind == "generator":
            self._generator(live, node, path)
        elif isinstance(live, BundleBase):
            self.bundle(live, node, path)
        elif kind in ("attributes", None):
            self._attributes(live if kind else Attributes(live), node, path)
        else:
            if kind == "optimizer" and fields(node).keys() != live.state_dict().keys():
                raise self.plan.mismatch(
                    path, ["the saved value is not this optimizer's state"], "Check the part's name."
                )
            state = self.merge(live.state_dict(), unwrap(node), path)
            self.plan.later(functools.partial(_load_state, live, state))

    def _generator(self, live: Any, node: Node, path: Path) -> None:
        state = self.plan.decoder.load(unwrap(node))
        try:
            generators.set_state(generators.blank_like(live), state)
        except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
            raise self.plan.mismatch(
                path, [f"the saved state is another generator's ({error})"], "Use the sort that was saved."
            ) from None
        self.plan.later(functools.partial(generators.set_state, live, state))

    def _new_generator(self, node: State) -> Any:
        state = self.plan.decoder.load(node.state)
        generator = generators.blank_for(state)
        generators.set_state(generator, state)
        return generator

    def _attributes(self, selection: Attributes, node: Node, path: Path) -> None:
        if not isinstance(unwrap(node), Entries):
            raise self.plan.mismatch(path, ["the saved value has no attributes"], "Check the part's name.")
        current, stored = attributes.selected(selection), fields(node)
        self._require_saved(current, stored, path, "Leave it out with Attributes(exclude=...) for this resume.")
        if new := [name for name, value in current.items() if name not in stored and not is_code(value)]:
            self.plan.warnings.append(
                UserWarning(f"{path_text(path)} was saved without {new}, which keep their live values.")
            )
        for name, child in stored.items():
            if not attributes.covers(selection, name):
                continue
            live = current.get(name)
            if is_helper(live) and not kind_of(live) and isinstance(child, State):
                self._attributes(attributes.inner(selection, name, live), child, (*path, name))
            else:
                self._attribute(selection.obj, name, current, child, path)

    def _attribute(self, owner: Any, name: str, current: dict[str, Any], node: Node, path: Path) -> None:
        live = current.get(name)
        if (value := self.slot(live, node, (*path, name))) is not live or name not in current:
            self.plan.later(functools.partial(_set_attribute, owner, name, value))

    def _require_saved(self, current: dict[Any, Any], stored: Any, path: Path, remedy: str) -> None:
        """A value that the checkpoint lacks simply goes, but a network that it lacks would stay random unnoticed."""
        if lacking := [
            f"{name} is live, not saved" for name, value in current.items() if name not in stored and kind_of(value)
        ]:
            raise self.plan.mismatch(path, lacking, remedy)

    def _tensor(self, live: torch.Tensor, node: Node, path: Path, in_place: bool) -> Any:
        fits = not torch.nn.parameter.is_lazy(live) and stored_shape(node) == tuple(live.shape)
        if in_place and ((live.requires_grad and live.is_leaf) or isinstance(live, torch.nn.Parameter)):
            # An optimizer may hold this very tensor.
            if not fits:
                raise self._shape_mismatch(live, node, path)
            self._fill(live, node, path)
            return live
        if not (isinstance(node, Array) and is_tensor_node(node)) or node.grad:
            return self.plan.decoder.value(node)
        if in_place and fits and not live.requires_grad and self._is_first(node, live) and self.plan.bind(node, live):
            self.plan.names.add_tensor("/".join(path), live)
            return self._shared(node, live)
        return self.plan.new_like(node, live)

    def _fill(self, live: torch.Tensor, node: Node, path: Path) -> None:
        self.plan.names.add_tensor("/".join(path), live)
        fill_live(self.plan, node, live, path)
        if self.plan.resuming and live.is_leaf:
            self.plan.later(functools.partial(setattr, live, "grad", None))

    def _is_first(self, array: Array, live: Any) -> bool:
        """Two names that were one tensor become one again, even if the fresh object has two."""
        return array.tie is None or array.tie not in self.plan.decoder.ties or self.plan.bound_to(live) is not None

    def _shared(self, array: Array, live: Any) -> Any:
        if array.tie is not None:
            self.plan.decoder.ties.setdefault(array.tie, live)
        return live

    def _shape_mismatch(self, live: Any, node: Node, path: Path) -> Exception:
        saved = stored_shape(node)
        lines = [f"saved {'as no tensor' if saved is None else saved}, live {tuple(live.shape)}"]
        return self.plan.mismatch(path, lines, "Make the live tensor as it was saved.")

    def _container(self, live: Any, node: Entries | Items, path: Path, in_place: bool) -> Any:
        decoder = self.plan.decoder
        if isinstance(node, Entries) and node.kind in _DICTS and isinstance(live, dict):
            entries = self._entries(live, node, path, in_place)
            value = MAPPINGS[node.kind](entries, decoder.value(node.extra))
        elif isinstance(node, Entries) and _stores_fields(node, live):
            entries = self._entries(classes.attributes_of(live), node, path, in_place)
            if in_place and _has_fields(live):
                self._claimed[id(live)] = live, node
                for name, item in entries.items():
                    self.plan.later(functools.partial(_set_attribute, live, name, item))
                return live
            is_namespace = node.kind in MAPPINGS
            return (
                MAPPINGS[node.kind](entries, None)
                if is_namespace
                else decoder.builder(node.kind, str(node.extra), node)(entries)
            )
        elif (
            isinstance(node, Items)
            and node.kind in ("list", "tuple", "deque")
            and type(live) in (list, tuple, collections.deque)
        ):
            value = SEQUENCES[node.kind](self._items(list(live), node, path, in_place), decoder.value(node.extra))
        elif isinstance(node, Entries) and node.kind == "namedtuple" and hasattr(live, "_asdict"):
            return decoder.builder(node.kind, str(node.extra), node)(
                self._entries(live._asdict(), node, path, in_place)
            )
        else:
            value = decoder.value(node)
        alike = type(value) is type(live) or (isinstance(value, dict) and isinstance(live, dict))
        if not (in_place and alike and isinstance(live, (dict, list, set, collections.deque))):
            return value
        if isinstance(live, collections.deque) and live.maxlen is not None and len(value) > live.maxlen:
            raise self.plan.mismatch(
                path, [f"saved {len(value)} items, live maxlen {live.maxlen}"], "Make it as long as it was."
            )
        self._claimed[id(live)] = live, node
        self.plan.later(functools.partial(_refill, live, value))
        return live

    def _entries(self, current: dict[Any, Any], node: Entries, path: Path, in_place: bool) -> dict[Any, Any]:
        keys = [self.plan.decoder.value(key) for key in node.keys]
        self._require_saved(current, set(keys), path, "Track it as a part of its own, and name that in missing_ok.")
        pairs = zip(keys, node.values, strict=True)
        return {key: self.slot(current.get(key), child, (*path, str(key)), in_place=in_place) for key, child in pairs}

    def _items(self, current: list[Any], node: Items, path: Path, in_place: bool) -> list[Any]:
        stored = range(len(node.items))
        self._require_saved(dict(enumerate(current)), stored, path, "Make the list as long as it was.")
        current += [None] * (len(stored) - len(current))
        return [self.slot(current[at], node.items[at], (*path, str(at)), in_place=in_place) for at in stored]

    def _learn_classes(self, live: Any, depth: int) -> None:
        """The classes that the live object holds anywhere are safe to build, registered or not."""
        inside: Any = ()
        if isinstance(live, Attributes):
            inside = attributes.selected(live).values()
        elif isinstance(live, dict):
            inside = [*itertools.islice(live, 100), *itertools.islice(live.values(), 1000)]
        elif isinstance(live, (list, tuple, set, frozenset, collections.deque)):
            inside = itertools.islice(live, 20)
        elif is_helper(live) or dataclasses.is_dataclass(live) or isinstance(live, _NAMESPACES):
            inside = () if kind_of(live) or isinstance(live, type) else classes.attributes_of(live).values()
        cls = live if isinstance(live, type) else type(live)
        if classes.describe_class(cls) or is_helper(live):
            self.plan.decoder.live_classes.add(cls)
        for item in inside if depth < 6 else ():
            self._learn_classes(item, depth + 1)


def _has_fields(value: Any) -> bool:
    """Whether it is stored by fields that can be set."""
    if isinstance(value, _NAMESPACES):
        return True
    kind = (classes.describe_class(type(value)) or ("",))[0]
    return kind == "object" or (kind == "dataclass" and not value.__dataclass_params__.frozen)


def _stores_fields(node: Entries, live: Any) -> bool:
    if node.kind in ("Namespace", "SimpleNamespace", "Config"):
        return isinstance(live, _NAMESPACES)
    found = classes.find_class(str(node.extra), [type(live)]) if node.kind in ("dataclass", "object") else None
    return found is not None and found.cls is type(live)


def _one_value(first: Node, second: Node) -> bool:
    """Whether two nodes can have come from one object."""
    return msgspec.json.encode(first) == msgspec.json.encode(second) and all(array.tie for array in arrays(first))


def _refill(live: Any, value: Any) -> None:
    live.clear()
    if isinstance(live, dict):
        for key, item in value.items():
            live[key] = item
    else:
        (live.update if isinstance(live, set) else live.extend)(value)


def _set_attribute(target: Any, name: str, value: Any) -> None:
    (setattr if isinstance(target, torch.nn.Module) else object.__setattr__)(target, name, value)


def _load_state(live: Any, state: Any) -> None:
    live.load_state_dict(state)
    if isinstance(live, torch.amp.GradScaler) and live.is_enabled():
        live._per_optimizer_states.clear()  # it may have been between `unscale_` and `update`
