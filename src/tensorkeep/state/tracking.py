"""Refuse, when it is tracked, what a resume could not restore."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils.data import DataLoader

from tensorkeep.catalog.record import is_part_name
from tensorkeep.errors import UnsupportedValueError
from tensorkeep.state.kinds import is_helper, is_trackable


def check_part_names(names: Iterable[object]) -> None:
    for name in names:
        if not is_part_name(name):
            raise ValueError(f"{name!r} cannot name a part. Use a printable string without '/' or a leading '.'.")


def check_trackable(parts: Mapping[str, Any]) -> None:
    check_part_names(parts)
    for name, value in parts.items():
        if copied := _copied_state(value, name):
            raise UnsupportedValueError(
                f"Cannot track {copied}: it is what state_dict() returned once, which training does not update and "
                "a resume cannot reach. Track the object itself."
            )
        if is_trackable(value):
            continue
        remedy = f"Put it in a dict or an object and track that, or pass it to save(state={{{name!r}: ...}})"
        if isinstance(value, DataLoader):
            remedy = "Wrap it in tensorkeep.ResumableLoader, track that, and take the batches from it"
        elif is_helper(value):
            remedy = f"Track {name}=tensorkeep.Attributes(...), or give it state_dict and load_state_dict"
        raise UnsupportedValueError(
            f"Cannot track {name}: a resume could not change a {type(value).__name__} in place. {remedy}."
        )


def _copied_state(value: Any, path: str, depth: int = 0) -> str | None:
    """The path of an optimizer's or a scheduler's state dict, tracked out of the habit of `torch.save`."""
    if not isinstance(value, dict) or depth > 1:
        return None
    if value.keys() == {"state", "param_groups"} or {"last_epoch", "_last_lr"} <= value.keys():
        return path
    inner = (_copied_state(item, f"{path}/{key}", depth + 1) for key, item in itertools.islice(value.items(), 100))
    return next(filter(None, inner), None)
