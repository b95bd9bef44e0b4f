"""Give a parsed pickle its meaning, by an allow-list of exact names. Everything else becomes an `Opaque`."""

import collections
from collections.abc import Callable, Mapping
from typing import IO, Any

from tensorkeep.blocks.tree import MAX_DEPTH
from tensorkeep.foreign.allowed import BUILDERS, CONSTANTS, Parts
from tensorkeep.foreign.lazy import Composite, Lazy
from tensorkeep.foreign.pickles import Call, Global, Persistent, parse
from tensorkeep.values.classes import ARGUMENTS, Opaque

_MAX_REPETITION = 20
"""Shared references may make a value this many times larger than its pickle, plus the allowance."""
_ALLOWANCE = 1_000_000

ScriptClasses = Mapping[str, list[str]]
"""For each module class of a TorchScript archive, the names of its parameters and buffers."""


def unpickle(
    file: IO[bytes], persistent: Callable[[Any], Any] | None = None, script: ScriptClasses | None = None
) -> Any:
    start = file.tell()
    node, outside, operations = parse(file)
    size = operations + (file.tell() - start) // 64
    interpreter = _Interpreter(_MAX_REPETITION * size + _ALLOWANCE, persistent, script or {})
    for reference in outside:  # all of them, since a stream's storages can only be found by the sizes of the others
        interpreter.value(reference)
    return interpreter.value(node)


class _Interpreter:
    def __init__(self, budget: int, persistent: Callable[[Any], Any] | None, script: ScriptClasses) -> None:
        self._budget, self._persistent, self._script = budget, persistent, script
        self._done: dict[int, tuple[Any, int, Any]] = {}
        self._active: set[int] = set()

    def value(self, node: Any) -> Any:
        self._spend(1 + len(node) // 64 if isinstance(node, (str, bytes, bytearray)) else 1)
        if isinstance(node, Global):
            return CONSTANTS[node.name] if node.name in CONSTANTS else Opaque(node.name, kind="reference")
        if not isinstance(node, (Call, tuple, Persistent)):
            return node
        if id(node) in self._done:
            value, weight, _ = self._done[id(node)]
            self._spend(weight)
            return value
        if id(node) in self._active:  # a child's reference to its parent
            return Opaque(_name_of(node) if isinstance(node, Call) else "builtins.tuple", kind="reference")
        if len(self._active) >= 2 * MAX_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH} levels")
        before = self._budget
        self._active.add(id(node))
        if isinstance(node, tuple):
            value = tuple(map(self.value, node))
        elif isinstance(node, Persistent):
            key = self.value(node.key)
            value = self._persistent(key) if self._persistent else Opaque("persistent", {"key": key})
        else:
            value = self._call(node)
        self._active.remove(id(node))
        self._done[id(node)] = value, before - self._budget, node
        return value

    def _spend(self, weight: int) -> None:
        self._budget -= weight
        if self._budget < 0:
            raise ValueError(f"its shared references expand past the limit of {_MAX_REPETITION} times its size")

    def _call(self, node: Call) -> Any:
        name = _name_of(node)
        attributes = _raw_entries(node.state)
        if name in self._script or {"_parameters", "_buffers", "_modules"} <= attributes.keys():
            return self._state_dict(name, attributes)
        pairs = list(map(self.value, node.pairs))
        arguments = self.value(node.arguments)
        parts = Parts(
            arguments,
            self.value(node.state),
            list(map(self.value, node.items)),
            list(zip(pairs[::2], pairs[1::2], strict=True)),
        )
        if name in BUILDERS:
            return BUILDERS[name](parts)
        if name in ("copyreg._reconstructor", "copyreg.__newobj__") and isinstance(arguments[0], Opaque):
            # How the oldest protocols, and functions that imitate the newer ones, make an instance.
            rest = arguments[1:] if name.endswith("__") else () if arguments[2] is None else arguments[2:]
            return _opaque(arguments[0].name, parts._replace(arguments=rest))
        return _opaque(name, parts)

    def _state_dict(self, name: str, attributes: dict[str, Any]) -> Any:
        """A whole module gives what its `state_dict` would. Its other attributes are not even looked at."""
        if name in self._script:
            own = {key: attributes.get(key) for key in self._script[name]}
            children = {
                key: node
                for key, node in attributes.items()
                if isinstance(node, Call) and _name_of(node) in self._script
            }
        else:
            transient = self.value(attributes.get("_non_persistent_buffers_set")) or ()
            own = _raw_entries(attributes["_parameters"]) | _raw_entries(attributes["_buffers"])
            own = {key: node for key, node in own.items() if key not in transient}
            children = _raw_entries(attributes["_modules"])
        state: dict[str, Any] = collections.OrderedDict()
        for key, node in own.items():
            if isinstance(tensor := self.value(node), Lazy):
                state[str(key)] = Lazy(tensor.dtype, tensor.shape, tensor.data, identity=tensor.identity)
            elif isinstance(tensor, Composite):
                state[str(key)] = Composite(tensor.kind, tensor.fields | {"parameter": False})
            elif tensor is not None:
                state[str(key)] = tensor
        for key, node in children.items():
            if isinstance(child := self.value(node), dict):
                state.update((f"{key}.{inner}", tensor) for inner, tensor in child.items())
            elif child is not None:  # a module that pickles itself in its own way, as quantized ones do
                state[str(key)] = child
        return state


def _name_of(node: Call) -> str:
    function = node.function
    # Old streams keep a class's source with it.
    if isinstance(function, Persistent) and isinstance(function.key, tuple):
        function = next((part for part in function.key if isinstance(part, Global)), None)
    return function.name if isinstance(function, Global) else "call"


def _raw_entries(node: Any) -> dict[str, Any]:
    """The string-keyed entries of a pickled dict, with their values not yet interpreted."""
    if not isinstance(node, Call):
        return {}
    pairs = list(zip(node.pairs[::2], node.pairs[1::2], strict=True))
    if _name_of(node) == "collections.OrderedDict" and node.arguments:  # Python 2 passes a list of pairs
        pairs += [pair.items if isinstance(pair, Call) else pair for pair in getattr(node.arguments[0], "items", ())]  # type: ignore[misc]
    return {key: value for key, value in pairs if isinstance(key, str)}


def _opaque(name: str, parts: Parts) -> Opaque:
    state = parts.state
    if isinstance(state, tuple) and len(state) == 2 and all(isinstance(half, (dict, type(None))) for half in state):
        state = (state[0] or {}) | (state[1] or {})  # attributes, and slots
    named = isinstance(state, dict) and all(isinstance(key, str) for key in state)
    entries = dict(parts.pairs)
    extras = {ARGUMENTS: parts.arguments, "__items__": parts.items, "__entries__": entries}
    fields = {key: value for key, value in extras.items() if value}
    return Opaque(name, (state if named else {} if state is None else {"__state__": state}) | fields)
