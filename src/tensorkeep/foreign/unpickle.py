"""Give a parsed pickle its meaning, by an allow-list of exact names. Everything else becomes an `Opaque`."""

import collections
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

from tensorkeep.foreign.allowed import CONSTANTS, build, is_allowed
from tensorkeep.foreign.lazy import Composite, Lazy
from tensorkeep.foreign.pickles import Call, EvaluatedCall, Global, Persistent, parse
from tensorkeep.format.tree import MAX_DEPTH
from tensorkeep.values.classes import ARGUMENTS, Opaque

_MAX_REPETITION = 20
"""Shared references may make a value this many times larger than its pickle, plus the allowance."""
_ALLOWANCE = 1_000_000
_BYTES_PER_UNIT = 64
"""Sizes are counted in units: one for each node, and one more for this many bytes of text or data."""

ScriptClasses = Mapping[str, list[str]]
"""For each module class of a TorchScript archive, the names of its parameters and buffers."""


def unpickle(
    file: IO[bytes], persistent: Callable[[Any], Any] | None = None, script: ScriptClasses | None = None
) -> Any:
    """Read the next pickle in the file. `persistent` gives the value of a reference to data outside the pickle."""
    start = file.tell()
    parsed = parse(file)
    size = parsed.operations + (file.tell() - start) // _BYTES_PER_UNIT
    interpreter = _Interpreter(_MAX_REPETITION * size + _ALLOWANCE, persistent, script or {})
    # Even unused references are resolved, because a storage in a stream is found by the sizes of those before it.
    for reference in parsed.references:
        interpreter.value(reference)
    return interpreter.value(parsed.root)


class _Evaluated(NamedTuple):
    value: Any
    size: int
    node: Any
    """The node is kept alive, so that no other object can get its id."""


class _Interpreter:
    """Turns nodes into values. It gives up once their total size, counting every repetition, exceeds the budget."""

    def __init__(self, budget: int, persistent: Callable[[Any], Any] | None, script: ScriptClasses) -> None:
        self._budget = budget
        self._persistent = persistent
        self._script = script
        self._evaluated: dict[int, _Evaluated] = {}
        self._in_progress: set[int] = set()

    def value(self, node: Any) -> Any:
        nbytes = len(node) if isinstance(node, (str, bytes, bytearray)) else 0
        self._spend(1 + nbytes // _BYTES_PER_UNIT)
        if isinstance(node, Global):
            return CONSTANTS[node.name] if node.name in CONSTANTS else Opaque(node.name, kind="reference")
        if not isinstance(node, (Call, tuple, Persistent)):
            return node
        if id(node) in self._evaluated:
            earlier = self._evaluated[id(node)]
            self._spend(earlier.size)
            return earlier.value
        if id(node) in self._in_progress:  # A child refers to its parent.
            return Opaque(_name_of(node) if isinstance(node, Call) else "builtins.tuple", kind="reference")
        if len(self._in_progress) >= 2 * MAX_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH} levels")
        budget_before = self._budget
        self._in_progress.add(id(node))
        value: Any
        if isinstance(node, tuple):
            value = tuple(map(self.value, node))
        elif isinstance(node, Persistent):
            key = self.value(node.key)
            value = self._persistent(key) if self._persistent else Opaque("persistent", {"key": key})
        else:
            value = self._call(node)
        self._in_progress.remove(id(node))
        self._evaluated[id(node)] = _Evaluated(value, budget_before - self._budget, node)
        return value

    def _spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise ValueError(f"its shared references expand past the limit of {_MAX_REPETITION} times its size")

    def _call(self, node: Call) -> Any:
        name = _name_of(node)
        attributes = _raw_entries(node.state)
        # A whole module gives what its `state_dict` would. Its other attributes are not even looked at.
        if name in self._script:
            return self._script_module(name, attributes)
        if {"_parameters", "_buffers", "_modules"} <= attributes.keys():
            return self._module(attributes)
        keys_and_values = list(map(self.value, node.pairs))
        call = EvaluatedCall(
            arguments=self.value(node.arguments),
            state=self.value(node.state),
            items=list(map(self.value, node.items)),
            pairs=_paired(keys_and_values),
        )
        return build(name, call) if is_allowed(name) else _unknown_call(name, call)

    def _script_module(self, name: str, attributes: dict[str, Any]) -> dict[str, Any]:
        tensors = {key: attributes.get(key) for key in self._script[name]}
        children = {
            key: node for key, node in attributes.items() if isinstance(node, Call) and _name_of(node) in self._script
        }
        return self._state_dict(tensors, children)

    def _module(self, attributes: dict[str, Any]) -> dict[str, Any]:
        non_persistent = self.value(attributes.get("_non_persistent_buffers_set")) or ()
        tensors = _raw_entries(attributes["_parameters"]) | _raw_entries(attributes["_buffers"])
        tensors = {key: node for key, node in tensors.items() if key not in non_persistent}
        return self._state_dict(tensors, _raw_entries(attributes["_modules"]))

    def _state_dict(self, tensors: dict[str, Any], children: dict[str, Any]) -> dict[str, Any]:
        state: dict[str, Any] = collections.OrderedDict()
        for key, node in tensors.items():
            tensor = self.value(node)
            if tensor is not None:
                state[str(key)] = _detached(tensor)
        for key, node in children.items():
            child = self.value(node)
            if isinstance(child, dict):
                state.update((f"{key}.{inner}", tensor) for inner, tensor in child.items())
            elif child is not None:  # This module pickles itself in its own way, as quantized ones do.
                state[str(key)] = child
        return state


def _detached(tensor: Any) -> Any:
    """A state dict holds plain tensors where the module has parameters."""
    if isinstance(tensor, Lazy):
        return Lazy(tensor.dtype, tensor.shape, tensor.data, identity=tensor.identity)
    if isinstance(tensor, Composite):
        return Composite(tensor.kind, tensor.fields | {"parameter": False})
    return tensor


def _name_of(node: Call) -> str:
    function = node.function
    # Old streams refer to a class by a tuple that also holds its source code.
    if isinstance(function, Persistent) and isinstance(function.key, tuple):
        function = next((item for item in function.key if isinstance(item, Global)), None)
    return function.name if isinstance(function, Global) else "call"


def _paired(keys_and_values: list[Any]) -> list[Any]:
    return list(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))


def _raw_entries(node: Any) -> dict[str, Any]:
    """Return the entries of a pickled dict whose keys are strings. Their values are still nodes."""
    if not isinstance(node, Call):
        return {}
    pairs = _paired(node.pairs)
    if _name_of(node) == "collections.OrderedDict" and node.arguments:
        # Python 2 passes the entries as a list of pairs, each of which is a list or a tuple.
        for pair in getattr(node.arguments[0], "items", ()):
            pairs.append(pair.items if isinstance(pair, Call) else pair)
    return {key: value for key, value in pairs if isinstance(key, str)}


def _unknown_call(name: str, call: EvaluatedCall) -> Opaque:
    """Two functions of `copyreg` only make an instance of their first argument, so the result is named for that."""
    arguments = call.arguments
    if name == "copyreg.__newobj__" and isinstance(arguments[0], Opaque):  # It takes (class, *arguments).
        return _opaque(arguments[0].name, call._replace(arguments=arguments[1:]))
    if name == "copyreg._reconstructor" and isinstance(arguments[0], Opaque):  # It takes (class, base, base's value).
        base_value = () if arguments[2] is None else arguments[2:]
        return _opaque(arguments[0].name, call._replace(arguments=base_value))
    return _opaque(name, call)


def _opaque(name: str, call: EvaluatedCall) -> Opaque:
    extras = {ARGUMENTS: call.arguments, "__items__": call.items, "__entries__": dict(call.pairs)}
    return Opaque(name, _attributes(call.state) | {key: value for key, value in extras.items() if value})


def _attributes(state: Any) -> dict[str, Any]:
    if state is None:
        return {}
    if isinstance(state, tuple) and len(state) == 2 and all(isinstance(half, (dict, type(None))) for half in state):
        attributes, slots = state
        state = (attributes or {}) | (slots or {})
    if isinstance(state, dict) and all(isinstance(key, str) for key in state):
        return state
    return {"__state__": state}
