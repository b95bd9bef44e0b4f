"""The settings in a config that another tool has pickled."""

from typing import Any

from tensorkeep.foreign.lazy import loaded
from tensorkeep.values.classes import ENTRIES, Opaque


def is_old_config(value: Any) -> bool:
    """The saver of `components.py` pickles its config as an object, whose `memo` lists the names of the settings."""
    return isinstance(value, Opaque) and isinstance(value.fields.get("memo"), list)


def settings_in(value: Any, place: str) -> Any:
    """Return the settings that a pickled config holds."""
    if is_old_config(value):
        value = {name: value.fields[name] for name in value.memo if isinstance(name, str) and name in value.fields}
    elif isinstance(value, Opaque):
        value = value.fields.get(ENTRIES, value.fields)
    return loaded(value, place)
