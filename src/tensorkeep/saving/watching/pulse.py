"""Show others that a job lives. A thread of rank 0 writes its heartbeat and its unsaved rows, and looks for requests.

None of this may harm the training, so a write that fails is only left out.
"""

import contextlib
import logging
import os
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator

from msgspec.structs import replace

from tensorkeep.at_exit import forget_at_exit, tell_at_exit
from tensorkeep.catalog.liveness import read_unless_torn, this_process
from tensorkeep.errors import Preempted
from tensorkeep.format.activity import HEARTBEAT, Heartbeat, MirrorState, Saved, State
from tensorkeep.format.names import random_id
from tensorkeep.format.record import Record
from tensorkeep.format.seal import seal_json
from tensorkeep.job.job import Job
from tensorkeep.job.progress import Progress, rounded
from tensorkeep.saving.journal import Journal
from tensorkeep.saving.watching.pages import Pages
from tensorkeep.saving.watching.report import SaveReport
from tensorkeep.saving.watching.requests import Requests
from tensorkeep.storage.patience import PATIENCE, impatient
from tensorkeep.values.secrets import redacted_text

logger = logging.getLogger("tensorkeep")

_IN_A_FOLDER, _IN_A_BUCKET = (0.5, 5.0), (10.0, 30.0)
"""The seconds between two looks for requests, and between two heartbeats."""
_SAVES_AVERAGED = 5
_LONGEST_REASON = 300

_beating: dict[str, "Pulse"] = {}
"""By run. A notebook's cell makes a new `Run` while the last one is still there."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_beating.clear)


class Pulse:
    """A *job*, as others see it, lasts from `begin` to `end`. Then another may begin."""

    def __init__(self, job: Job, progress: Progress, journal: Journal) -> None:
        self._job, self._progress = job, progress
        self._storage = impatient(job.storage, min(PATIENCE, job.options.timeout))
        self._look_every, self._beat_every = _IN_A_BUCKET if job.storage.traits.slow_requests else _IN_A_FOLDER
        self._pages = Pages(journal, self._storage)
        self.state: State = "unknown"
        self._reason: str | None = None
        self._id = ""
        self._earlier_id: str | None = None
        """That of the job whose heartbeat was there when this one began."""
        self.listens = False
        self.stopped_by: str | None = None
        """What is ending the job before its last step."""
        self.is_abandoned = False
        """Whether its `Run` has been dropped without being closed."""
        self.saved: Record | None = None
        """The last durable save of the line that is being trained."""
        self._left_behind: Record | None = None
        """The run's latest checkpoint, if the last resume took an earlier one."""
        self._reports: deque[SaveReport] = deque(maxlen=_SAVES_AVERAGED)
        self._wake = threading.Event()
        self.requests = Requests("", self._wake.set)
        self._writing = threading.RLock()
        self._thread: threading.Thread | None = None
        self._free_bytes: int | None = None
        self.room_problem: str | None = None
        self._mirrored: Saved | None = None
        self._old_errors: list[BaseException] = []
        """Those from before the job, as when it runs inside an `except` block."""
        self._is_settled = True
        """False while the exit of the process may yet show how the job has ended."""

    def begin(self) -> None:
        """Call this with the run locked."""
        identity = self._job.storage.identity
        if identity in _beating:
            _beating[identity].abandon()
        last = None
        if self._job.leads:
            with _harmless():
                last = read_unless_torn(self._storage, HEARTBEAT, Heartbeat)
        self._progress.open_accounts(last, self.saved)
        self._mirrored = last.mirror.latest if last and last.mirror else None
        self._id, self._earlier_id, self._wake = random_id()[:16], last.job if last else None, threading.Event()
        self.requests = Requests(self._id, self._wake.set)
        self.state, self._reason, self._old_errors, self._is_settled = "running", None, _current_errors(), False
        if not isinstance(sys.exc_info()[1], Preempted):  # A save on the way out does not finish the training.
            self.stopped_by = None
        _beating[identity] = self
        tell_at_exit(self._end_at_exit)
        if self._job.leads:
            with _harmless():
                self._write()
            thread = threading.Thread(target=self._work, args=[self._id], name="tensorkeep-pulse", daemon=True)
            with contextlib.suppress(RuntimeError):  # No thread is to be had, as in an `atexit` handler.
                thread.start()
                self._thread = thread

    def go_on_from(self, record: Record | None, latest: Record | None = None) -> None:
        """The rows that were logged after this checkpoint so far are those that the journal now has."""
        self.saved = record
        self._left_behind = latest if record and latest and latest.save_id != record.save_id else None
        self._pages.begin_again()

    def end(self, error: BaseException | None = None) -> None:
        """Without an `error`, the job has finished, unless an exception is on its way up or has ended the script."""
        if self._is_settled or (self.state == "running" and _beating.get(self._job.storage.identity) is not self):
            return  # The second is so in a forked child.
        error = error or self._new_error()
        # A loop that was left may be followed by an exception, or by `close`.
        self._is_settled = not isinstance(error, GeneratorExit)
        self._stop(*_ending(error, self.stopped_by))
        if self._is_settled:
            forget_at_exit(self._end_at_exit)
        if self._job.leads:
            with _harmless(), self._writing:
                if not self._is_superseded():
                    self._write(is_last=True)

    def abandon(self) -> None:
        """The script has gone on without closing its `Run`, so an exception that it meets is not this job's."""
        self._old_errors += _current_errors()
        self.end()

    def _end_at_exit(self, error: BaseException | None) -> None:
        """A loop that was left stays so, since `sys.exit(1)` in it cannot be told from a `break`."""
        self.end(error or self._new_error() or (GeneratorExit() if self.state == "stopped" else None))

    def _new_error(self) -> BaseException | None:
        return next((error for error in _current_errors() if error not in self._old_errors), None)

    def heartbeat(self) -> Heartbeat:
        """From memory."""
        progress, mirror, saved = self._progress, self._job.mirror, self.saved
        reports = list(self._reports.copy())
        durable = [report for report in reports if report.outcome == "durable"]
        if mirror and mirror.known_latest:
            self._mirrored = Saved(mirror.known_latest.record.step, mirror.known_latest.record.time)
        return Heartbeat(
            job=self._id,
            process=this_process(),
            state=self.state,
            reason=self._reason,
            interval=self._beat_every,
            listens=self.listens,
            step=progress.step,
            total=progress.total,
            stepped_at=time.time() - progress.seconds_since_step if self.listens else None,
            seconds_per_step=progress.seconds_per_step,
            longest_step=progress.longest_step,
            saved=Saved(saved.step, saved.time) if saved else None,
            save_problem=_shortened(reports[-1].problem) if reports else None,
            save_waited=statistics.mean(report.waited for report in durable) if durable else None,
            save_seconds=statistics.mean(report.seconds for report in durable) if durable else None,
            save_bytes=sum(report.written for report in durable) // len(durable) if durable else None,
            free_bytes=self._free_bytes,
            room_problem=_shortened(self.room_problem),
            mirror=MirrorState(self._mirrored, mirror.lag, _shortened(mirror.problem)) if mirror else None,
            accounts=rounded(progress.accounts),
            answers={name: replace(it, problem=_shortened(it.problem)) for name, it in self.requests.answers.items()},
        )

    def note_report(self, report: SaveReport) -> None:
        """The first outcome, and any change of it, is told at once."""
        is_news = not self._reports or self._reports[-1].outcome != report.outcome
        self._reports.append(report)
        if is_news:
            self.beat_soon()

    def beat_soon(self) -> None:
        self._wake.set()

    def _stop(self, state: State, reason: str | None) -> None:
        self.state, self._reason, self.listens = state, reason, False
        self._progress.close_accounts()
        self.requests.wants_stop = False
        if _beating.get(self._job.storage.identity) is self:
            del _beating[self._job.storage.identity]
        self._wake.set()
        thread, self._thread = self._thread, None
        if thread and thread is not threading.current_thread():
            thread.join(PATIENCE)

    def _work(self, job: str) -> None:
        wake, requests = self._wake, self.requests
        next_beat = time.monotonic() + self._beat_every
        while True:
            is_woken = wake.wait(self._look_every)
            wake.clear()
            if self._id != job or self.state != "running":
                return
            if self.is_abandoned:
                self.abandon()
                return
            with _harmless():
                if self.listens:
                    requests.look(self._storage)
            if is_woken or time.monotonic() >= next_beat:
                next_beat = time.monotonic() + self._beat_every
                with _harmless(), self._writing:
                    if self._is_superseded():
                        self._stop("unknown", None)
                    elif self.state == "running":
                        self._write()

    def _is_superseded(self) -> bool:
        """Whether a later job has begun, as after this one's loop was left in a notebook."""
        other = read_unless_torn(self._storage, HEARTBEAT, Heartbeat)
        return other is not None and other.job not in (self._id, self._earlier_id)

    def _write(self, *, is_last: bool = False) -> None:
        self._free_bytes = self._storage.free_bytes()
        with _harmless():  # Whoever sees that the job has ended must find its last rows.
            self._pages.write(self.saved, self._left_behind if self._progress.has_gone_on else None, is_last=is_last)
        self._storage.overwrite(HEARTBEAT, seal_json(self.heartbeat()))


def _current_errors() -> list[BaseException]:
    """The exception that is being handled, and the last that nothing caught."""
    return [error for error in (sys.exc_info()[1], getattr(sys, "last_value", None)) if error is not None]


def _ending(error: BaseException | None, stopped_by: str | None) -> tuple[State, str | None]:
    if stopped_by and not isinstance(error, Exception):
        return "stopped", f"by {stopped_by}"
    if isinstance(error, (Preempted, KeyboardInterrupt)):
        return "stopped", "interrupted"
    if isinstance(error, GeneratorExit):
        return "stopped", "the loop was left before its last step"
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished", None
    return "failed", _shortened(f"{type(error).__name__}: {error}".removesuffix(": "))


def _shortened(problem: str | None) -> str | None:
    text = problem and " ".join(redacted_text(problem[: 10 * _LONGEST_REASON]).split())[:_LONGEST_REASON]
    return text and text.encode(errors="replace").decode()


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.debug("The job's heartbeat was left out: %s", error)
