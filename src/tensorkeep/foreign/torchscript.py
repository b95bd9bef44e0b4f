"""What a TorchScript archive has beyond a torch.save file: its code, which is searched as text, and its constants."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tensorkeep.foreign.archive import Archive
from tensorkeep.foreign.lazy import Composite, Lazy, detached
from tensorkeep.foreign.modules import ScriptClasses
from tensorkeep.values.classes import Opaque

_MODULE_CLASS = re.compile(r"^class (\w+)\(Module\):\n((?:  __(?:parameters|buffers)__ = \[.*\]\n)+)", re.MULTILINE)


class Code(NamedTuple):
    """What the source code in an archive says of its modules. It has no classes if the archive has no code."""

    classes: ScriptClasses
    is_frozen: bool


def read_code(archive: Archive, folder: str) -> Code:
    classes = {}
    can_train = False
    for name in archive.names:
        if name.startswith(folder + "code/") and name.endswith(".py"):
            module = name.removeprefix(folder + "code/").removesuffix(".py").replace("/", ".")
            text = archive.read(name).decode()
            for cls, listed in _MODULE_CLASS.findall(text):
                classes[f"{module}.{cls}"] = re.findall(r'"([^"]*)"', listed)
            can_train |= "\n  training : bool\n" in text  # Freezing removes this attribute from every module.
    return Code(classes, is_frozen=not can_train)


def named_constants(constants: tuple[Any, ...]) -> dict[str, Any]:
    """Name the tensors as the code does. Those inside one constant, such as a packed layer, are numbered."""
    named = {}
    for position, constant in enumerate(constants):
        for inner, tensor in enumerate(_tensors_in(constant)):
            suffix = "" if tensor is constant else f".{inner}"
            named[f"CONSTANTS.c{position}{suffix}"] = detached(tensor)
    return named


def _tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, (Lazy, Composite, torch.Tensor)):
        yield value
    elif isinstance(value, Opaque):
        yield from _tensors_in(value.fields)
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
