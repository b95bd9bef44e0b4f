"""A config as it is stored: small, without secrets, and never a reason for a save to fail."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tensorkeep.errors import ConfigChanged, UnsupportedValueError
from tensorkeep.format.tree import Entries, KeyPath, Node
from tensorkeep.messages import bullet_lines
from tensorkeep.values.classes import class_name, describe_class, reference_node
from tensorkeep.values.compare import changed_values
from tensorkeep.values.config import config_to_store
from tensorkeep.values.config_libraries import as_written, is_secret_value, is_unresolved, model_fields
from tensorkeep.values.encode import Encoder
from tensorkeep.values.secrets import REDACTED, redacted, redacted_text

_MOST_NUMBERS = 4096
_ARRAY_PLACEHOLDER = "<array of shape"


def config_node(config: Any) -> Node:
    return None if config is None else redacted(_ConfigEncoder().encode(config_to_store(config)))


def is_left_out(text: str) -> bool:
    """Whether a stored setting is a placeholder for a large array, a secret or an environment variable."""
    return REDACTED in text or is_unresolved(text) or text.startswith(_ARRAY_PLACEHOLDER)


class _ConfigEncoder(Encoder):
    """Makes no arrays, so a config needs no blocks. A value that cannot be stored is described instead."""

    def encode(self, value: Any) -> Node:
        value = REDACTED if is_secret_value(value) else _without_arrays(as_written(value))
        depth, active = len(self.path), set(self.active)
        try:
            return super().encode(value)
        except UnsupportedValueError:
            del self.path[depth:]
            self.active = active
            return self._described(value)

    def instance(self, value: Any) -> Node:
        fields = None if describe_class(type(value)) else model_fields(value)
        if fields is None:
            return super().instance(value)
        return self.entries("Config" if all(type(name) is str for name in fields) else "dict", fields)

    def sequence(self, value: Any) -> Node:
        return self.items(type(value).__name__, value)

    def _described(self, value: Any) -> Entries:
        """What is stored of a setting that cannot be: its name if it is code, or else its class and its `repr`."""
        if callable(value) and hasattr(value, "__qualname__"):
            return reference_node(value)
        text = redacted_text(repr(value))[:500]
        if " at 0x" in text:  # An address would differ at every start.
            return Entries("object", [], [], class_name(type(value)))
        return Entries("object", ["repr"], [super().encode(text)], class_name(type(value)))


def _without_arrays(value: Any) -> Any:
    """A small array becomes a list. A large array or byte string becomes a placeholder."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        if np.prod(value.shape) > _MOST_NUMBERS:
            return f"{_ARRAY_PLACEHOLDER} {tuple(value.shape)}>"
        value = value.tolist()
    if isinstance(value, (bytes, bytearray)) and len(value) > _MOST_NUMBERS:
        return f"<{len(value)} bytes>"
    return value


def config_changes(saved: Node, live: Node) -> list[str]:
    """A line for each setting in which the live config differs from the saved one."""
    changed = {} if saved is None or live is None else _known_changes(saved, live)
    return [
        f"{'.'.join(path)}: saved {old or 'nothing'}, now {new or 'nothing'}" for path, (old, new) in changed.items()
    ]


def changes_warning(lines: Sequence[str], place: str, consequence: str) -> list[Warning]:
    """The one warning for all of a restart's changes, in a list that is empty if there are none."""
    message = f"The settings differ from those of {place}:{bullet_lines(lines, 30)}\n{consequence}"
    return [ConfigChanged(message)] if lines else []


def _known_changes(saved: Node, live: Node) -> dict[KeyPath, tuple[str | None, str | None]]:
    """What is left out of one config need not be left out of the other: that depends on the release and the machine."""
    changed = changed_values(redacted(saved), live)
    unresolved = {
        path for path, (old, new) in changed.items() if is_unresolved(new or "") and not is_unresolved(old or "")
    }
    return {
        path: (old, new)
        for path, (old, new) in changed.items()
        if not any(path[:length] in unresolved for length in range(len(path) + 1))
        and not (old and new and (_may_stand_for(old, new) or _may_stand_for(new, old)))
    }


def _may_stand_for(hidden: str, other: str) -> bool:
    """Whether the two are equal but for what is redacted in the first, and not in the second."""
    if hidden.count(REDACTED) <= other.count(REDACTED) or other == "None":
        return False
    hidden, other = (re.sub(r"""["'\\]""", "", text) for text in (hidden, other))  # Quoting depends on the content.
    first, *middle, last = hidden.split(REDACTED)
    position = len(first)
    for piece in middle:
        position = other.find(piece, position)
        if position < 0:
            return False
        position += len(piece)
    return other.startswith(first) and other.endswith(last, position)
