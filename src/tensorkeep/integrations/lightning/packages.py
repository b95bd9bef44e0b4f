"""Lightning comes as two packages with classes of their own, `lightning` and `pytorch_lightning`. Both are served."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

_FABRIC_OF = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}

TRAINERS = [name for name in _FABRIC_OF if importlib.util.find_spec(name.partition(".")[0])]
FABRICS = [_FABRIC_OF[name] for name in TRAINERS]
if not TRAINERS:
    raise ModuleNotFoundError("This integration needs Lightning: pip install lightning", name="lightning")


def find_all(path: str, packages: list[str] = TRAINERS) -> tuple[Any, ...]:
    """What each of the packages has at a path such as `strategies.DDPStrategy`."""
    module, _, name = path.rpartition(".")
    return tuple(getattr(importlib.import_module(f"{package}.{module}"), name) for package in packages)


def package_of(cls: type) -> str:
    """The package that a module or a data module is written for."""
    homes = [base.__module__ for base in cls.__mro__]
    return next((name for name in TRAINERS if any(home.startswith(f"{name}.") for home in homes)), TRAINERS[0])


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
    from lightning.pytorch.plugins.io import CheckpointIO as CheckpointIO
else:

    class Callback(*find_all("callbacks.Callback")):
        """A callback for either package."""

    class CheckpointIO(*find_all("plugins.io.CheckpointIO")):
        """A plugin for either package."""
