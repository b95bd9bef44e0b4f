"""Parse a pickle into inert nodes. Nothing is looked up, called or even hashed here."""

import collections
import pickletools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from tensorkeep.foreign.failures import Malformed, Unsupported

STORAGE_FROM_BYTES = "torch.storage._load_from_bytes"
"""In a plain pickle, a storage is a call of this with a whole torch.save file."""


@dataclass(frozen=True)
class Global:
    """A class or function that the pickle names, as `module.name`."""

    name: str


@dataclass(frozen=True)
class Persistent:
    """A reference to data outside the pickle, such as a tensor's storage."""

    key: Any


class OldText(str):
    """A Python 2 `str`, which may be text or data."""

    raw: bytes

    def __new__(cls, latin: str) -> "OldText":
        raw = latin.encode("latin-1")
        text = super().__new__(cls, raw.decode(errors="surrogateescape"))
        text.raw = raw
        return text


@dataclass(eq=False)
class Call:
    """What the pickle would call, and then do to the result."""

    function: Any
    arguments: Any = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    pairs: list[Any] = field(default_factory=list)
    """Keys and values, in turn."""


class EvaluatedCall(NamedTuple):
    """A `Call` whose nodes have been turned into values. A builder makes the result from it."""

    arguments: Any
    state: Any
    items: list[Any]
    pairs: list[tuple[Any, Any]]


class ParsedPickle(NamedTuple):
    root: Any
    references: list[Persistent | Call]
    """Every node that may stand for a storage."""
    operations: int


_LITERALS = {
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE", "UNICODE",
    "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8",
}  # fmt: skip
_CONTAINERS = {name: Global(f"builtins.{name.lower()}") for name in ("LIST", "DICT", "SET", "FROZENSET")}
_MODULE_ALIASES = {"__builtin__": "builtins", "copy_reg": "copyreg", "pathlib._local": "pathlib"}


def parse(file: IO[bytes]) -> ParsedPickle:
    """Parse the next pickle in the file."""
    try:
        return _parse(file)
    except LookupError:
        raise Malformed("its pickle uses a value that it never made") from None


def _operations(file: IO[bytes]) -> Iterator[tuple[pickletools.OpcodeInfo, Any, int | None]]:
    try:
        yield from pickletools.genops(file)
    except UnicodeError:  # This proves no damage, since pickletools accepts less in strings than pickle does.
        raise
    except ValueError as error:
        raise Malformed(str(error)) from None


def _parse(file: IO[bytes]) -> ParsedPickle:
    stack: list[Any] = []
    marks: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    references: list[Persistent | Call] = []
    operations = 0

    def pop_to_mark() -> list[Any]:
        nonlocal stack
        taken, stack = stack, marks.pop()
        return taken

    def pop(number: int) -> list[Any]:
        return [stack.pop() for _ in range(number)][::-1]

    def push(node: Any) -> None:
        stack.append(node)

    for opcode, argument, _ in _operations(file):
        operations += 1
        match opcode.name:
            case name if name in _LITERALS:
                push(argument)
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                push(memo[argument])
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "MARK":
                marks.append(stack)
                stack = []
            case "TUPLE":
                push(tuple(pop_to_mark()))
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                push(tuple(pop(len(opcode.stack_before))))
            case "NEWTRUE" | "NEWFALSE":
                push(opcode.name == "NEWTRUE")
            case "REDUCE" | "NEWOBJ":
                push(Call(*pop(2)))
                if name_of(stack[-1]) == STORAGE_FROM_BYTES:
                    references.append(stack[-1])
            case "NEWOBJ_EX":
                push(Call(*pop(3)))
            case "OBJ":
                function, *arguments = pop_to_mark()
                push(Call(function, tuple(arguments)))
            case "INST":
                push(Call(_global(*str(argument).split(" ", 1)), tuple(pop_to_mark())))
            case "GLOBAL":
                push(_global(*str(argument).split(" ", 1)))
            case "STACK_GLOBAL":
                push(_global(*pop(2)))
            case "BINPERSID" | "PERSID":
                references.append(Persistent(argument or stack.pop()))
                push(references[-1])
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":
                push(OldText(str(argument)))
            case "EMPTY_LIST" | "EMPTY_DICT" | "EMPTY_SET":
                push(Call(_CONTAINERS[opcode.name.removeprefix("EMPTY_")]))
            case "LIST" | "FROZENSET":
                push(Call(_CONTAINERS[opcode.name], items=pop_to_mark()))
            case "DICT":
                push(Call(_CONTAINERS["DICT"], pairs=pop_to_mark()))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                added = pop(1) if opcode.name == "APPEND" else pop_to_mark()
                stack[-1].items.extend(added)
            case "SETITEM" | "SETITEMS":
                added = pop(2) if opcode.name == "SETITEM" else pop_to_mark()
                stack[-1].pairs.extend(added)
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "POP" if stack:
                stack.pop()
            case "POP" | "POP_MARK":
                pop_to_mark()
            case "DUP":
                push(stack[-1])
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name:
                raise Unsupported(f"is a pickle that uses {name}, which needs data from outside the file")
    return ParsedPickle(stack.pop(), references, operations)


def _global(module: str, name: str) -> Global:
    if not isinstance(module, str) or not isinstance(name, str):
        raise Malformed("its pickle names a class by something other than text")
    if module.endswith("joblib.numpy_pickle"):  # What follows is no longer a pickle, and would look like damage.
        raise Unsupported("was written by joblib, which tensorkeep does not read. Save it again with pickle")
    module = _MODULE_ALIASES.get(module, module).replace("numpy.core.", "numpy._core.")
    return Global(f"{module}.{name}")


def name_of(node: Any) -> str:
    """Return the name of what a node calls, or "" if it is no call."""
    if not isinstance(node, Call):
        return ""
    function = node.function
    # Old streams refer to a class by a tuple that also holds its source code.
    if isinstance(function, Persistent) and isinstance(function.key, tuple):
        function = next((item for item in function.key if isinstance(item, Global)), None)
    return function.name if isinstance(function, Global) else "call"


def paired(keys_and_values: list[Any]) -> list[Any]:
    return list(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))


def raw_entries(node: Any) -> dict[str, Any]:
    """Return the entries of a pickled dict whose keys are strings. Their values are still nodes."""
    if not isinstance(node, Call):
        return {}
    pairs = paired(node.pairs)
    if name_of(node) == "collections.OrderedDict" and node.arguments:
        # Python 2 passes the entries as a list of pairs, each of which is a list or a tuple.
        for pair in getattr(node.arguments[0], "items", ()):
            pairs.append(pair.items if isinstance(pair, Call) else pair)
    return {key: value for key, value in pairs if isinstance(key, str)}


def paths_of(root: Any) -> dict[int, str]:
    """For each node, by its id, the first keys and attributes that lead to it. This is for messages."""
    paths: dict[int, str] = {}
    waiting = collections.deque([(root, "")])
    while waiting:
        node, path = waiting.popleft()
        if id(node) in paths or not isinstance(node, (Call, tuple, Persistent)):
            continue
        paths[id(node)] = path
        if isinstance(node, tuple):
            waiting.extend((item, path) for item in node)
        elif isinstance(node, Call):
            waiting.extend((item, path) for item in (node.arguments, node.state, *node.items))
            waiting.extend((item, _longer_path(path, key)) for key, item in paired(node.pairs))
    return paths


def _longer_path(path: str, key: Any) -> str:
    if not isinstance(key, (str, int)) or key in ("_modules", "_parameters", "_buffers"):
        return path
    return f"{path}.{key}".lstrip(".")[:200]
