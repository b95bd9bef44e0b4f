"""Give a parsed pickle its meaning, by an allow-list of exact names. Everything else becomes an `Opaque`.

None of them is imported or called. Each has a builder instead: a function of ours that makes the same value.
"""

import functools
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import torch

from tensorkeep.foreign.failures import Unsupported
from tensorkeep.foreign.lazy import Lazy, TorchStorage
from tensorkeep.foreign.open_file import OpenFile
from tensorkeep.foreign.pickling import numpy_builders, python_builders, torch_builders
from tensorkeep.foreign.pickling.modules import ScriptClasses, module_state
from tensorkeep.foreign.pickling.parse import (
    STORAGE_FROM_BYTES,
    Call,
    EvaluatedCall,
    Global,
    Persistent,
    name_of,
    paired,
    parse,
    paths_of,
)
from tensorkeep.foreign.pickling.torch_builders import VARIABLE_KINDS
from tensorkeep.format.tree import MAX_DEPTH
from tensorkeep.values.classes import ARGUMENTS, ENTRIES, Opaque

_BYTES_PER_UNIT = 64
"""Sizes are counted in units: one for each node, and one more for this many bytes of text or data."""
_SKORCH_KEY = "__cuda_dependent_attributes__"
_RLLIB_KEY = "worker"
"""Under these keys, skorch and RLlib keep their weights as the bytes of another pickle or of a torch.save file."""
CONSTANTS: dict[str, Any] = {
    f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)
}

_FROM_ARGUMENTS = python_builders.FROM_ARGUMENTS | numpy_builders.FROM_ARGUMENTS | torch_builders.FROM_ARGUMENTS
"""These builders take the call's arguments, as the function that they stand for does."""
_FROM_CALL = python_builders.FROM_CALL | numpy_builders.FROM_CALL | torch_builders.FROM_CALL
"""These take the whole call, because they also need the state or the items that the pickle adds afterwards."""


def unpickle(
    stream: IO[bytes],
    file: OpenFile,
    persistent: Callable[[Any], Any] | None = None,
    script: ScriptClasses | None = None,
    *,
    plain: bool = False,
    label: str = "a tensor without a name",
) -> Any:
    """Read the next pickle in the stream, and add its storages to the file's.

    `persistent` gives the value of a reference to data outside the pickle. A `plain` pickle is one that torch did not
    write. `label` is what messages call a storage to which no key leads.
    """
    start = stream.tell()
    parsed = parse(stream)
    file.budget.add_pickle(parsed.operations + (stream.tell() - start) // _BYTES_PER_UNIT)
    interpreter = _Interpreter(file, persistent, script or {}, plain)
    paths = functools.cache(functools.partial(paths_of, parsed.root))

    def name_for(reference: Any) -> str:
        return paths().get(id(reference)) or label

    # Even unused references are resolved, because a storage in a stream is found by the sizes of those before it.
    for reference in parsed.references:
        value = interpreter.value(reference)
        storage = value.storage if isinstance(value, Lazy) else value
        if isinstance(storage, TorchStorage):
            file.storages[storage] = functools.partial(name_for, reference)
    return interpreter.value(parsed.root)


class _Evaluated(NamedTuple):
    value: Any
    size: int
    node: Any
    """The node is kept alive, so that no other object can get its id."""


class _Interpreter:
    """Turns nodes into values. It gives up once their total size, counting every repetition, exceeds the budget."""

    def __init__(
        self, file: OpenFile, persistent: Callable[[Any], Any] | None, script: ScriptClasses, plain: bool
    ) -> None:
        self._file = file
        self._budget = file.budget
        self._persistent = persistent
        self._script = script
        self._plain = plain
        self._evaluated: dict[int, _Evaluated] = {}
        self._in_progress: set[int] = set()

    def value(self, node: Any) -> Any:
        nbytes = len(node) if isinstance(node, (str, bytes, bytearray)) else 0
        self._budget.spend(1 + nbytes // _BYTES_PER_UNIT)
        if isinstance(node, Global):
            return CONSTANTS[node.name] if node.name in CONSTANTS else Opaque(node.name, kind="reference")
        if not isinstance(node, (Call, tuple, Persistent)):
            return node
        if id(node) in self._in_progress:  # A child refers to its parent.
            return Opaque(name_of(node) or "builtins.tuple", kind="reference")
        return self._once(node, self._compound)

    def _once(self, node: Any, evaluate: Callable[[Any], Any]) -> Any:
        """Evaluate a node the first time that it is met, and charge its size every time."""
        if id(node) in self._evaluated:
            earlier = self._evaluated[id(node)]
            self._budget.spend(earlier.size)
            return earlier.value
        if len(self._in_progress) >= 2 * MAX_DEPTH:
            raise Unsupported(f"nests deeper than the limit of {MAX_DEPTH} levels")
        spent_before = self._budget.spent
        self._in_progress.add(id(node))
        value = evaluate(node)
        self._in_progress.remove(id(node))
        self._evaluated[id(node)] = _Evaluated(value, self._budget.spent - spent_before, node)
        return value

    def _compound(self, node: Call | Persistent | tuple[Any, ...]) -> Any:
        if isinstance(node, tuple):
            return tuple(map(self.value, node))
        if isinstance(node, Persistent):
            key = self.value(node.key)
            return self._persistent(key) if self._persistent else Opaque("persistent", {"key": key})
        state = module_state(node, self._script, self.value)
        if state is not None:
            return state
        name = name_of(node)
        call = EvaluatedCall(
            arguments=self.value(node.arguments),
            state=self.value(node.state),
            items=list(map(self.value, node.items)),
            pairs=paired(list(map(self.value, node.pairs))),
        )
        if name == STORAGE_FROM_BYTES:
            return self._once(call.arguments[0], self._inner_file)
        if self._plain:
            call = call._replace(pairs=self._with_inner_files(call.pairs))
        return build(name, call) if is_allowed(name) else self._unknown_call(name, call)

    def _inner_file(self, data: bytes) -> Any:
        return self._file.read_inner(memoryview(data), "a value")

    def _with_inner_files(self, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        opened = []
        for key, value in pairs:
            is_file = isinstance(value, bytes) and value.startswith((b"\x80", b"PK\x03\x04"))
            if is_file and key == _SKORCH_KEY:  # These are attributes of the net, where skorch puts them back too.
                opened.extend(self._once(value, self._inner_file).items())
            elif is_file and key == _RLLIB_KEY:
                opened.append((key, self._once(value, self._inner_file)))
            else:
                opened.append((key, value))
        return opened

    def _unknown_call(self, name: str, call: EvaluatedCall) -> Any:
        """Two functions of `copyreg` only make an instance of their first argument, so the result is named for that."""
        arguments = call.arguments
        if name == "copyreg.__newobj__" and isinstance(arguments[0], Opaque):  # It takes (class, *arguments).
            name, call = arguments[0].name, call._replace(arguments=arguments[1:])
        elif name == "copyreg._reconstructor" and isinstance(arguments[0], Opaque):
            cls, _base, base_value = arguments
            name, call = cls.name, call._replace(arguments=() if base_value is None else (base_value,))
            if self._plain and isinstance(base_value, dict):
                call = call._replace(arguments=(), pairs=list(base_value.items()))
        return build(name, call) if name in VARIABLE_KINDS else _opaque(name, call)


def _opaque(name: str, call: EvaluatedCall) -> Opaque:
    extras = {ARGUMENTS: call.arguments, "__items__": call.items, ENTRIES: dict(call.pairs)}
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


def is_allowed(name: str) -> bool:
    return name in _FROM_ARGUMENTS or name in _FROM_CALL


def build(name: str, call: EvaluatedCall) -> Any:
    """Make the value that calling an allowed name would have made."""
    if name in _FROM_ARGUMENTS:
        return _FROM_ARGUMENTS[name](*call.arguments)
    return _FROM_CALL[name](call)
