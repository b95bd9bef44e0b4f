"""Find the objects that an `Accelerator` has prepared, and make its loaders resumable."""

from collections.abc import Iterator, Mapping
from typing import Any

from tensorkeep import ResumableLoader, Run
from tensorkeep.errors import CheckpointError
from tensorkeep.integrations.accelerate import private
from tensorkeep.integrations.accelerate.own_state import OwnState
from tensorkeep.integrations.kit import job_of, tracked_by
from tensorkeep.messages import choices

_SUPPORTED = ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP", "DEEPSPEED")


def track_accelerator(run: Run, accelerator: Any, *, prefetched: Mapping[str, int] | None = None) -> None:
    """Track all that an `Accelerator` has prepared or had registered, in place of `save_state` and `load_state`.

    Call it after the last `prepare`, and before the resume. The parts are `model`, `optimizer`, `scheduler`, `loader`,
    `registered`, `scaler` and `accelerator`, and a second of a kind is `model_1`. The prepared loaders become resumable
    in place, and gain `epochs`, `enumerate`, `epoch` and `position`. Each save calls the accelerator's save hooks and
    stores the files that they write, and a resume calls its load hooks.

    Args:
        run: The run that is to track them.
        accelerator: An `accelerate.Accelerator`, on one process or under DDP, FSDP2 or DeepSpeed.
        prefetched: For each loader that feeds a prefetcher, how many batches that holds, as in `{"loader": 1}`.

    Example:
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        with tensorkeep.Run("runs/unet", save_every=500) as run:
            track_accelerator(run, accelerator)
            step = run.resume()
    """
    private.check()
    require_supported(accelerator)
    prefetched = prefetched or {}
    loaders = {_part_name("loader", number): loader for number, loader in enumerate(private.loaders(accelerator))}
    unknown = prefetched.keys() - loaders.keys()
    if unknown:
        raise ValueError(f"prefetched= names {choices(sorted(unknown))}, but the loaders are {choices(loaders)}.")
    kinds = {
        "model": private.models(accelerator),
        "optimizer": private.optimizers(accelerator),
        "scheduler": private.schedulers(accelerator),
        "loader": [_made_resumable(loader, prefetched.get(name, 0)) for name, loader in loaders.items()],
        "registered": private.registered(accelerator),
        "scaler": [accelerator.scaler] if accelerator.scaler else [],
    }
    if not any(kinds.values()):
        raise CheckpointError("The accelerator has prepared nothing yet. Call track_accelerator after prepare.")
    # This part is first, so that load hooks run before schedulers and registered objects load, as in `load_state`.
    parts = {"accelerator": _own_state(run, accelerator)}
    for kind, found in kinds.items():
        for number, part in enumerate(found):
            parts[_part_name(kind, number)] = part
    run.track(**parts)


def require_supported(accelerator: Any) -> None:
    name = accelerator.distributed_type.name
    if name not in _SUPPORTED:
        raise CheckpointError(f"tensorkeep's integration does not support {name}, only DDP, FSDP2 and DeepSpeed.")
    if name == "FSDP" and not accelerator.is_fsdp2:
        raise CheckpointError("tensorkeep's integration does not support FSDP1. Set fsdp_version to 2.")


def _own_state(run: Run, accelerator: Any) -> OwnState:
    """A second call must track the same object, or the run would take the part to be replaced."""
    tracked = tracked_by(run, "accelerator")
    if isinstance(tracked, OwnState) and tracked.accelerator is accelerator:
        return tracked
    return OwnState(accelerator, job_of(run))


def _part_name(kind: str, number: int) -> str:
    return f"{kind}_{number}" if number else kind


def _made_resumable(loader: Any, prefetched: int) -> ResumableLoader:
    """Change the loader in place, so that iterating it iterates a `ResumableLoader` over a copy of it.

    The user's loop already holds this object, so it would never use a wrapper.
    """
    if "_resumable" not in vars(loader):
        original = object.__new__(type(loader))
        vars(original).update(vars(loader))
        vars(loader)["_resumable"] = ResumableLoader(original, prefetched=prefetched)
        private.set_class(loader, type(type(loader).__name__, (type(loader),), dict(_DELEGATED)))
    resumable: ResumableLoader = loader._resumable
    return resumable


def _iterate(loader: Any) -> Iterator[Any]:
    batches: Iterator[Any] = iter(loader._resumable)
    return batches


_DELEGATED = {
    "__iter__": _iterate,
    "epoch": property(lambda loader: loader._resumable.epoch),
    "position": property(lambda loader: loader._resumable.position),
    "epochs": lambda loader, total: loader._resumable.epochs(total),
    "enumerate": lambda loader: loader._resumable.enumerate(),
    "set_epoch": lambda loader, epoch: loader._resumable.set_epoch(epoch),
}
