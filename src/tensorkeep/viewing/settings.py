"""A run's config as flat settings, to compare with those of other runs."""

import contextlib
from collections.abc import Sequence

from tensorkeep.format.tree import Entries, Items, Node, Text, children
from tensorkeep.values.compare import inline, is_scalar
from tensorkeep.values.secrets import redacted

Settings = dict[str, object]
"""By dotted name, such as `optimizer.lr`."""

_AS_WRITTEN = ("Path", "str", "Decimal", "date", "time", "dtype", "device", "version")
"""A `Text` node whose kind ends in one of these is shown as it is stored."""


def flat_settings(config: Node) -> Settings:
    return _flattened(redacted(config), "")


def _flattened(node: Node, prefix: str) -> Settings:
    settings: Settings = {}
    for name, child in children(node):
        if _is_group(child):
            settings |= _flattened(child, f"{prefix}{name}.")
        else:
            settings[prefix + name] = _value(child)
    return settings


def differing_names(configs: Sequence[Settings]) -> list[str]:
    """The settings that some of the configs lack, or have another value for. Empty configs are not compared."""
    configs = [config for config in configs if config]
    names = dict.fromkeys(name for config in configs for name in config)
    # By their text, so that NaN equals NaN, and 1 differs from True.
    return [name for name in names if len({repr(config.get(name, ...)) for config in configs}) > 1]


def _is_group(node: Node) -> bool:
    if isinstance(node, Items):
        return not all(map(is_scalar, node.items))
    return isinstance(node, Entries) and bool(node.keys) and node.kind != "enum" and node.keys != ["repr"]


def _value(node: Node) -> object:
    if isinstance(node, Items):
        return [_value(item) for item in node.items]
    if isinstance(node, Entries) and node.values:  # This is an enum's name, or an object's repr.
        return _value(node.values[0])
    if isinstance(node, Text):
        return _text_value(node)
    return node if is_scalar(node) else inline(node)


def _text_value(node: Text) -> object:
    if node.kind.endswith(_AS_WRITTEN):
        return node.text
    text = node.text if node.kind == "float" else str(inline(node))
    if node.kind in ("float", "int", "numpy"):  # Rates from `np.logspace` must sort as numbers.
        for number in (int, float):
            with contextlib.suppress(ValueError):
                return number(text)
    return text
