"""Find the objects that an `Accelerator` has prepared, and make its loaders resumable."""

from collections.abc import Iterator
from typing import Any

from tensorkeep import Attributes, ResumableLoader, Run
from tensorkeep.errors import CheckpointError

_SUPPORTED = ("NO", "MULTI_CPU", "MULTI_GPU")


def track_accelerator(run: Run, accelerator: Any) -> None:
    """Track its models, optimizers, schedulers, loaders, scaler, step and registered objects. Call it after `prepare`.

    The parts are `model`, `model_1` and so on. The prepared loaders become resumable in place, and gain `epoch`.
    """
    require_supported(accelerator)
    kinds = {
        "model": accelerator._models,
        "optimizer": [optimizer.optimizer for optimizer in accelerator._optimizers],
        "scheduler": [scheduler.scheduler for scheduler in accelerator._schedulers],
        "loader": [_made_resumable(loader) for loader in accelerator._dataloaders],
        "registered": accelerator._custom_objects,
        "scaler": [accelerator.scaler] if accelerator.scaler else [],
    }
    if not any(kinds.values()):
        raise CheckpointError("The accelerator has prepared nothing yet. Call track_accelerator after prepare.")
    parts = {}
    for kind, found in kinds.items():
        for number, part in enumerate(found):
            parts[f"{kind}_{number}" if number else kind] = part
    run.track(**parts, accelerator=Attributes(accelerator, only=["step"]))


def require_supported(accelerator: Any) -> None:
    name = accelerator.distributed_type.name
    if name not in _SUPPORTED:
        raise CheckpointError(f"tensorkeep's integration does not support {name}, only one process and DDP.")


def _made_resumable(loader: Any) -> ResumableLoader:
    """The user's loop already holds this object, and a wrapper that it never iterated would resume nothing."""
    if "_resumable" not in vars(loader):
        original = object.__new__(type(loader))
        vars(original).update(vars(loader))
        vars(loader)["_resumable"] = ResumableLoader(original)
        subclass = type(type(loader).__name__, (type(loader),), dict(_DELEGATED))
        # Accelerate makes `__class__` a property that poses as the loader inside, so it cannot simply be assigned.
        vars(object)["__class__"].__set__(loader, subclass)
    resumable: ResumableLoader = loader._resumable
    return resumable


def _iterate(loader: Any) -> Iterator[Any]:
    batches: Iterator[Any] = iter(loader._resumable)
    return batches


_DELEGATED = {
    "__iter__": _iterate,
    "epoch": property(lambda loader: loader._resumable.epoch),
    "set_epoch": lambda loader, epoch: loader._resumable.set_epoch(epoch),
}
