"""Each `checkpoint_id` becomes a folder that points into the run `tensorkeep` beside it."""

import io
import logging
import os
import re
from collections.abc import Mapping
from concurrent.futures import Future
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlanner
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.checkpoint.storage import StorageWriter

from tensorkeep.errors import CheckpointError, ConflictError
from tensorkeep.integrations.dcp.loading import WHOLE, Reader
from tensorkeep.integrations.kit import (
    PICKLED,
    FrameworkValues,
    Job,
    Names,
    Need,
    Options,
    PointerFolder,
    Saver,
    Sequel,
    is_part_name,
    new_pin,
    pointer_inside,
)

logger = logging.getLogger("tensorkeep")

_MOST_PARTS = 32
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size, torch.device)
_NOTICE = b"This folder stands for a checkpoint in ../tensorkeep. Load it with tensorkeep.integrations.dcp.\n"
_Response: Any = getattr(state_dict_saver, "AsyncSaveResponse", object)


class _Pending(Future[Metadata], _Response):  # type: ignore[misc]
    """Both of the things that torch's `async_save` returns, since that depends on its stager."""

    __eq__, __hash__, __repr__ = object.__eq__, object.__hash__, Future.__repr__

    def __init__(self) -> None:
        Future.__init__(self)
        self.set_running_or_notify_cancel()
        self.staging_completion: Future[None] = Future()
        self.staging_completion.set_result(None)
        self.upload_completion = self


class _Folders:
    """The checkpoints that have one parent folder."""

    def __init__(self, parent: Path, group: Any) -> None:
        self.key = parent, group
        # Each folder holds a pin, so what is kept is what the caller has not deleted.
        self._job = Job(PointerFolder(parent).run, Options().given(keep_last=1, keep_best=0, group=group))
        self.saver = Saver(self._job)
        self._values = FrameworkValues(self.saver)
        self._names = Names(parent, self._job.checkpoints, lambda _: True, make_folders=True)

    def start(self, folder: Path, state_dict: Mapping[str, Any], *, block: bool) -> Future[Metadata]:
        state = {str(key): _storable(_state_of(value)) for key, value in state_dict.items()}
        is_flat = (
            len(state) > _MOST_PARTS or not all(map(is_part_name, state)) or any(map(torch.is_tensor, state.values()))
        )
        is_flat = bool(self._job.team.maximum([int(is_flat)])[0])
        self.saver.finish()
        self.saver.detach()  # Another job may have saved into the same parent since.
        if self._job.leads and self._job.checkpoints():  # This save's prune then frees what the caller has deleted.
            self._names.reconcile()
        pin, pending = new_pin(folder), _Pending()
        save = self._values.save(
            _step_of(folder, state),
            {"state_dict": state} if is_flat else state,
            label={"file": folder.name} | ({WHOLE: "state_dict"} if is_flat else {}),
            optimizers=(),
            modules={},
            pin=pin,
            metrics={},
            need=Need.REQUIRED,
            then=partial(self._complete, folder, pin),
            block=block,
            may_join=False,
        )

        def settle() -> None:
            if save.error:  # As with torch, the future has the error, and the next save begins afresh.
                save.give_up(Sequel.RAISE)
                logger.error("%s could not be saved: %s", folder, save.error)
                pending.set_exception(save.error)
                return
            try:
                pending.set_result(Reader(self._job.checkpoints()[-1]).read_metadata())
            except CheckpointError as error:
                pending.set_exception(error)

        save.start(settle)
        return pending

    def _complete(self, folder: Path, pin: str) -> None:
        try:
            self._names.assign(folder, pin)
            (folder / ".metadata").write_bytes(_NOTICE)  # Callers take this file for the sign of a finished save.
        except OSError as error:
            raise CheckpointError(f"Could not make {folder}: {error}") from error


_current: list[_Folders] = []
"""Only one, since each holds a snapshot's memory."""


def save(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: str | os.PathLike[str] | None = None,
    storage_writer: StorageWriter | None = None,
    planner: SavePlanner | None = None,
    process_group: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Metadata:
    """Save as torch's `save` does, but verified, and sharing what has not changed. Returns once it is durable.

    Args:
        state_dict: Tensors, values and objects with `state_dict` and `load_state_dict`.
        checkpoint_id: The folder. Deleting it frees the checkpoint at the next save.
        storage_writer: A `FileSystemWriter` stands for its folder. With any other, or a URL, torch saves by itself.
        planner: With any but the default, torch saves by itself.
        process_group: The ranks that save together. None is all.
        no_dist: Save from this process alone.
        use_collectives: If this is false, torch saves by itself.

    Example:
        save({"model": model, "optimizer": optimizer_state}, checkpoint_id=f"checkpoints/step-{step}")
    """
    arguments = {name: value for name, value in locals().items() if name != "state_dict"}
    pending = _start(state_dict, block=True, **arguments)
    return pending.result() if pending else state_dict_saver.save(state_dict, **_for_torch(arguments))


def async_save(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: str | os.PathLike[str] | None = None,
    storage_writer: StorageWriter | None = None,
    planner: SavePlanner | None = None,
    process_group: Any = None,
    async_checkpointer_type: Any = state_dict_saver.AsyncCheckpointerType.THREAD,
    async_stager: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Any:
    """Like `save`, but it returns once the state is copied. The future is done when the checkpoint is durable.

    Args:
        state_dict: As for `save`, like `checkpoint_id`, `storage_writer`, `planner`, `process_group`, `no_dist` and
            `use_collectives`.
        async_checkpointer_type: Only used if torch saves by itself, like `async_stager`.

    Example:
        future = async_save({"model": model}, checkpoint_id=f"checkpoints/step-{step}")
    """
    arguments = {name: value for name, value in locals().items() if name != "state_dict"}
    return _start(state_dict, block=False, **arguments) or state_dict_saver.async_save(
        state_dict, **_for_torch(arguments)
    )


def _start(state_dict: Mapping[str, Any], *, block: bool, **given: Any) -> Future[Metadata] | None:
    """None if the arguments ask for what only torch can do."""
    writer, place = given["storage_writer"], given["checkpoint_id"]
    is_plain_writer = type(writer) is FileSystemWriter
    place = place or (writer.path if is_plain_writer else None)
    is_usual = type(given["planner"]) in (type(None), DefaultSavePlanner) and given["use_collectives"]
    if not place or "://" in os.fspath(place):
        _leave_to_torch(None, "it has no local folder")
        return None
    folder = Path(os.path.abspath(place))
    if not (is_usual and (writer is None or is_plain_writer)):
        _leave_to_torch(folder, "it has a writer or a planner of its own, or no collectives")
        return None
    is_alone = given["no_dist"] or not (dist.is_available() and dist.is_initialized())
    key = folder.parent, False if is_alone else given["process_group"] or dist.group.WORLD
    if _current and _current[0].key != key:
        _current.pop().saver.close()
    if not _current:
        _current.append(_Folders(*key))
    try:
        return _current[0].start(folder, state_dict, block=block)
    except ConflictError:
        _leave_to_torch(folder, "another job is saving into the same parent folder")
        return None


def _leave_to_torch(folder: Path | None, reason: str) -> None:
    _say_once(f"torch makes this save by itself, unverified, since {reason}.")
    if folder:  # The folder would otherwise go on standing for an earlier checkpoint.
        pointer_inside(folder).unlink(missing_ok=True)


def _for_torch(arguments: dict[str, Any]) -> dict[str, Any]:
    """Without the defaults that an older torch has no keyword for."""
    newer = {"use_collectives": True, "no_dist": False, "async_stager": None}
    return {name: value for name, value in arguments.items() if name not in newer or value is not newer[name]}


@cache
def _say_once(message: str) -> None:
    logger.warning("%s", message)


def _state_of(value: Any) -> Any:
    return value.state_dict() if isinstance(value, Stateful) else value


def _storable(value: Any) -> Any:
    """Torch pickles whatever is no tensor. Here that is left for the values which have no other form."""
    if isinstance(value, Mapping):
        return {str(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list) and _is_entered(value):
        return list(map(_storable, value))
    if torch.is_tensor(value) or _is_plain(value):
        return value
    file = io.BytesIO()
    torch.save(value, file)
    return {PICKLED: file.getvalue()}


def _is_entered(items: list[Any]) -> bool:
    return any(
        isinstance(item, (Mapping, torch.Tensor)) or (type(item) is list and _is_entered(item)) for item in items
    )


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in _PLAIN or (type(value) is np.ndarray and value.dtype.kind in "biufc")


def _step_of(folder: Path, state: Mapping[str, Any]) -> int:
    numbers = re.findall("[0-9]{1,17}", folder.name)
    step = int(numbers[-1]) if numbers else state.get("step")
    return step if type(step) is int and step >= 0 else 0
