"""Settings in the classes of pydantic, attrs and `ml_collections`, here called models.

None of these libraries is imported: if a value is theirs, the program has done that already.
"""

import sys
from typing import Any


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
