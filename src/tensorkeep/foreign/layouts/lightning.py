"""What Lightning adds to a checkpoint, be that a file or a folder."""

from typing import Any

from tensorkeep.foreign.layouts.found import Found
from tensorkeep.foreign.layouts.pickled_configs import settings_in
from tensorkeep.values.config import as_mapping


def describe_lightning(found: Found, saved: dict[Any, Any]) -> None:
    """Take the step and the config from Lightning's keys, if `saved` has them."""
    if "pytorch-lightning_version" in saved and type(saved.get("global_step")) is int:
        found.step = max(0, saved["global_step"])
    if "hyper_parameters" in saved:
        found.config = lambda: as_mapping(settings_in(saved["hyper_parameters"], found.place))
