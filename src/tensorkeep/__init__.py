"""Crash-safe, deduplicated, verified and fast checkpoints for PyTorch."""

import importlib
from typing import TYPE_CHECKING

from tensorkeep.errors import (
    CheckpointError,
    ConfigChanged,
    ConflictError,
    DamagedError,
    MismatchError,
    NotFoundError,
    UnsupportedValueError,
)

__version__ = "0.1.0"

# Imported on first use, so that the command line and other readers start without torch.
_HOMES = {
    "Checkpoint": "sources.checkpoint",
    "Opaque": "values.classes",
    "Run": "run.run",
    "load": "sources.checkpoint",
    "register": "values.classes",
    "save": "state.files",
}

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "ConfigChanged",
    "ConflictError",
    "DamagedError",
    "MismatchError",
    "NotFoundError",
    "Opaque",
    "Run",
    "UnsupportedValueError",
    "load",
    "register",
    "save",
]

if TYPE_CHECKING:
    from tensorkeep.run.run import Run
    from tensorkeep.sources.checkpoint import Checkpoint, load
    from tensorkeep.state.files import save
    from tensorkeep.values.classes import Opaque, register
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tensorkeep' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"tensorkeep.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
