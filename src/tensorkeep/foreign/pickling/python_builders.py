"""Builders for the types of Python's standard library that a pickle may name."""

import argparse
import collections
import datetime
import functools
import pathlib
import types
from collections.abc import Callable
from typing import Any

from tensorkeep.foreign.pickling.parse import EvaluatedCall, OldText
from tensorkeep.values.classes import Opaque
from tensorkeep.values.containers import DEFAULT_FACTORIES


def as_bytes(value: Any) -> bytes:
    if isinstance(value, OldText):
        return value.raw
    if not isinstance(value, (bytes, bytearray)):
        raise TypeError(f"a {type(value).__name__} stands where bytes should")
    return bytes(value)


def _bytes(*arguments: Any) -> bytes:
    if not arguments:
        return b""
    if len(arguments) == 2:  # Protocol 2 has no bytes, so it stores them as text and the name of an encoding.
        text: str = arguments[0]
        return text.encode("latin-1")
    return as_bytes(arguments[0])


def _entries(call: EvaluatedCall) -> dict[Any, Any]:
    initial = call.arguments[0] if call.arguments else ()
    return dict(initial) | dict(call.pairs)


def _items(call: EvaluatedCall) -> list[Any]:
    initial = call.arguments[0] if call.arguments else ()
    return [*initial, *call.items]


def _with_attributes(value: Any, call: EvaluatedCall) -> Any:
    vars(value).update(call.state or {})
    return value


def _default_dict(call: EvaluatedCall) -> Any:
    factory_name = None
    if call.arguments and call.arguments[0]:
        factory_name = call.arguments[0].name.rpartition(".")[2]
    return collections.defaultdict(DEFAULT_FACTORIES.get(factory_name), call.pairs)


def _date_or_time(cls: Any, packed: Any, *zone: Any) -> Any:
    if zone and isinstance(zone[0], Opaque):
        return Opaque(f"datetime.{cls.__name__}", {"naive": cls(as_bytes(packed)), "tzinfo": zone[0]})
    # The constructor does not validate the packed form. Going through text does.
    unchecked = cls(as_bytes(packed), *zone)
    return cls.fromisoformat(unchecked.isoformat())


def _path_class(pure: type[pathlib.PurePath]) -> type[pathlib.PurePath]:
    """A concrete path can only be made on its own operating system. Elsewhere it becomes a pure path."""
    return pathlib.Path if isinstance(pathlib.Path(), pure) else pure


FROM_ARGUMENTS: dict[str, Callable[..., Any]] = {
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda *arguments: bytearray(_bytes(*arguments)),
    "_codecs.encode": _bytes,
    "builtins.complex": complex,
    "builtins.range": range,
    "builtins.xrange": range,
    "builtins.slice": slice,
    "datetime.date": functools.partial(_date_or_time, datetime.date),
    "datetime.time": functools.partial(_date_or_time, datetime.time),
    "datetime.datetime": functools.partial(_date_or_time, datetime.datetime),
    "datetime.timedelta": datetime.timedelta,
    "datetime.timezone": datetime.timezone,
    "pathlib.PurePosixPath": pathlib.PurePosixPath,
    "pathlib.PureWindowsPath": pathlib.PureWindowsPath,
    "pathlib.PosixPath": _path_class(pathlib.PurePosixPath),
    "pathlib.WindowsPath": _path_class(pathlib.PureWindowsPath),
}

FROM_CALL: dict[str, Callable[[EvaluatedCall], Any]] = {
    "builtins.dict": _entries,
    "builtins.list": _items,
    "builtins.set": lambda call: set(_items(call)),
    "builtins.frozenset": lambda call: frozenset(_items(call)),
    "collections.OrderedDict": lambda call: _with_attributes(collections.OrderedDict(_entries(call)), call),
    "collections.Counter": lambda call: collections.Counter(_entries(call)),
    "collections.defaultdict": _default_dict,
    "collections.deque": lambda call: collections.deque(_items(call), *call.arguments[1:]),
    "argparse.Namespace": lambda call: _with_attributes(argparse.Namespace(), call),
    "types.SimpleNamespace": lambda call: _with_attributes(types.SimpleNamespace(), call),
}
