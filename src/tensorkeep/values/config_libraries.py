"""Settings in other libraries' classes. None is imported: if a value is theirs, the program has done that already.

An OmegaConf container is resolved, but what it takes from the environment is never stored. The classes of pydantic,
attrs and `ml_collections` are here called models.
"""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any

_REFERENCE = re.compile(r"\$\{(\.*)(?:([\w.-]+)\.)?([\w-]+)\}")
_RESOLVER = re.compile(r"\$\{[\w.]{1,100}:")

_watching = threading.RLock()
_handed_out: dict[int, tuple[str, str]] = {}
"""By its id, each text from the environment that a live `Config` was given, and the interpolation that it came from."""


def from_omegaconf(value: Any, *, live: bool = False) -> Any:
    """Plain dicts and lists. What depends on the environment stays an interpolation, unless the result is `live`."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None or not omegaconf.OmegaConf.is_config(value):
        return value
    try:
        with _reads_of_environment() as reads:
            resolved = omegaconf.OmegaConf.to_container(value, resolve=True)
    except omegaconf.errors.OmegaConfBaseException:
        # An interpolation may need a resolver that only Hydra's process has. Then all are kept as they are written.
        return omegaconf.OmegaConf.to_container(value)
    if not reads:
        return resolved
    stored = _without_environment(value)
    if not live:
        return stored
    _note_origins(resolved, stored)
    return resolved


def as_written(value: Any) -> Any:
    """For a text that a live `Config` has from the environment, its interpolation. Any other value stays as it is."""
    return _handed_out[id(value)][1] if id(value) in _handed_out else value


def is_unresolved(text: str) -> bool:
    return _RESOLVER.search(text) is not None


@contextlib.contextmanager
def _reads_of_environment() -> Iterator[list[None]]:
    """Any resolver may read the environment, not only `oc.env`. Every value that is read passes `decodevalue`."""
    reads: list[None] = []
    thread = threading.get_ident()
    with _watching:
        decode = os.environ.decodevalue

        def note(value: str) -> str:
            if threading.get_ident() == thread:
                reads.append(None)
            return decode(value)

        os.environ.decodevalue = note
        try:
            yield reads
        finally:
            os.environ.decodevalue = decode


def _without_environment(container: Any) -> Any:
    written = sys.modules["omegaconf"].OmegaConf.to_container(container)
    if isinstance(written, dict):
        return {key: _setting(container, key, item) for key, item in written.items()}
    return written and type(written)(_setting(container, key, item) for key, item in enumerate(written))


def _setting(container: Any, key: Any, written: Any) -> Any:
    omegaconf = sys.modules["omegaconf"]
    try:
        with _reads_of_environment() as reads:
            value = container[key]
    except omegaconf.errors.OmegaConfBaseException:  # It is a value that is still to be given.
        return written
    if reads and isinstance(written, str):
        return _REFERENCE.sub(lambda reference: _spelled_out(container, reference), written)
    return _without_environment(value) if omegaconf.OmegaConf.is_config(value) else value


def _spelled_out(container: Any, reference: re.Match[str]) -> str:
    """The container may be a part of a larger config, and is stored without the settings that it refers to there."""
    omegaconf = sys.modules["omegaconf"]
    dots, group, key = reference.groups("")
    with contextlib.suppress(omegaconf.errors.OmegaConfBaseException, LookupError, TypeError, ValueError):
        parent = omegaconf.OmegaConf.select(container if dots else container._get_root(), dots + group)
        value = _setting(parent, key, omegaconf.OmegaConf.to_container(parent)[key])
        if isinstance(value, (str, int, float)):
            return str(value)
    return reference[0]


def _note_origins(resolved: Any, stored: Any) -> None:
    if isinstance(resolved, dict) and isinstance(stored, dict):
        resolved, stored = list(resolved.values()), list(stored.values())
    if isinstance(resolved, (list, tuple)) and isinstance(stored, (list, tuple)):
        for pair in zip(resolved, stored, strict=False):
            _note_origins(*pair)
    # All equal texts of one character are one object.
    elif isinstance(resolved, str) and len(resolved) > 1 and resolved != stored and is_unresolved(str(stored)):
        _handed_out[id(resolved)] = resolved, stored


def model_fields(value: Any) -> dict[Any, Any] | None:
    """A model's settings by name. None for any other value."""
    if _is_instance(value, "pydantic.main", "BaseModel") or _is_instance(value, "pydantic.v1.main", "BaseModel"):
        return _pydantic_fields(value)
    if _is_instance(value, "ml_collections", "ConfigDict"):
        return {name: _config_dict_field(value, name) for name in value}
    if hasattr(type(value), "__attrs_attrs__"):
        return {field.name: getattr(value, field.name, None) for field in type(value).__attrs_attrs__}
    return None


def is_secret_value(value: Any) -> bool:
    """Whether this is pydantic's `SecretStr` or one of its kind."""
    return hasattr(type(value), "get_secret_value")


def _pydantic_fields(model: Any) -> dict[str, Any]:
    if not hasattr(type(model), "model_fields"):  # This is pydantic 1.
        return dict(model.dict())
    # `model_dump` would run the model's serializers, which may reveal its secrets.
    names = [name for name, field in type(model).model_fields.items() if not field.exclude]
    return {name: getattr(model, name, None) for name in names} | dict(model.model_extra or {})


def _config_dict_field(config: Any, name: str) -> Any:
    """Reading a field resolves its references to others, and fails if a required one has not been set."""
    try:
        return config[name]
    except sys.modules["ml_collections.config_dict"].RequiredValueError:
        return None


def _is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
