"""Checkpoints that a framework knows by file name. Each name is a pointer to a pin in one run beside them."""

import collections
import contextlib
import functools
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorkeep.catalog.names import random_id
from tensorkeep.catalog.record import Policy, Record
from tensorkeep.catalog.select import as_pin_name, current_line
from tensorkeep.errors import CheckpointError, DamagedError, NotFoundError, warn
from tensorkeep.run.background import Background
from tensorkeep.run.saver import Saver
from tensorkeep.sources.checkpoint import Checkpoint, load
from tensorkeep.sources.pointer import RUN_NAME, Pointer, read_pointer, write_pointer
from tensorkeep.sources.resolve import find_run
from tensorkeep.state.lenient import LenientCapture
from tensorkeep.state.tracking import check_part_names
from tensorkeep.storage.locations import open_storage
from tensorkeep.values.snapshot import Snapshots
from tensorkeep.writing.team import Solo
from tensorkeep.writing.writer import Writer


class NamedFiles:
    """Saves and removals happen in order, in the background. After a failure the rest are not done."""

    def __init__(self, folder: str, keep_last: int) -> None:
        self._folder = folder
        self._storage = open_storage(os.path.join(folder, RUN_NAME))
        self._saver = Saver(Writer(self._storage), Policy(keep_last=keep_last), None, None, None)
        self._last = Background(self._storage)
        self._attached = False
        self._step: int | None = None
        self._buffers = Snapshots(), Snapshots()

    def save(self, path: str, step: int, parts: dict[str, Any], *, reserve_name: bool) -> None:
        """`reserve_name`: a new path exists on return, although its checkpoint does not yet."""
        check_part_names(parts)
        # One moment is often saved under two names. The second takes a buffer of its own rather than wait.
        twin, self._step = self._last.busy and step == self._step, step
        if twin:
            self._step = None
        else:
            self.wait()
        draft = LenientCapture().draft(parts)
        draft = self._buffers[twin].freeze(draft)
        pin = as_pin_name(f"file-{os.path.basename(path)[:60]}-{random_id()[:8]}")
        run = Path(os.path.relpath(self._folder, os.path.dirname(path)), RUN_NAME).as_posix()
        if reserve_name and not os.path.lexists(path):
            write_pointer(path, run, pin)

        def commit() -> None:
            if not self._attached:
                latest = self._saver.writer.committer.take_over().entries()[-1:]
                self._saver.continue_from(latest[0].record if latest else None)
                self._attached = True
            self._saver.save(
                draft, Record(step=step, time=time.time(), pin=pin), Solo(), collections.deque(), full=False
            )
            before = _own_pointer(path)
            write_pointer(path, run, pin)
            if before and before.at != pin:
                _release(before, path)

        self._then(commit)

    def remove(self, path: str) -> None:
        self._then(functools.partial(_remove, path))

    def wait(self) -> None:
        self._last.wait()

    def close(self) -> None:
        """Also frees what the last removals released."""
        self.wait()
        for buffer in self._buffers:
            buffer.release()
        if self._attached:
            self._saver.tidy(collections.deque())
            self._attached = False

    def _then(self, job: Callable[[], None]) -> None:
        before, self._last = self._last, Background(self._storage)

        def in_turn() -> None:
            before.wait()
            job()

        self._last.start(in_turn)


def load_or_fall_back(path: str, usable: Callable[[list[str]], bool]) -> Any:
    """Past damage, or a save that was killed, to the newest earlier checkpoint whose parts are `usable`."""
    try:
        return load(path)
    except (DamagedError, NotFoundError) as error:
        pointer = read_pointer(path)
        entries = catalog.entries() if pointer and (catalog := find_run(pointer.run)) else []
        limit = min((entry.number for entry in entries if pointer and pointer.at in entry.pins), default=math.inf)
        for entry in reversed(current_line(entries)):
            if pointer and entry.number < limit and usable(entry.parts):
                with contextlib.suppress(DamagedError):
                    value = load(f"{pointer.run}@#{entry.number}")
                    warn(f"{error}\nUsing the checkpoint of step {entry.record.step} instead of {path}.")
                    return value
        raise


def _own_pointer(path: str) -> Pointer | None:
    with contextlib.suppress(CheckpointError, OSError):
        return None if os.path.islink(path) else read_pointer(path)
    return None


def _release(pointer: Pointer, path: str) -> None:
    """Unless someone has copied the file that `path` was, to keep its checkpoint."""
    if any(_own_pointer(str(sibling)) == pointer for sibling in Path(path).parent.glob("*")):
        return
    with contextlib.suppress(NotFoundError):
        Checkpoint(f"{pointer.run}@{pointer.at}").unpin(pointer.at)


def _remove(path: str) -> None:
    pointer = _own_pointer(path)
    with contextlib.suppress(FileNotFoundError):
        os.remove(path)
    if pointer:
        _release(pointer, path)
