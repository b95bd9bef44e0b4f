"""A config as it is stored: small, without secrets, and never a reason for a save to fail."""

from typing import Any

import numpy as np
import torch

from tensorkeep.blocks.tree import Entries, Node
from tensorkeep.errors import ConfigChanged, UnsupportedValueError, bullet_lines
from tensorkeep.values.classes import class_name
from tensorkeep.values.compare import changed_values
from tensorkeep.values.config import Config
from tensorkeep.values.encode import Encoder
from tensorkeep.values.secrets import REDACTED, is_secret_name, redact_arguments, redact_text

_MOST_NUMBERS = 4096


def config_node(config: Any) -> Node:
    return None if config is None else _ConfigEncoder().encode(Config(config))


class _ConfigEncoder(Encoder):
    """Makes no arrays, so a config needs no blocks."""

    def encode(self, value: Any) -> Node:
        name = next((step for step in reversed(self.path) if isinstance(step, str)), "")
        if isinstance(value, (str, bytes)):
            hidden = value and "<key>" not in self.path[-1:] and _is_secret_path(self.path)
            value = REDACTED if hidden else redact_text(value) if type(value) is str else value
        elif type(value) is int and "pass" in name.lower() and is_secret_name(name):
            value = REDACTED
        if isinstance(value, (torch.Tensor, np.ndarray)):
            value = (
                value.tolist() if np.prod(value.shape) <= _MOST_NUMBERS else f"<array of shape {tuple(value.shape)}>"
            )
        if isinstance(value, (bytes, bytearray)) and len(value) > _MOST_NUMBERS:
            value = f"<{len(value)} bytes>"
        if type(value) is tuple and all(type(item) is str for item in value):
            value = tuple(redact_arguments(value))
        depth, active = len(self.path), set(self.active)
        try:
            return super().encode(value)
        except UnsupportedValueError:
            del self.path[depth:]
            self.active = active
            return _described(value)

    def sequence(self, value: Any) -> Node:
        if value and all(type(item) is str for item in value):
            value = type(value)(redact_arguments(list(value)))
        return self.items(type(value).__name__, value)


def _is_secret_path(path: list[object]) -> bool:
    """A group such as `token` may hold a whole model's settings, but one called `secrets` holds nothing else."""
    names = list(map(str, path))
    return any(map(is_secret_name, names[-2:])) or any(name.lower() in ("secrets", "credentials") for name in names)


def _described(value: Any) -> Entries:
    if callable(value) and hasattr(value, "__qualname__"):
        return Entries("reference", [], [], class_name(value))
    text = redact_text(repr(value)[:500])
    shown = [] if " at 0x" in text else [text]  # an address would differ at every start
    return Entries("object", ["repr"] * len(shown), list(shown), class_name(type(value)))


def config_change(saved: Node, live: Node, place: str) -> list[Warning]:
    if saved is None or live is None or not (changed := changed_values(saved, live)):
        return []
    lines = [
        f"{'.'.join(path)}: saved {old or 'nothing'}, now {new or 'nothing'}" for path, (old, new) in changed.items()
    ]
    return [
        ConfigChanged(
            f"The config differs from that of {place}:{bullet_lines(lines, 30)}\nWhere a tracked object holds the "
            "setting, as an optimizer does its learning rate, the saved value is in force."
        )
    ]
