"""A config as it is stored: small, without secrets, and never a reason for a save to fail."""

from typing import Any

import numpy as np
import torch

from tensorkeep.errors import ConfigChanged, UnsupportedValueError
from tensorkeep.format.tree import Entries, Node
from tensorkeep.messages import bullet_lines
from tensorkeep.values.classes import class_name, describe_class, reference_node
from tensorkeep.values.compare import changed_values
from tensorkeep.values.config import Config
from tensorkeep.values.config_models import is_secret_value, model_fields
from tensorkeep.values.encode import Encoder
from tensorkeep.values.secrets import REDACTED, is_secret_name, redact_arguments, redact_text

_MOST_NUMBERS = 4096
_ARRAY_PLACEHOLDER = "<array of shape"


def config_node(config: Any) -> Node:
    return None if config is None else _ConfigEncoder().encode(Config(config))


def is_left_out(text: str) -> bool:
    """Whether a stored setting is a placeholder for a large array, or has one in place of a secret."""
    return REDACTED in text or text.startswith(_ARRAY_PLACEHOLDER)


class _ConfigEncoder(Encoder):
    """Makes no arrays, so a config needs no blocks. A value that cannot be stored is described instead."""

    def encode(self, value: Any) -> Node:
        value = _without_arrays(_without_secrets(value, self.path))
        if type(value) is tuple and all(type(item) is str for item in value):
            value = tuple(redact_arguments(value))
        depth, active = len(self.path), set(self.active)
        try:
            return super().encode(value)
        except UnsupportedValueError:
            del self.path[depth:]
            self.active = active
            return _described(value)

    def instance(self, value: Any) -> Node:
        fields = None if describe_class(type(value)) else model_fields(value)
        if fields is None:
            return super().instance(value)
        return self.entries("Config" if all(type(name) is str for name in fields) else "dict", fields)

    def sequence(self, value: Any) -> Node:
        if value and all(type(item) is str for item in value):
            value = type(value)(redact_arguments(list(value)))
        return self.items(type(value).__name__, value)


def _without_secrets(value: Any, path: list[object]) -> Any:
    if is_secret_value(value):
        return REDACTED
    if isinstance(value, (str, bytes)):
        is_key = "<key>" in path[-1:]
        if value and not is_key and _is_secret_path(path):
            return REDACTED
        return redact_text(value) if type(value) is str else value
    if type(value) is int:
        # A number is taken for a secret only if it is a password. Under a name such as `token` it is an ID.
        name = next((step for step in reversed(path) if isinstance(step, str)), "")
        if "pass" in name.lower() and is_secret_name(name):
            return REDACTED
    return value


def _without_arrays(value: Any) -> Any:
    """A small array becomes a list. A large array or byte string becomes a placeholder."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        if np.prod(value.shape) > _MOST_NUMBERS:
            return f"{_ARRAY_PLACEHOLDER} {tuple(value.shape)}>"
        value = value.tolist()
    if isinstance(value, (bytes, bytearray)) and len(value) > _MOST_NUMBERS:
        return f"<{len(value)} bytes>"
    return value


def _is_secret_path(path: list[object]) -> bool:
    """A group such as `token` may hold a whole model's settings, but one called `secrets` holds nothing else."""
    names = list(map(str, path))
    return any(map(is_secret_name, names[-2:])) or any(name.lower() in ("secrets", "credentials") for name in names)


def _described(value: Any) -> Entries:
    """What is stored of a setting that cannot be: its name if it is code, and otherwise its class and its `repr`."""
    if callable(value) and hasattr(value, "__qualname__"):
        return reference_node(value)
    text = redact_text(repr(value)[:500])
    if " at 0x" in text:  # An address would differ at every start.
        return Entries("object", [], [], class_name(type(value)))
    return Entries("object", ["repr"], [text], class_name(type(value)))


def config_change(saved: Node, live: Node, place: str, consequence: str = "") -> list[Warning]:
    """The warning to give if the live config differs from the saved one, in a list that is otherwise empty."""
    changed = {} if saved is None or live is None else changed_values(saved, live)
    if not changed:
        return []
    lines = [
        f"{'.'.join(path)}: saved {old or 'nothing'}, now {new or 'nothing'}" for path, (old, new) in changed.items()
    ]
    return [
        ConfigChanged(
            f"The config differs from that of {place}:{bullet_lines(lines, 30)}\nWhere a tracked object holds the "
            f"setting, as an optimizer does its learning rate, the saved value is in force. {consequence}".rstrip()
        )
    ]
