"""`Run`: a folder of checkpoints, and the objects that are saved into it."""

from __future__ import annotations

import operator
import time
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.metrics import checked_metrics
from tensorkeep.catalog.pending import wait_for_saves
from tensorkeep.catalog.record import Record, store_metrics
from tensorkeep.catalog.team import Solo
from tensorkeep.catalog.writer import Writer
from tensorkeep.errors import CheckpointError, ConflictError
from tensorkeep.run import parts as run_parts
from tensorkeep.run.background import Background
from tensorkeep.run.resuming import Resumption
from tensorkeep.sources.checkpoint import Checkpoint
from tensorkeep.sources.resolve import read_catalog
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.locations import Location, open_storage
from tensorkeep.values.snapshot import Snapshots


class Run:
    """Saves and resumes training. Making one writes nothing, so an evaluator can open a live run."""

    def __init__(self, location: Location) -> None:
        self._storage = open_storage(location)
        self._parts: dict[str, Any] = {}
        self._writer = Writer(self._storage)
        self._background = Background(self._storage)
        self._snapshots = Snapshots()
        self._parent: Record | None = None
        self._step: int | None = None
        self._partly_filled = False
        self.resumed_from: Checkpoint | None = None

    def track(self, **parts: Any) -> None:
        run_parts.check_trackable(parts)
        self._parts.update(parts)

    def resume(self, at: str | int | None = None, *, missing_ok: Iterable[str] = ()) -> int:
        self.wait()
        wait_for_saves(self._storage)
        resumption = Resumption(self._storage, self._writer.committer.take_over, Solo(), self._parts, list(missing_ok))
        try:
            opened = resumption.run(None if at is None else str(at))
        except BaseException:
            self._partly_filled |= bool(resumption.partly_filled)
            raise
        self._partly_filled = False
        self._parent = opened.entry.record if opened else None
        self._step = opened.entry.record.step if opened else 0
        self._writer.lender.restored(opened.fetcher.verified if opened else ())
        self.resumed_from = Checkpoint._of(opened.afresh()) if opened else None
        for warning in resumption.warnings:
            warnings.warn(warning, stacklevel=2)
        return self._step

    def save(
        self,
        step: int,
        *,
        state: Mapping[str, Any] | None = None,
        metrics: Mapping[str, Any] | None = None,
        block: bool = False,
        full: bool = False,
    ) -> None:
        step = operator.index(step)
        self.wait()
        if self._partly_filled:
            raise CheckpointError("A resume failed halfway, and the tracked objects are partly filled.")
        if self._step is None:
            wait_for_saves(self._storage)
            entries = self._writer.committer.take_over().entries()
            self._parent = entries[-1].record if entries else None
        if step < (reached := self._step if self._step is not None else self._parent.step if self._parent else 0):
            raise ConflictError(
                f"{self._storage.location} is at step {reached}. Call resume() first, or resume(at=STEP) to roll back."
            )
        summary = Record(step=step, time=time.time(), metrics=store_metrics(checked_metrics(metrics or {})))
        draft = run_parts.capture(self._parts, state)
        self._step = step

        def write() -> None:
            self._parent = self._writer.save(draft, summary, self._parent, full=full)

        if block:
            write()
        else:
            self._snapshots.freeze(draft)
            self._background.start(write)

    def checkpoints(self) -> list[Checkpoint]:
        return [Checkpoint._of(InRun(self._storage, entry)) for entry in self._catalog().entries()]

    @property
    def latest(self) -> Checkpoint | None:
        return next(reversed(self.checkpoints()), None)

    def wait(self) -> None:
        self._background.wait()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._snapshots.release()

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _catalog(self) -> Catalog:
        return read_catalog(self._storage)
