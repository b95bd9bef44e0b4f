"""The settings that other tools pickle into a checkpoint, and what else Lightning adds to one."""

from typing import Any

from tensorkeep.foreign.layouts.layout import ForeignCheckpoint
from tensorkeep.foreign.lazy import loaded
from tensorkeep.values.classes import ENTRIES, Opaque
from tensorkeep.values.config import as_mapping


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


def describe_lightning(found: ForeignCheckpoint, saved: dict[Any, Any]) -> None:
    """Take the step and the config from Lightning's keys, if `saved` has them."""
    if "pytorch-lightning_version" in saved and type(saved.get("global_step")) is int:
        found.step = max(0, saved["global_step"])
    if "hyper_parameters" in saved:
        found.config = lambda: as_mapping(settings_in(saved["hyper_parameters"], found.place))
