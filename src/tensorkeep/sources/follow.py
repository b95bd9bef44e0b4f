"""`follow`: the checkpoints of a run, as they are committed."""

import contextlib
import errno
import math
import numbers
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from tensorkeep.catalog.arrivals import Arrivals, Found
from tensorkeep.catalog.by_name import is_removed, is_wiped, seems_thinned
from tensorkeep.catalog.liveness import job_state
from tensorkeep.errors import CheckpointError, DamagedError, FallbackWarning, warn
from tensorkeep.format.notes import Entry, combine
from tensorkeep.format.record import Record, read_record
from tensorkeep.sources.checkpoint import Checkpoint
from tensorkeep.sources.runs import run_locations, split_source
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.failures import UnreachableError, attempting
from tensorkeep.storage.locations import Location, open_storage, stat_of
from tensorkeep.values.arguments import Duration, seconds_of

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0
_SEARCH_AFTER = 0.5
"""After so many seconds without a checkpoint, a poll also checks whether records were lost or the run deleted."""
_LEAST_PATIENCE, _MOST_PATIENCE = 5.0, 90.0
"""The bounds, in seconds, on how long one poll waits for a store."""
_END = "end"


def follow(
    location: Location,
    *,
    after: int | Checkpoint | None = None,
    latest_only: bool = True,
    timeout: float | Duration | None = None,
    until_finished: bool = False,
    group: Any = None,
) -> Iterator[Checkpoint]:
    """Yield a run's latest checkpoint, and then each newer one as it is committed.

    Ranks that make the same call get the same checkpoints, turn for turn. None of them waits for another.

    Args:
        location: The run's folder or URL, or a framework's output folder. It need not exist yet.
        after: A step or a checkpoint of the run. Only later checkpoints are yielded.
        latest_only: If true, each turn gives the newest checkpoint and skips the others. If false, it gives every one
            that is still there, oldest first.
        timeout: The iteration ends after waiting so long for a checkpoint: seconds, or a time such as "10min". With 0
            it gives what is there, and with None it waits for ever.
        until_finished: End after the last checkpoint of a training that has finished. One that was stopped or has
            failed is waited for, since it may be started again.
        group: The process group whose ranks keep together. None is all ranks, and False this process alone.

    Example:
        for checkpoint in tensorkeep.follow("s3://bucket/policy", timeout="10min"):
            try:
                tensorkeep.load_into(model, checkpoint)
            except tensorkeep.NotFoundError:  # It was pruned meanwhile, so a newer one is there.
                continue
            sample(model)
    """
    seconds = _seconds_to_wait(timeout)
    selection = _Selection(after)
    follower = _Follower(_whole_run(location), selection, latest_only, seconds, until_finished)
    call = f"follow {os.fspath(location)!a} {selection.origin} {latest_only} {seconds} {until_finished}"
    return follower.checkpoints(_chooser(group, call))


def _chooser(group: Any, call: str) -> Callable[[str], str]:
    """What gives the ranks' common choice for this rank's own. Only a program that has imported torch has ranks."""
    distributed = sys.modules.get("torch.distributed")
    if group is False or distributed is None or not distributed.is_available():
        return lambda own: own
    from tensorkeep.team.turns import Turns

    return Turns(group, call).choose


class _Selection:
    """Decides which of the checkpoints that arrive are new to the caller."""

    def __init__(self, after: int | Checkpoint | None) -> None:
        self._after_step: int | None = None
        self._newest: Record | None = None
        """The newest checkpoint that was yielded, or that `after` named."""
        self._start: Record | None = None
        """What `_newest` was when the run was last read from its start."""
        if isinstance(after, Checkpoint):
            self._newest = after._opened.record
            if self._newest is None:
                raise ValueError(f"after={after!r} is not in a run. Pass a step, or a checkpoint of the run to follow.")
        elif isinstance(after, numbers.Integral) and not isinstance(after, bool):
            self._after_step = int(after)
        elif after is not None:
            raise TypeError(f"after={after!r} must be a step or a Checkpoint, such as Checkpoint('runs/gpt2@#12').")
        self.origin = self._newest.id if self._newest else self._after_step

    def unseen(self, found: Found) -> list[Entry]:
        if not found.is_from_start:
            return found.entries
        trainings = {entry.record.training_id for entry in found.entries}
        if self._newest and trainings and self._newest.training_id not in trainings:
            # The run was deleted and begun anew, so all of it is new.
            self._newest = self._after_step = None
        self._start = self._newest
        return [entry for entry in found.entries if _is_past(entry.record, self._start)]

    def wants(self, record: Record, *, latest_only: bool) -> bool:
        # A mirror gets the newest save first, and older ones later.
        if record.origin and not _is_past(record, self._newest if latest_only else self._start):
            return False
        if self._after_step is None or record.step > self._after_step:
            return True
        # Once the run has passed that step, a newer save of a lower one is a rollback.
        return self._newest is not None and _is_past(record, self._newest)

    def note_yielded(self, record: Record) -> None:
        if not record.origin or _is_past(record, self._newest):
            self._newest = record


class _Follower:
    """Polls a run, and waits out the times when its storage does not answer."""

    def __init__(
        self, location: str, selection: _Selection, latest_only: bool, timeout: float, until_finished: bool
    ) -> None:
        self._until_finished, self._has_finished = until_finished, False
        self._location, self._selection, self._latest_only, self._timeout = location, selection, latest_only, timeout
        # A poll must not outlast the timeout by much, but the checkpoints are read as patiently as any.
        patience = min(max(timeout, _LEAST_PATIENCE), _MOST_PATIENCE)
        places = run_locations(location)
        self._storages = {place.location: place for place in map(open_storage, places)}
        self._arrivals = Arrivals([open_storage(place, patience) for place in places], latest_only=latest_only)
        self._has_listed = False
        self._queue: deque[Entry] = deque()
        self._outage: CheckpointError | None = None
        self._adopted: Record | None = None
        """The last checkpoint that another rank chose in place of this one's."""

    def checkpoints(self, choose: Callable[[str], str]) -> Iterator[Checkpoint]:
        while True:
            own = self._wait_for_next()
            chosen = choose(_name_of(own.record) if own else _END)
            if chosen == _END:
                return
            if own and chosen == _name_of(own.record):
                opened: InRun | None = InRun(self._storages[self._arrivals.catalog.storage.location], own)
            else:
                opened = self._adopt(chosen, own)
            if opened:
                self._selection.note_yielded(opened.entry.record)
                opened.warn_if_unhealthy()
                yield Checkpoint._of(opened)

    def _adopt(self, chosen: str, own: Entry | None) -> InRun | None:
        """Even one that has been pruned is opened, or this rank would be a turn ahead. None if the run is gone."""
        if own:
            self._queue.appendleft(own)
        number, deadline = int(chosen.partition("/")[0]), time.monotonic() + _MOST_PATIENCE
        while True:
            for storage in self._storages.values():
                with attempting(f"follow {self._location}"), contextlib.suppress(FileNotFoundError, DamagedError):
                    record = read_record(storage, number)
                    if _name_of(record) != chosen:
                        return None
                    self._adopted = record
                    return InRun(storage, combine(record, {}))
            if time.monotonic() > deadline:  # A network file system may show a new record late.
                return None
            time.sleep(_LONGEST_PAUSE)

    def _wait_for_next(self) -> Entry | None:
        since = time.monotonic()
        while True:
            waited = time.monotonic() - since
            is_last = waited >= self._timeout or self._has_finished
            entry = self._next_unless_unreachable(math.inf if is_last else waited)
            if entry is None and is_last and self._outage:
                raise self._outage
            if entry or is_last:
                return entry
            pause = min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            time.sleep(min(pause, self._timeout - waited))

    def _next_unless_unreachable(self, waited: float) -> Entry | None:
        try:
            with attempting(f"follow {self._location}"):
                entry = self._next(waited)
                if self._until_finished and waited >= _SEARCH_AFTER:  # One more look follows, for its last save.
                    self._has_finished = job_state(self._arrivals.catalog.storage) == "finished"
        except CheckpointError as error:
            if not _is_temporary(error.__cause__):
                raise
            if self._outage is None:
                warn(FallbackWarning(f"{error}. It is tried again."))
            self._outage = error
            return None
        self._outage = None
        return entry

    def _next(self, waited: float) -> Entry | None:
        # A queue that is left from before an outage may no longer hold the latest.
        if self._latest_only or not self._queue:
            self._queue.extend(self._selection.unseen(self._look(waited)))
        while self._queue:
            entry = self._take_newest() if self._latest_only else self._take_oldest()
            if entry and _is_up_to(entry.record, self._adopted):
                continue
            if entry and self._selection.wants(entry.record, latest_only=self._latest_only):
                return entry
        return None

    def _take_oldest(self) -> Entry | None:
        entry = self._as_it_is_now(self._queue[0])  # If this raises, the entry stays in the queue.
        self._queue.popleft()
        return entry

    def _take_newest(self) -> Entry | None:
        """The older entries are dropped, unless the newest has been removed."""
        entry = self._as_it_is_now(self._queue[-1])
        if entry:
            self._queue.clear()
        else:
            self._queue.pop()
        return entry

    def _look(self, waited: float) -> Found:
        if not self._has_listed:
            found = self._arrivals.relist()
            self._has_listed = True
            return found
        if waited < min(_SEARCH_AFTER, self._timeout):
            return self._arrivals.poll()
        return self._arrivals.search(exhaustive=waited >= self._timeout)

    def _as_it_is_now(self, entry: Entry) -> Entry | None:
        """None if it has been removed while it waited in the queue."""
        catalog = self._arrivals.catalog
        if is_removed(catalog.storage, entry.number) or is_wiped(catalog.storage, entry.record):
            return None
        entry = catalog.entry(entry.number) or entry
        return catalog.refresh().entry(entry.number) if seems_thinned(catalog.storage, entry) else entry


def _is_past(record: Record, other: Record | None) -> bool:
    return other is None or record.sequence > other.sequence


def _is_up_to(record: Record, other: Record | None) -> bool:
    return other is not None and record.training_id == other.training_id and not _is_past(record, other)


def _name_of(record: Record) -> str:
    return f"{record.number}/{record.id}"


def _is_temporary(error: BaseException | None) -> bool:
    """A network file system says ESTALE of a folder that another machine has replaced."""
    return isinstance(error, UnreachableError) or getattr(error, "errno", None) == errno.ESTALE


def _whole_run(location: Location) -> str:
    if not isinstance(location, (str, os.PathLike)):
        raise TypeError(f"follow takes the path or URL of a run, not a {type(location).__name__}.")
    with attempting(f"follow {os.fspath(location)}"):
        run, at = split_source(location)
        if at is not None and (at in ("latest", "best") or stat_of(run)):
            raise ValueError(f"{location} names one checkpoint, and follow takes a whole run: {run}")
    return os.fspath(location)


def _seconds_to_wait(timeout: float | Duration | None) -> float:
    if timeout is None:
        return math.inf
    if not isinstance(timeout, (int, float)):
        return seconds_of(timeout, "timeout")
    if not timeout >= 0:
        raise ValueError(f"timeout={timeout!r} must be 0 or more seconds, a time such as '10min', or None.")
    return timeout
