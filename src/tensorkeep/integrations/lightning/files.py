"""Lightning's `.ckpt` files. Each is a pointer to a pin in one run beside them."""

import contextlib
import itertools
import os
from functools import partial
from pathlib import Path
from typing import Any

from tensorkeep import Checkpoint, load
from tensorkeep.errors import CheckpointError, DamagedError, FallbackWarning, NotFoundError, warn
from tensorkeep.run.engine import Engine
from tensorkeep.run.options import Options
from tensorkeep.run.pointers import Pointer, PointerFolder, pin_for, pointer_at


class CheckpointFiles:
    """Saves and removals happen in order, in the background. After a failure the rest are not done."""

    def __init__(self, folder: str, options: Options) -> None:
        self._folder = PointerFolder(folder)
        self._engine = Engine(self._folder.run, options)
        self._step_in_flight: int | None = None

    def save(self, path: str, step: int, parts: dict[str, Any], *, reserve_name: bool) -> None:
        """With `reserve_name`, a new path exists on return, although its checkpoint does not yet."""
        # One step is often saved under two names, and the second save should not wait for the first.
        is_second_name = self._engine.is_saving and step == self._step_in_flight
        self._step_in_flight = None if is_second_name else step
        pin = pin_for("file", f"{os.path.basename(path)[:60]}-{os.urandom(4).hex()}")
        self._engine.save_values(step, parts, pin=pin, overtake=is_second_name)
        if reserve_name and not os.path.lexists(path):
            self._folder.point(path, pin)
        self._engine.after_saves(partial(self._repoint, path, pin))

    def remove(self, path: str) -> None:
        self._engine.after_saves(partial(_remove, path))

    def wait(self) -> None:
        self._engine.wait()

    def close(self) -> None:
        if self._engine.state.is_attached:
            self._engine.tidy()  # This frees what the last removals have unpinned.
        self._engine.close()
        self._engine.detach()

    def _repoint(self, path: str, pin: str) -> None:
        before = _own_pointer(path)
        if before is None or before.at != pin:
            self._folder.point(path, pin)
            if before:
                _unpin(before, path)


def load_or_fall_back(path: str, options: Options) -> Any:
    """If the file's checkpoint is damaged, or its save was killed, load an earlier one that has optimizer state."""
    try:
        return load(path)
    except (DamagedError, NotFoundError) as error:
        pointer = pointer_at(path)
        found = _load_earlier(pointer, options) if pointer else None
        if found is None:
            raise
        step, value = found
        warn(FallbackWarning(f"{error}\nUsing the checkpoint of step {step} instead of {path}."))
        return value


def _load_earlier(pointer: Pointer, options: Options) -> tuple[int | None, Any] | None:
    engine = Engine(pointer.run, options)
    earlier = set(itertools.takewhile(lambda checkpoint: pointer.at not in checkpoint.pins, engine.checkpoints()))
    try:
        return engine.first_sound(
            lambda checkpoint: (checkpoint.step, load(checkpoint)),
            among=lambda checkpoint: checkpoint in earlier and "optimizer_states" in checkpoint.parts,
        )
    except (DamagedError, NotFoundError):
        return None


def _own_pointer(path: str) -> Pointer | None:
    """A symbolic link to a pointer, as `last.ckpt` may be, holds no pin."""
    with contextlib.suppress(CheckpointError, OSError):
        return None if os.path.islink(path) else pointer_at(path)
    return None


def _unpin(pointer: Pointer, path: str) -> None:
    """The pin stays if someone has copied the file in order to keep its checkpoint."""
    if any(_own_pointer(str(sibling)) == pointer for sibling in Path(path).parent.glob("*")):
        return
    with contextlib.suppress(NotFoundError):
        Checkpoint(f"{pointer.run}@{pointer.at}").unpin(pointer.at)


def _remove(path: str) -> None:
    pointer = _own_pointer(path)
    Path(path).unlink(missing_ok=True)
    if pointer:
        _unpin(pointer, path)
