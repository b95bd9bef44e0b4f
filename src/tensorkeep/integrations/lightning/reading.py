"""Read the checkpoint of a `.ckpt` file, or else its copy in the mirror, or else an earlier one."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorkeep import Checkpoint
from tensorkeep.errors import DamagedError, FallbackWarning, NotFoundError, warn
from tensorkeep.integrations.kit import Job, Options, Pointer, first_sound, require_own_run

Reader = Callable[[Checkpoint], dict[str, Any]]


class Found(NamedTuple):
    values: dict[str, Any]
    checkpoint: Checkpoint | None
    """The run's checkpoint that the values are those of, unless the run has lost it."""


def can_resume(checkpoint: Checkpoint) -> bool:
    return "optimizer_states" in checkpoint.parts


def read_sound(path: str, pointer: Pointer, read: Reader, options: Options, *, may_fall_back: bool) -> Found:
    """The file's checkpoint may be damaged, or its save may have been killed. Collective if the options say so."""
    without_mirror = options.given(mirror=None)  # Under DDP every rank reads, and none may write.
    errors: list[Exception] = []

    def attempt(checkpoint: Checkpoint) -> Found:
        return Found(read(checkpoint), checkpoint)

    def search(job: Job, **where: Any) -> Found | None:
        try:
            return first_sound(job, attempt, by_rank=True, **where)
        except (DamagedError, NotFoundError) as error:
            errors.append(error)
            return None

    run = Job(pointer.run, without_mirror)
    found = search(run, at=pointer.at)
    if found:
        return found
    if options.mirror is not None:
        found = search(Job(options.mirror, without_mirror), at=pointer.at)
    if found:
        warn(FallbackWarning(f"{errors[0]}\nUsing the copy of {path} in the mirror, {options.mirror}."))
        in_run = [checkpoint for checkpoint in run.checkpoints() if pointer.at in checkpoint.pins]
        return Found(found.values, in_run[0] if in_run else None)
    require_own_run(path, pointer)  # An earlier checkpoint of another run is no substitute.
    if may_fall_back:
        earlier = set(itertools.takewhile(lambda checkpoint: pointer.at not in checkpoint.pins, run.checkpoints()))
        found = search(run, among=lambda checkpoint: checkpoint in earlier and can_resume(checkpoint))
    if found and found.checkpoint:
        warn(FallbackWarning(f"{errors[0]}\nUsing the checkpoint of step {found.checkpoint.step} instead of {path}."))
        return found
    raise errors[0]
