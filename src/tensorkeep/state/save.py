"""`save`: one value to one file."""

import os
import time
from collections.abc import Mapping
from typing import Any

from tensorkeep.blocks.singlefile import About, file_chunks
from tensorkeep.catalog.metrics import checked_metrics
from tensorkeep.errors import HealthWarning, UsageWarning, warn
from tensorkeep.format.names import TORCH_SUFFIXES
from tensorkeep.format.record import Health, describe_unhealthy, store_metrics
from tensorkeep.state.capture import capture
from tensorkeep.state.wrappers.attributes import BundleBase
from tensorkeep.storage.failures import put_file
from tensorkeep.storage.locations import Location, open_parent
from tensorkeep.values.collector import collector_paused
from tensorkeep.values.secrets import paths_of_secrets, secrets_warning
from tensorkeep.values.settings import config_node


@collector_paused()
def save(
    state: Any, path: Location, *, config: Any = None, metrics: Mapping[str, Any] | None = None, overwrite: bool = True
) -> None:
    """Save a value, or the state of a module or another trackable object, to one safetensors file.

    The file is durable on return. A kill or a full disk leaves the old file as it was.

    Args:
        state: A storable value, a trackable object, or a container of both.
        path: The file, which is in safetensors format whatever its name. Missing folders are made.
        config: Settings to store beside the state, without their secrets. A `Bundle`'s own are the default.
        metrics: A dict of names and numbers.
        overwrite: If false, an existing file raises `ConflictError`.

    Example:
        tensorkeep.save({"policy": model, "epsilon": 0.1}, "agent.safetensors", metrics={"reward": 195.0})
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"save takes the state and then a path, not a {type(path).__name__}.")
    if config is None and isinstance(state, BundleBase):
        config = state.config
    stored_metrics: dict[str, float | str] = dict(store_metrics(checked_metrics(metrics or {})))
    about = About(time.time(), config_node(config), stored_metrics)
    draft = capture(state).draft
    size, chunks, about = file_chunks(draft, about)
    put_file(*open_parent(path), chunks, size, overwrite=overwrite)
    if not about.finite:
        warn(
            HealthWarning(
                f"{os.fspath(path)} is saved, but is unhealthy: {describe_unhealthy(Health(False, about.unhealthy))}."
            )
        )
    for warning in secrets_warning(paths_of_secrets(draft.tree)):
        warn(warning)
    if os.fspath(path).endswith(TORCH_SUFFIXES):
        suffix = os.path.splitext(path)[1]
        warn(
            UsageWarning(
                f"This {suffix} file is in safetensors format, which torch.load will not expect. Read it with "
                "tensorkeep.load, and better name it .safetensors; tensorkeep.export writes a torch.save file."
            )
        )
