"""`Run`: a folder of checkpoints, and the objects that are saved into it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.metrics import checked_metrics
from tensorkeep.catalog.notes import Entry
from tensorkeep.catalog.record import Policy
from tensorkeep.catalog.retention import check_policy
from tensorkeep.catalog.select import check_pin_name, ranked
from tensorkeep.run.foreground import Foreground
from tensorkeep.run.journal import checked_step
from tensorkeep.run.loop import Loop, Steps
from tensorkeep.run.mirror import Mirror
from tensorkeep.run.saver import Saver
from tensorkeep.run.schedule import Duration, Schedule, seconds_of
from tensorkeep.run.signals import DEFAULT_SIGNALS, SignalWatch
from tensorkeep.sources.checkpoint import Checkpoint, Source
from tensorkeep.sources.history import Curves
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.interface import Storage
from tensorkeep.storage.locations import Location, open_storage
from tensorkeep.values.keys import listed
from tensorkeep.values.settings import config_node
from tensorkeep.writing.writer import Writer


class Run:
    """Saves and resumes training. Making one writes nothing, so an evaluator can open a live run.

        with tensorkeep.Run("runs/gpt2", save_every="10min", keep_last=3, best="val_loss:min") as run:
            run.track(model=model, optimizer=optimizer)
            for step in run.steps(10_000):
                run.log(step, loss=train_step())

    What is kept is the union of the `keep_` rules and the pins. Without `keep_last`, nothing is removed.
    """

    def __init__(
        self,
        location: Location,
        *,
        config: Any = None,
        save_every: int | Duration | None = None,
        best: str | None = None,
        keep_last: int | None = None,
        keep_best: int = 1,
        keep_every: int | None = None,
        keep_unscored: int = 0,
        thin_to: str | Iterable[str] | None = None,
        keep_full: int = 2,
        compress: bool = False,
        base: Source | None = None,
        mirror: Location | None = None,
        signals: Iterable[int] | None = DEFAULT_SIGNALS,
        group: Any = None,
        timeout: Duration = "10min",
    ) -> None:
        thinning = None if thin_to is None else tuple(listed(thin_to))
        policy = check_policy(Policy(best, keep_last, keep_best, keep_every, keep_unscored, thinning, keep_full))
        if keep_best > 1 and best is None:
            raise ValueError(f"keep_best={keep_best} needs a metric. Add best=, as in best='val_loss:min'.")
        seconds = seconds_of(timeout, "timeout")
        self._storage = open_storage(location, seconds)
        self._mirror = None if mirror is None else Mirror(self._storage, mirror, seconds)
        saver = Saver(Writer(self._storage, compress=compress), policy, config_node(config), self._mirror, base)
        self._foreground = Foreground(saver, group, seconds)
        self._loop = Loop(self._foreground, Schedule(save_every), SignalWatch(signals))

    def track(self, **parts: Any) -> None:
        """Name the live objects that `save` stores and `resume` restores. The global generators are implied."""
        self._loop.track(parts)

    def resume(self, at: str | int | None = None, *, missing_ok: str | Iterable[str] = ()) -> int:
        """Restore the tracked objects from the newest whole checkpoint, or from `at`. Returns the step, 0 if new."""
        return self._loop.resume(None if at is None else str(at), listed(missing_ok))

    def save(
        self,
        step: int,
        *,
        state: Mapping[str, Any] | None = None,
        metrics: Mapping[str, Any] | None = None,
        pin: str | None = None,
        block: bool = False,
        full: bool = False,
    ) -> None:
        """Save the tracked parts and those in `state`. Returns once they may be changed; the rest is background work.

        With `block`, it is durable on return and takes no copy of the state. With `full`, it borrows nothing.
        """
        if pin is not None:
            check_pin_name(pin)
        self._loop.save(checked_step(step), state, checked_metrics(metrics or {}), pin, block=block, full=full)

    def steps(self, total: int | None = None) -> Steps:
        """Resume, unless that was done, and yield the steps left. Each ends in `end_step`; the last is saved."""
        return self._loop.steps(None if total is None else checked_step(total))

    def end_step(self, step: int) -> None:
        """Say that the state is consistent. Saves if that is due; after a signal, saves, waits and raises."""
        self._loop.end_step(checked_step(step))

    def stop(self) -> None:
        """Have this step saved when it ends, and `steps` yield no more."""
        self._loop.stop()

    @property
    def stop_requested(self) -> bool:
        return self._loop.stop_requested

    def log(self, step: int, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Add numbers or one-element tensors to the curves, and to the metrics of exactly this step's checkpoint."""
        self._loop.log(checked_step(step), {**values, **more} if values else more)

    def history(self) -> Curves:
        """Each metric's steps and values. Before a resume or a save, those of the latest checkpoint come first."""
        return self._foreground.history()

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        return [Checkpoint._of(InRun(self._storage, entry)) for entry in self._foreground.catalog().entries()]

    @property
    def latest(self) -> Checkpoint | None:
        return _first_of(self._storage, self._foreground.catalog().entries()[-1:])

    @property
    def best(self) -> Checkpoint | None:
        catalog = self._foreground.catalog()
        best = self._foreground.saver.policy.best or catalog.policy().best
        return _first_of(self._storage, ranked(catalog.entries(), best))

    @property
    def resumed_from(self) -> Checkpoint | None:
        return self._foreground.resumed_from

    @property
    def mirrored(self) -> Checkpoint | None:
        """The newest checkpoint that the mirror holds by now."""
        if self._mirror is None:
            return None
        return _first_of(self._mirror.storage, Catalog(self._mirror.storage).refresh().entries()[-1:])

    def wait(self) -> None:
        """Wait until every save is durable, and raise the error of one that failed."""
        self._foreground.wait()

    def close(self) -> None:
        """Wait, also for the mirror, then give back the snapshot's memory and the signal handlers."""
        self._loop.close()
        self._loop.warn_of_waste(lambda: self.best is not None)

    def __enter__(self) -> Run:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self.close()
        else:
            self._loop.close()

    def __repr__(self) -> str:
        return f"Run({self._storage.location!r})"


def _first_of(storage: Storage, entries: Sequence[Entry]) -> Checkpoint | None:
    return Checkpoint._of(InRun(storage, entries[0])) if entries else None
