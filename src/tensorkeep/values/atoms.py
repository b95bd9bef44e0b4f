"""Small values that JSON cannot hold, as exact text. Torch is imported only to read one of torch's values."""

import base64
import contextlib
import datetime as dt
import math
import pathlib
import struct
import zoneinfo
from collections.abc import Callable
from decimal import Decimal
from functools import cache, partial
from typing import Any

import numpy as np

from tensorkeep.errors import UnsupportedValueError
from tensorkeep.format.tree import Text

_PATHS = ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")


def float_text(value: float) -> str:
    """A NaN other than the usual one is written as its bits, so that it comes back the same."""
    bits = struct.pack(">d", value).hex()
    return f"nan:{bits}" if math.isnan(value) and bits != "7ff8000000000000" else repr(value)


def _parse_float(text: str) -> float:
    if text.startswith("nan:"):
        bits = bytes.fromhex(text.removeprefix("nan:"))
        return float(struct.unpack(">d", bits)[0])
    return float(text)


def _bytes_text(value: bytes | bytearray) -> str:
    return base64.b64encode(value).decode()


def _escape(value: str) -> str:
    """File names may hold lone surrogates, which UTF-8 cannot."""
    return value.replace("\\", "\\\\").encode("utf-8", "backslashreplace").decode()


def _unescape(text: str) -> str:
    return text.encode("latin-1", "backslashreplace").decode("unicode_escape")


def _clock_text(value: dt.datetime | dt.time) -> str:
    zone = value.tzinfo
    if isinstance(zone, zoneinfo.ZoneInfo) and zone.key:
        return f"{value.replace(tzinfo=None).isoformat()} {value.fold} {zone.key}"
    if zone is not None and not isinstance(zone, dt.timezone):
        raise UnsupportedValueError(f"its time zone is a {type(zone).__name__}. Use zoneinfo or datetime.timezone")
    return f"{value.isoformat()} {value.fold}"


def _parse_clock(cls: type[dt.datetime] | type[dt.time], text: str) -> dt.datetime | dt.time:
    stamp, fold, *key = text.split(" ", 2)
    value = cls.fromisoformat(stamp).replace(fold=int(fold))
    return value.replace(tzinfo=zoneinfo.ZoneInfo(key[0])) if key else value


def _parse_path(name: str, text: str) -> pathlib.PurePath:
    if not name.startswith("Pure") and name != type(pathlib.Path()).__name__:
        name = f"Pure{name}"  # Another system's path can exist here only as a pure path.
    path: pathlib.PurePath = getattr(pathlib, name)(_unescape(text))
    return path


def numpy_scalar_text(value: np.generic) -> Text:
    return Text("numpy", f"{value.dtype.str} {value.tobytes().hex()}")


def _parse_numpy_scalar(text: str) -> Any:
    name, data = text.split(" ")
    dtype = np.dtype(name)
    return np.frombuffer(bytes.fromhex(data), dtype, 1)[0] if dtype.itemsize else dtype.type()


def _torch() -> Any:
    import torch

    return torch


@cache
def torch_dtype(name: str) -> Any:
    dtype = vars(_torch()).get(name)
    if not isinstance(dtype, _torch().dtype):
        raise UnsupportedValueError(f"torch {_torch().__version__} has no dtype {name!r}. Upgrade torch")
    return dtype


def _parse_uninitialized(text: str) -> Any:
    nn = _torch().nn
    return nn.UninitializedParameter() if text == "parameter" else nn.UninitializedBuffer()


WRITERS: dict[type, tuple[str, Callable[[Any], str]]] = {
    int: ("int", hex),
    float: ("float", float_text),
    complex: ("complex", lambda value: f"{float_text(value.real)} {float_text(value.imag)}"),
    str: ("str", _escape),
    bytes: ("bytes", _bytes_text),
    bytearray: ("bytearray", _bytes_text),
    Decimal: ("Decimal", str),
    range: ("range", lambda value: f"{value.start} {value.stop} {value.step}"),
    dt.date: ("date", dt.date.isoformat),
    dt.time: ("time", _clock_text),
    dt.datetime: ("datetime", _clock_text),
    dt.timedelta: ("timedelta", lambda value: f"{value.days} {value.seconds} {value.microseconds}"),
    **{getattr(pathlib, name): (name, lambda path: _escape(str(path))) for name in _PATHS},
}

READERS: dict[str, Callable[[str], Any]] = {
    "int": lambda text: int(text, 16),
    "float": _parse_float,
    "complex": lambda text: complex(*map(_parse_float, text.split(" "))),
    "str": _unescape,
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "Decimal": Decimal,
    "range": lambda text: range(*map(int, text.split(" "))),
    "date": dt.date.fromisoformat,
    "time": lambda text: _parse_clock(dt.time, text),
    "datetime": lambda text: _parse_clock(dt.datetime, text),
    "timedelta": lambda text: dt.timedelta(*map(int, text.split(" "))),
    **{name: partial(_parse_path, name) for name in _PATHS},
    "numpy": _parse_numpy_scalar,
    "numpy.dtype": np.dtype,
    "torch.dtype": torch_dtype,
    "torch.device": lambda text: _torch().device(text),
    "torch.version": lambda text: _torch().torch_version.TorchVersion(text),
    "uninitialized": _parse_uninitialized,
}


def readable(node: Text) -> str:
    """The value as it is shown to people. This does not import torch."""
    if node.kind in ("int", "numpy", "bytes", "range", "timedelta", "complex") and len(node.text) < 1000:
        with contextlib.suppress(ValueError, TypeError, ArithmeticError):
            return str(READERS[node.kind](node.text))
    return node.text if node.kind == "float" else f"{node.kind} {node.text}"
