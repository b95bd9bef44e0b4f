"""Encode a value that may hold live objects at any depth. Each live object is stored as its state."""

import collections
import contextlib
import enum
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from tensorkeep.blocks.payload import Draft
from tensorkeep.errors import UnsupportedValueError
from tensorkeep.format.tree import Array, Entries, KeyPath, Node, State, arrays
from tensorkeep.state import attributes, generators, graph
from tensorkeep.state.attributes import Attributes, BundleBase
from tensorkeep.state.buckets import bucket_orders
from tensorkeep.state.deepspeed.engine import engine_state, warn_of_unsaved_gradients
from tensorkeep.state.deepspeed.pieces import deepspeed_obstacle
from tensorkeep.state.held import Holder, held_objects_to_store
from tensorkeep.state.kinds import Kind, class_kind, is_code, is_helper, is_plain_helper, kind_of
from tensorkeep.state.metrics import add_running_state, is_group_of_metrics
from tensorkeep.state.optimizer_capture import describe_parameters, settings_of, state_dict_of
from tensorkeep.state.overrides import has_text_keys
from tensorkeep.state.parameter_names import ParameterNames
from tensorkeep.state.trainable import Trainable, frozen_fingerprints
from tensorkeep.state.wrappers import unwrapper
from tensorkeep.tensors import private_torch
from tensorkeep.values.classes import (
    Opaque,
    attributes_of,
    class_name,
    describe_class,
    has_custom_encoding,
    reference_node,
)
from tensorkeep.values.containers import DEFAULT_FACTORIES
from tensorkeep.values.encode import Encoder
from tensorkeep.values.settings import config_node

_DATA = (int, float, complex, str, bytes, enum.Enum, np.ndarray, np.generic, torch.Tensor)
_DATA_CONTAINERS = (list, tuple, dict)
_DATA_SEARCH = graph.Search(lambda value: type(value) in _DATA_CONTAINERS, max_depth=4)


class Capture(Encoder):
    """An encoder that also takes live objects, and the helper objects and code inside them."""

    def __init__(self, *, for_resume: bool = False) -> None:
        super().__init__()
        self._for_resume = for_resume
        """Whether this is the save of a run, as opposed to a single file or a draft that is only looked at."""
        self.notes_layouts = for_resume
        self._weights_suffice = not for_resume
        """Whether a DeepSpeed engine is stored as the plain module that it is to torch, as in a single file."""
        self.watch = "nan"  # A tensor outside any module may be a mask, in which infinity is normal.
        self.names = ParameterNames()
        self._optimizers: list[tuple[State, torch.optim.Optimizer]] = []
        self._trainable: Trainable | None = None
        """The `Trainable` whose module is about to be encoded."""
        self._inside_live_object = False
        self._excludable_path: tuple[str, ...] | None = None
        """The attribute names by which the user could exclude what is being encoded, for an error to suggest."""
        self._holders: list[Holder] = []
        """The modules and optimizers met so far in the innermost object that is stored by its attributes."""
        self.met: dict[KeyPath, Any] = {}
        """The live objects, and the first instance of each of the user's classes, by path."""
        self.excluded: list[Any] = []
        """Live objects that the user has chosen to leave out."""
        self._met_classes: set[type] = set()
        self.tree: Node = None
        """That of the draft, once it is made."""

    def draft(self, value: Any) -> Draft:
        draft = super().draft(value)
        self.tree = draft.tree
        # An optimizer may come before its model, so its parameters' names are known only now.
        for node, optimizer in self._optimizers:
            node.parameters = describe_parameters(optimizer, self.names)
            node.settings = settings_of(optimizer)
        return draft

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [optimizer for _, optimizer in self._optimizers]

    def is_stored_by_fields(self, cls: type) -> bool:
        return class_kind(cls) is None

    def _note_instance(self, value: Any, *below: str) -> None:
        """Add the value to `met`, if it is the first of its class. `below` leads to it from the current path."""
        if type(value) not in self._met_classes:
            self._met_classes.add(type(value))
            self.met[(*map(str, self.path), *below)] = value

    def tensor(self, tensor: torch.Tensor) -> Node:
        if tensor.requires_grad:
            self.names.add_tensor(self._path_text(), tensor)
        return super().tensor(tensor)

    def sharded(self, value: Any) -> Array:
        if getattr(value, "requires_grad", False):
            self.names.add_tensor(self._path_text(), value)
        return super().sharded(value)

    def sequence(self, value: Any) -> Node:
        """Helper objects that fill a buffer are stored with their class's name.

        Other helpers are restored in place. These cannot be, because a fresh object's buffer is empty.
        """
        # A long sequence is packed into columns, without a call to `instance` that would note its items' class.
        if value and (describe_class(type(value[0])) or is_plain_helper(value[0])) and not self.inside_subclass:
            self._note_instance(value[0], "0")
        if self._inside_live_object and _is_buffer_of_records(value):
            name = class_name(type(value[0]))
            records = (Opaque(name, attributes_of(item)) for item in value)
            value = list(records) if type(value) is list else collections.deque(records, value.maxlen)
        return super().sequence(value)

    def instance(self, value: Any) -> Node:
        if self.inside_subclass:
            return super().instance(value)
        if isinstance(value, Trainable):
            self._trainable = value
            node = self.encode(value.module)
            self._trainable = None
            return node
        # A `Trainable` is restored in place, so its module is stored by its state even if its class has `encode=`.
        kind = None if has_custom_encoding(value) and self._trainable is None else kind_of(value)
        if kind:
            self.met[tuple(map(str, self.path))] = value
        elif describe_class(type(value)) or is_helper(value):
            self._note_instance(value)
        if kind == "generator":
            return State(kind, self.encode(generators.state_of(value)))
        if isinstance(value, BundleBase):
            return self._attributes(Attributes(value, only=value.members()), None)
        if kind == "attributes":
            return self._attributes(value, ())
        if kind:
            with self._in_live_object():
                return self._state_dict(value, kind)
        if self._inside_live_object and is_helper(value):
            return self._attributes(Attributes(value), None)
        if self._inside_live_object and is_code(value):
            return _reference(value)
        return super().instance(value)

    def cycle(self, value: Any) -> Node:
        """A helper may refer back to its owner. That reference is still right after a restore in place."""
        if kind_of(value) or is_helper(value):
            return _reference(value)
        return super().cycle(value)

    def remedy_for(self, value: Any) -> str:
        if not self._inside_live_object and is_helper(value):
            return f"Wrap it in tensorkeep.Attributes, or call tensorkeep.register({type(value).__name__})"
        return super().remedy_for(value)

    def refusal(self, cause: str) -> UnsupportedValueError:
        if self._excludable_path:
            names = dict.fromkeys([".".join(self._excludable_path), self._excludable_path[0]])
            cause += ". To leave it out, give Attributes " + " or ".join(f"exclude=[{name!r}]" for name in names)
        return super().refusal(cause)

    def _path_text(self) -> str:
        return "/".join(map(str, self.path))

    @contextlib.contextmanager
    def _in_live_object(self) -> Iterator[None]:
        outer = self._inside_live_object, self.watch
        self._inside_live_object, self.watch = True, None
        yield
        self._inside_live_object, self.watch = outer

    def _state_dict(self, live: Any, kind: Kind) -> State:
        obstacle = deepspeed_obstacle(live, weights_suffice=self._weights_suffice)
        if obstacle:
            raise self.refusal(obstacle)
        if kind == "engine":
            return self._module(live) if self._weights_suffice else self._engine(live)
        if kind in ("module", "optimizer"):
            self._holders.append((tuple(self.path), live))
        if kind == "module":
            return self._module(live)
        if kind == "optimizer":
            node = State(kind, self.encode(state_dict_of(live)))
            self._optimizers.append((node, live))
            return node
        return State(kind, self.encode(live.state_dict()), settings={"class": class_name(type(live))})

    def _engine(self, engine: Any) -> State:
        if self._for_resume:
            warn_of_unsaved_gradients(engine, self._path_text())
        node = State("object", self.encode(engine_state(engine)), settings={"class": class_name(type(engine))})
        self.met[(*map(str, self.path), "module")] = engine.module  # The audit looks for state that it leaves out.
        return node

    def _module(self, module: torch.nn.Module) -> State:
        self.names.add_module(self._path_text(), module)
        trainable, self._trainable = self._trainable, None
        state = module.state_dict()
        if not has_text_keys(state):
            return State("module", self.encode(state))
        if is_group_of_metrics(module):
            add_running_state(module, state)
        unwrap = unwrapper(module)
        state = _with_unwrapped_keys(state, unwrap)
        frozen = frozen_fingerprints(trainable, state) if trainable else {}
        for name in frozen:
            del state[name]
        node = self.encode(state)
        assert isinstance(node, Entries)
        saved = dict(zip(node.keys, node.values, strict=True))
        for name, parameter in module.named_parameters():
            stored = saved.get(unwrap(name))
            its_arrays = [stored] if isinstance(stored, Array) else arrays(stored)  # A subclass has several.
            for array in its_arrays:
                self.mark_parameter(array, is_frozen=not parameter.requires_grad)
        return State("module", node, settings=bucket_orders(module), frozen=frozen or None)

    def _attributes(self, selection: Attributes, attribute_path: tuple[str, ...] | None) -> State:
        """Encode the selected attributes of an object.

        `attribute_path` holds the names that lead here from the user's `Attributes`. It is None if the way here
        passes through anything other than attributes, because `exclude` cannot name such a place.
        """
        problem = attributes.describe_unknown_names(selection)
        if problem:
            raise self.refusal(problem)
        self.check_depth()
        outer_path = self._excludable_path
        was_active = id(selection.obj) in self.active
        self.active.add(id(selection.obj))
        node = Entries("dict", [], [])
        outer_holders, self._holders = self._holders, []
        with self._in_live_object():
            for name, value in attributes.selected(selection).items():
                if is_code(value):
                    continue
                inner_path = None if attribute_path is None else (*attribute_path, name)
                self._excludable_path = inner_path or outer_path
                self.path.append(name)
                node.keys.append(self.encode(name))
                node.values.append(self._attribute(selection, name, value, inner_path))
                self.path.pop()
            self._add_held_objects(selection, node)
        self._holders = outer_holders
        if not was_active:
            self.active.discard(id(selection.obj))
        self._excludable_path = outer_path
        config = config_node(selection.obj.config) if isinstance(selection.obj, BundleBase) else None
        # Only an object that is stored with all its attributes can be built anew, so only then is its class noted.
        has_all_attributes = node.keys == list(attributes_of(selection.obj))
        settings = {"class": class_name(type(selection.obj))} if has_all_attributes else None
        return State("attributes", node, settings=settings, config=config)

    def _add_held_objects(self, selection: Attributes, node: Entries) -> None:
        holders = [(path[len(self.path) :], holder) for path, holder in self._holders]
        for name, held in held_objects_to_store(selection, holders).items():
            if attributes.excludes(selection, name):
                self.excluded.append(held)
            elif id(held) not in self.active:
                node.keys.append(self.encode(name))
                node.values.append(self.child(name, held))

    def _attribute(self, selection: Attributes, name: str, value: Any, attribute_path: tuple[str, ...] | None) -> Node:
        if is_plain_helper(value) and id(value) not in self.active:
            self._note_instance(value)
            return self._attributes(attributes.nested_selection(selection, name, value), attribute_path)
        if _has_unstorable_factory(value):
            return self.encode(dict(value))  # The restore is in place, so the live dict keeps its factory.
        return self.encode(value)


class Rehearsal(Capture):
    """Makes a draft that is only looked at, and never written. It goes on past what it cannot store, and lists that."""

    def __init__(self) -> None:
        super().__init__()
        self._weights_suffice = False
        self.refusals: list[str] = []

    def encode(self, value: Any) -> Node:
        depth = len(self.path)
        try:
            return super().encode(value)
        except UnsupportedValueError as error:
            self.refusals.append(str(error))
            del self.path[depth:]
            self.active.discard(id(value))
            return None


def _has_unstorable_factory(value: Any) -> bool:
    if type(value) is not collections.defaultdict:
        return False
    return is_code(value.default_factory) and value.default_factory not in DEFAULT_FACTORIES.values()


def _with_unwrapped_keys(state: dict[str, Any], unwrap: Callable[[str], str]) -> dict[str, Any]:
    unwrapped = collections.OrderedDict((unwrap(key), value) for key, value in state.items())
    metadata = private_torch.metadata_of(state)
    if metadata is not None:
        # A wrapper and the module in it get the same key. The module comes later, so its entry wins.
        metadata = collections.OrderedDict((unwrap(key), value) for key, value in metadata.items())
        private_torch.set_metadata(unwrapped, metadata)
    return unwrapped


def _is_buffer_of_records(items: Any) -> bool:
    """Whether the items are helper objects of one class that hold only data, as a replay buffer's transitions do."""
    if not items or not is_helper(items[0]):
        return False
    cls = type(items[0])
    if class_kind(cls) is not None or hasattr(cls, "__getattr__"):
        return False
    if any(type(item) is not cls for item in items):
        return False
    return _are_data(value for item in items for value in attributes_of(item).values())


def _are_data(values: Iterable[Any]) -> bool:
    """Whether these are numbers, text, arrays and shallow containers of those, with no code and no other objects."""
    for value, _, depth in graph.walk(values, _DATA_SEARCH):
        if type(value) in _DATA_CONTAINERS:
            if depth == _DATA_SEARCH.max_depth:
                return False
        elif not isinstance(value, _DATA):
            return False
    return True


def _reference(value: Any) -> Entries:
    """A node that stores only a name. It stands for something that a restore leaves as the live object has it."""
    is_named = isinstance(value, (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType))
    return reference_node(value if is_named and hasattr(value, "__qualname__") else type(value))
