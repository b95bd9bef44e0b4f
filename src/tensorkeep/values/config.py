"""`Config`: settings with attribute access."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import types
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from tensorkeep.errors import CheckpointError, NotFoundError, UnsupportedValueError
from tensorkeep.format.tree import Entries, Items, Node, Text
from tensorkeep.storage.locations import Location, open_parent, write_small_file
from tensorkeep.values.config_libraries import as_written, from_omegaconf, model_fields
from tensorkeep.values.secrets import redacted, redacted_text

_MOST_PRINTED_LEVELS = 12


class Config(MutableMapping[str, Any]):
    """A mutable mapping of settings, which are also its attributes. Nested settings become `Config`s too.

    A setting hides a method of the same name, such as `items`. `Config.to_dict(config)` always works.

    Args:
        values: A mapping, a `Namespace`, a dataclass, or an object of OmegaConf, pydantic, attrs or `ml_collections`.
        **more: Further settings, which override those in `values`.

    Example:
        config = tensorkeep.Config({"optimizer": {"lr": 1e-3}}, seed=0)
        config.optimizer.lr = 3e-4
    """

    def __init__(self, values: Any = None, /, **more: Any) -> None:
        settings = {} if values is None else as_mapping(_without_models(values))
        if settings is None:
            raise TypeError(
                "A config is a dict, a Namespace, a dataclass, or an object of pydantic, attrs, OmegaConf or "
                f"ml_collections, not a {type(values).__name__}. Pass its settings as a dict."
            )
        for name, value in {**settings, **more}.items():
            self[name] = value

    # The settings are the instance's attributes, so one called `items` or `values` is read as itself.
    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A setting's name is a string, not {name!r}.")
        vars(self)[name] = _nested(value)

    def __delitem__(self, name: str) -> None:
        del vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The config has no setting {name!r}. It has: {', '.join(self) or 'none'}.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and vars(self) == as_mapping(other)

    def __repr__(self) -> str:
        """Without secrets, since configs get printed into logs."""
        return _repr_of(redacted(_printed_form(self)))

    def to_dict(self) -> dict[str, Any]:
        """The settings as plain nested dicts.

        Example:
            optimizer = torch.optim.AdamW(model.parameters(), **config.optimizer.to_dict())
        """
        return {name: Config.to_dict(item) if isinstance(item, Config) else item for name, item in vars(self).items()}

    def to_json(self, path: Location) -> None:
        """Write the settings to a JSON file, atomically. Tuples become lists, paths strings, and nothing is redacted.

        Args:
            path: The file.

        Example:
            config.to_json("config.json")
        """
        try:
            text = json.dumps(vars(self), indent=2, ensure_ascii=False, default=_for_json)
        except TypeError as error:
            raise UnsupportedValueError(
                f"Cannot write {os.fspath(path)}: {error}. Use tensorkeep.save for it."
            ) from None
        write_small_file(path, text.encode() + b"\n")

    @classmethod
    def from_json(cls, path: Location) -> Config:
        """Read the settings from a file that holds a JSON object.

        Args:
            path: The file.

        Example:
            config = tensorkeep.Config.from_json("config.json")
        """
        storage, name = open_parent(path)
        try:
            return cls(read_json_object(storage.read(name), os.fspath(path)))
        except FileNotFoundError:
            raise NotFoundError(f"{os.fspath(path)} does not exist.") from None


def read_json_object(data: bytes, place: str) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{place} is not valid JSON: {error}. Correct it, and save it as UTF-8.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{place} holds a JSON {type(value).__name__}, where an object, {{...}}, is expected.")
    return value


def as_mapping(value: Any) -> dict[Any, Any] | None:
    """The settings in a mapping, a namespace, a dataclass or an OmegaConf container. None for any other value."""
    value = from_omegaconf(value, live=True)
    if isinstance(value, (Config, argparse.Namespace, types.SimpleNamespace)):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return dict(value) if isinstance(value, Mapping) else None


def config_to_store(values: Any) -> Config:
    """Like `Config(values)`, but without what OmegaConf would take from the environment."""

    def unresolved(value: Any) -> Any:
        value = from_omegaconf(value)
        settings = as_mapping(value)
        if settings is None or not all(isinstance(name, str) for name in settings):
            return value
        return {name: unresolved(item) for name, item in settings.items()}

    return Config(unresolved(_without_models(values)))


def _printed_form(value: Any, depth: int = 0) -> Node:
    """The value as a tree in which secrets can be found. What is no text, number or plain container is its `repr`."""
    if depth < _MOST_PRINTED_LEVELS and (isinstance(value, Config) or type(value) is dict):
        kind, entries = ("dict", value) if type(value) is dict else ("Config", vars(value))
        keys = [_printed_form(key, depth + 1) for key in entries]
        return Entries(kind, keys, [_printed_form(item, depth + 1) for item in entries.values()])
    if depth < _MOST_PRINTED_LEVELS and type(value) in (list, tuple):
        return Items(type(value).__name__, [_printed_form(item, depth + 1) for item in value])
    if type(value) in (str, int):
        return as_written(value)  # type: ignore[no-any-return]
    return Text("str" if type(value) is bytes else "repr", redacted_text(repr(value)))


def _repr_of(node: Node) -> str:
    if isinstance(node, Items):
        items = ", ".join(map(_repr_of, node.items))
        return f"[{items}]" if node.kind == "list" else f"({items}{',' if len(node.items) == 1 else ''})"
    if not isinstance(node, Entries):
        return node.text if isinstance(node, Text) else repr(node)
    pairs = zip(node.keys, map(_repr_of, node.values), strict=True)
    if node.kind == "dict":
        return "{" + ", ".join(f"{_repr_of(key)}: {item}" for key, item in pairs) + "}"
    settings = [f"{name}={item}" for name, item in pairs]
    line = f"Config({', '.join(settings)})"
    if len(line) <= 80:
        return line
    indented = ["    " + setting.replace("\n", "\n    ") + ",\n" for setting in settings]
    return f"Config(\n{''.join(indented)})"


def _without_models(value: Any) -> Any:
    """Turn a model, and the models among its fields, into dicts. One inside a dict is kept, with its methods."""
    fields = model_fields(value)
    return value if fields is None else {name: _without_models(field) for name, field in fields.items()}


def _nested(value: Any) -> Any:
    settings = as_mapping(value)
    if settings is None:
        return from_omegaconf(value, live=True)
    return Config(settings) if all(isinstance(name, str) for name in settings) else settings


def _for_json(value: Any) -> Any:
    settings = as_mapping(_without_models(value))
    if settings is not None:
        return settings
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON cannot hold the setting {redacted_text(repr(value))}")
