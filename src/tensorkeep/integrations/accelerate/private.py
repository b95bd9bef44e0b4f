"""Every use of Accelerate's private API, which any release may change."""

from collections.abc import Callable
from typing import Any

import accelerate  # type: ignore[import-untyped]

from tensorkeep.integrations.kit import require_names

TESTED = "1.11 to 1.16"
NAMES = (
    "accelerate:Accelerator._models",
    "accelerate:Accelerator._optimizers",
    "accelerate:Accelerator._schedulers",
    "accelerate:Accelerator._dataloaders",
    "accelerate:Accelerator._custom_objects",
    "accelerate:Accelerator._save_model_state_pre_hook",
    "accelerate:Accelerator._load_model_state_pre_hook",
    "accelerate.utils.deepspeed:DeepSpeedOptimizerWrapper",
    "accelerate.utils.deepspeed:DeepSpeedSchedulerWrapper",
    "accelerate.data_loader:DataLoaderShard._non_blocking",  # `ResumableLoader` reads it.
)


def check() -> None:
    require_names(accelerate, NAMES, tested=TESTED)


def models(accelerator: Any) -> list[Any]:
    return list(accelerator._models)


def optimizers(accelerator: Any) -> list[Any]:
    """Without that of a DeepSpeed engine, which is tracked as the model and includes it."""
    included = accelerate.utils.deepspeed.DeepSpeedOptimizerWrapper
    return [wrapper.optimizer for wrapper in accelerator._optimizers if not isinstance(wrapper, included)]


def schedulers(accelerator: Any) -> list[Any]:
    """Without one that a DeepSpeed engine steps, and so includes."""
    included = accelerate.utils.deepspeed.DeepSpeedSchedulerWrapper
    return [wrapper.scheduler for wrapper in accelerator._schedulers if not isinstance(wrapper, included)]


def loaders(accelerator: Any) -> list[Any]:
    return list(accelerator._dataloaders)


def registered(accelerator: Any) -> list[Any]:
    return list(accelerator._custom_objects)


def save_hooks(accelerator: Any) -> list[Callable[..., None]]:
    return list(accelerator._save_model_state_pre_hook.values())


def load_hooks(accelerator: Any) -> list[Callable[..., None]]:
    return list(accelerator._load_model_state_pre_hook.values())


def set_class(loader: Any, cls: type) -> None:
    """Accelerate makes `__class__` a property that poses as the loader inside, so it cannot simply be assigned."""
    vars(object)["__class__"].__set__(loader, cls)
