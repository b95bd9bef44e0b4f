"""Take the state of live objects, wherever in a value they stand."""

import collections
import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch

from tensorkeep.blocks.payload import Draft
from tensorkeep.blocks.tree import Array, Entries, Node, State
from tensorkeep.errors import UnsupportedValueError
from tensorkeep.state import attributes, generators
from tensorkeep.state.attributes import Attributes
from tensorkeep.state.kinds import BundleBase, class_kind, is_code, is_helper, kind_of
from tensorkeep.state.optimizers import describe_parameters, local_optimizer, settings_of
from tensorkeep.state.wrappers import ParameterNames, unwrapper
from tensorkeep.values.classes import class_name, describe_class
from tensorkeep.values.encode import Encoder
from tensorkeep.values.settings import config_node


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

    def instance(self, value: Any) -> Node:
        described = describe_class(type(value))
        kind = None if described and described[0] == "custom" else kind_of(value)
        if kind == "generator":
            return State(kind, self.encode(generators.state_of(value)))
        if isinstance(value, BundleBase):
            node = self._attributes(Attributes(value, only=value.members()), None)
            node.config = config_node(value.config)
            return node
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
                payload = self.payloads[array]
                payload.watch, payload.stable = "nan and infinity", not parameter.requires_grad
        return State("module", node)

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
                else:
                    node.values.append(self.encode(value))
                self.path.pop()
        self.active -= entered
        self._exclusion = outer
        return State("attributes", node)


def _reference(value: Any) -> Entries:
    """Stands for something that a restore leaves as the live object has it."""
    named = isinstance(value, (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType))
    return Entries("reference", [], [], class_name(value if named and hasattr(value, "__qualname__") else type(value)))
