"""Take the state of live objects, wherever in a value they stand."""

import collections
import contextlib
import enum
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from tensorkeep.blocks.payload import Draft
from tensorkeep.blocks.tree import Array, Entries, Node, State
from tensorkeep.errors import UnsupportedValueError
from tensorkeep.state import attributes, generators
from tensorkeep.state.attributes import Attributes, BundleBase
from tensorkeep.state.buckets import bucket_orders
from tensorkeep.state.kinds import class_kind, is_code, is_helper, kind_of
from tensorkeep.state.optimizers import describe_parameters, local_optimizer, settings_of
from tensorkeep.state.wrappers import ParameterNames, unwrapper
from tensorkeep.values.classes import Opaque, attributes_of, class_name, describe_class
from tensorkeep.values.containers import DEFAULT_FACTORIES
from tensorkeep.values.encode import Encoder
from tensorkeep.values.settings import config_node

_DATA = (int, float, complex, str, bytes, enum.Enum, np.ndarray, np.generic, torch.Tensor)


class Capture(Encoder):
    def __init__(self) -> None:
        super().__init__()
        self.watch = "nan"  # a bare tensor may be a weight or a mask, and only the mask may hold infinity
        self._names = ParameterNames()
        self._optimizers: list[tuple[State, torch.optim.Optimizer]] = []
        self._inside_object = False
        self._exclusion: tuple[str, ...] | None = None

    def draft(self, value: Any) -> Draft:
        draft = super().draft(value)
        for node, optimizer in self._optimizers:  # last, since an optimizer may come before its model
            node.parameters, node.settings = describe_parameters(optimizer, self._names), settings_of(optimizer)
        return draft

    def is_plain(self, cls: type) -> bool:
        return class_kind(cls) is None

    def tensor(self, tensor: torch.Tensor) -> Node:
        if tensor.requires_grad:
            self._names.add_tensor(self._path_text(), tensor)
        return super().tensor(tensor)

    def sequence(self, value: Any) -> Node:
        """A fresh object's buffer is empty, so what fills one is stored with its class, from which to build it."""
        if self._inside_object and value and is_helper(value[0]):
            cls, name = type(value[0]), class_name(type(value[0]))
            if class_kind(cls) is None and not hasattr(cls, "__getattr__") and _are_data(cls, value):
                records = (Opaque(name, attributes_of(item)) for item in value)
                value = list(records) if type(value) is list else collections.deque(records, value.maxlen)
        return super().sequence(value)

    def instance(self, value: Any) -> Node:
        described = describe_class(type(value))
        kind = None if described and described[0] == "custom" else kind_of(value)
        if kind == "generator":
            return State(kind, self.encode(generators.state_of(value)))
        if isinstance(value, BundleBase):
            return self._attributes(Attributes(value, only=value.members()), None)
        if kind == "attributes":
            return self._attributes(value, ())
        if kind:
            with self._inside():
                if kind == "module":
                    return self._module(value)
                node = State(kind, self.encode((local_optimizer(value) if kind == "optimizer" else value).state_dict()))
            if kind == "optimizer":
                self._optimizers.append((node, local_optimizer(value)))
            return node
        if self._inside_object and is_helper(value):
            return self._attributes(Attributes(value), None)
        if self._inside_object and is_code(value):
            return _reference(value)
        return super().instance(value)

    def cycle(self, value: Any) -> Node:
        """A helper's reference back to its owner is the same after a restore in place."""
        return _reference(value) if kind_of(value) or is_helper(value) else super().cycle(value)

    def way_out(self, value: Any) -> str:
        if not self._inside_object and is_helper(value):
            return f"Wrap it in tensorkeep.Attributes, or call tensorkeep.register({type(value).__name__})"
        return super().way_out(value)

    def refusal(self, cause: str) -> UnsupportedValueError:
        if self._exclusion:
            names = dict.fromkeys([".".join(self._exclusion), self._exclusion[0]])
            cause += ". To leave it out, give Attributes " + " or ".join(f"exclude=[{name!r}]" for name in names)
        return super().refusal(cause)

    def _path_text(self) -> str:
        return "/".join(map(str, self.path))

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        outer = self._inside_object, self.watch
        self._inside_object, self.watch = True, None
        yield
        self._inside_object, self.watch = outer

    def _module(self, module: torch.nn.Module) -> State:
        self._names.add_module(self._path_text(), module)
        state, unwrap = module.state_dict(), unwrapper(module)
        plain: Any = collections.OrderedDict((unwrap(key), value) for key, value in state.items())
        if hasattr(state, "_metadata"):  # a wrapper comes before what it wraps, which so has the last word
            plain._metadata = collections.OrderedDict((unwrap(key), value) for key, value in state._metadata.items())
        node = self.encode(plain)
        assert isinstance(node, Entries)
        saved = dict(zip(node.keys, node.values, strict=True))
        for name, parameter in module.named_parameters():
            if isinstance(array := saved.get(unwrap(name)), Array):
                self.mark_parameter(array, parameter)
        return State("module", node, settings=bucket_orders(module))

    def _attributes(self, selection: Attributes, dotted: tuple[str, ...] | None) -> State:
        """`dotted` leads here from the user's `Attributes`, by attributes alone. Only then can `exclude` name it."""
        if problem := attributes.unknown_names(selection):
            raise self.refusal(problem)
        self.check_depth()
        outer, entered = self._exclusion, {id(selection.obj)} - self.active
        self.active |= entered
        node = Entries("dict", [], [])
        with self._inside():
            for name, value in attributes.selected(selection).items():
                if is_code(value):
                    continue
                further = None if dotted is None else (*dotted, name)
                self._exclusion = further or outer
                self.path.append(name)
                node.keys.append(name)
                if is_helper(value) and not kind_of(value) and id(value) not in self.active:
                    node.values.append(self._attributes(attributes.inner(selection, name, value), further))
                elif type(value) is collections.defaultdict and is_code(value.default_factory):
                    node.values.append(self.encode(_without_code(value)))
                else:
                    node.values.append(self.encode(value))
                self.path.pop()
        self.active -= entered
        self._exclusion = outer
        config = config_node(selection.obj.config) if isinstance(selection.obj, BundleBase) else None
        return State("attributes", node, config=config)


def _are_data(cls: type, items: Iterable[Any]) -> bool:
    """Whether all are of one class, and hold neither code nor other objects."""
    return all(type(item) is cls and all(map(_is_data, attributes_of(item).values())) for item in items)


def _is_data(value: Any, depth: int = 0) -> bool:
    if type(value) in (list, tuple, dict):
        inside = value.values() if type(value) is dict else value
        return depth < 4 and all(_is_data(item, depth + 1) for item in inside)
    return value is None or isinstance(value, _DATA)


def _without_code(table: collections.defaultdict[Any, Any]) -> dict[Any, Any]:
    """A restore in place leaves the live table its factory."""
    return table if table.default_factory in DEFAULT_FACTORIES.values() else dict(table)


def _reference(value: Any) -> Entries:
    """Stands for something that a restore leaves as the live object has it."""
    named = isinstance(value, (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType))
    return Entries("reference", [], [], class_name(value if named and hasattr(value, "__qualname__") else type(value)))
