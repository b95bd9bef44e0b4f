"""Parse a pickle into inert nodes. Nothing is looked up, called or even hashed here."""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple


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
    references: list[Persistent]
    operations: int


_LITERALS = {
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE", "UNICODE",
    "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8",
}  # fmt: skip
_CONTAINERS = {name: Global(f"builtins.{name.lower()}") for name in ("LIST", "DICT", "SET", "FROZENSET")}
_MODULE_ALIASES = {"__builtin__": "builtins", "copy_reg": "copyreg", "pathlib._local": "pathlib"}


def parse(file: IO[bytes]) -> ParsedPickle:
    """Parse the next pickle in the file."""
    stack: list[Any] = []
    marks: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    references: list[Persistent] = []
    operations = 0

    def pop_to_mark() -> list[Any]:
        nonlocal stack
        taken, stack = stack, marks.pop()
        return taken

    def pop(number: int) -> list[Any]:
        return [stack.pop() for _ in range(number)][::-1]

    def push(node: Any) -> None:
        stack.append(node)

    for opcode, argument, _ in pickletools.genops(file):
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
                raise ValueError(f"its pickle uses {name}, which needs data from outside the file")
    return ParsedPickle(stack.pop(), references, operations)


def _global(module: str, name: str) -> Global:
    if not isinstance(module, str) or not isinstance(name, str):
        raise TypeError("its pickle names a class by something other than text")
    module = _MODULE_ALIASES.get(module, module).replace("numpy.core.", "numpy._core.")
    return Global(f"{module}.{name}")
