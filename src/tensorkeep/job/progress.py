"""How far a job has got, how fast it goes, and where its time has gone."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from tensorkeep.format.activity import ACTIVITIES, Accounts, Activity, Heartbeat
from tensorkeep.format.record import Record

_MARK_EVERY, _MARKS = 5.0, 120
"""The pace is that of the last ten minutes, or of the last 120 steps if those took longer."""


class Progress:
    """The training thread changes it, and any thread may read it."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self.step = 0
        self.total: int | None = None
        self.longest_step = 0.0
        """In seconds. It may be one with a validation, but not the first after a resume, which may compile."""
        self.first_step = 0.0
        self.has_gone_on = False
        """Whether a step has been ended or saved since the last resume."""
        self._before_going_back: tuple[int, float, int] | None = None
        """The step at which the running job resumed, with the seconds and the steps that this would have it repeat."""
        self._ready_at = self._opened_at = now()
        self._stepped_at: float | None = None
        self._marks: deque[tuple[int, float]] = deque(maxlen=_MARKS)
        self._next_mark = 0.0
        self._made_at: float | None = now()
        """None once the accounts have been opened."""
        self._resumed: tuple[Record | None, float] | None = None
        """What was resumed while the accounts were closed, and when."""
        self._ledger: tuple[Accounts, Activity | None, float] = Accounts(0, 0), None, 0.0
        """The accounts up to some moment, the activity since, and that moment. One value, so that it is never torn."""

    # Steps

    def note_step(self, step: int) -> None:
        now, before = self._now(), self._stepped_at
        if before is None:
            self.first_step, self.has_gone_on = now - self._ready_at, True
        elif now - before > self.longest_step:
            self.longest_step = now - before
        self.step, self._stepped_at = step, now
        if now >= self._next_mark:
            self._marks.append((step, now))
            self._next_mark = now + _MARK_EVERY

    def note_save(self, step: int) -> None:
        self.step, self.has_gone_on = max(self.step, step), True

    @property
    def seconds_since_step(self) -> float:
        """Before the first step, since the job was ready for it."""
        return self._now() - max(self._stepped_at or 0.0, self._ready_at, self._opened_at)

    @property
    def seconds_per_step(self) -> float | None:
        marks, step, stepped_at = self._marks.copy(), self.step, self._stepped_at
        if not marks or stepped_at is None or step <= marks[0][0]:
            return None
        return (stepped_at - marks[0][1]) / (step - marks[0][0])

    def note_resume(self, record: Record | None, step: int) -> None:
        if self._ledger[1]:
            self._undo_idle_resume()
            self._before_going_back = self.step, *self._go_back_to(record, self.step)
        else:
            self._resumed = record, self._now()
        self.step, self.has_gone_on = step, False
        self._forget_pace()

    def _undo_idle_resume(self) -> None:
        """A resume that no training has followed, as of the best weights for a test, has lost nothing."""
        before, self._before_going_back = self._before_going_back, None
        if before and not self.has_gone_on:
            self.step, lost, steps = before
            self._count_as_repeated(-lost, -steps)

    def _forget_pace(self) -> None:
        self._ready_at, self._stepped_at, self._next_mark = self._now(), None, 0.0
        self._marks.clear()

    # The accounts

    @property
    def accounts(self) -> Accounts:
        accounts, activity, since = self._ledger
        if activity is None:
            return accounts
        return _adding(replace(accounts, until=time.time()), **{activity: self._now() - since})

    def open_accounts(self, last: Heartbeat | None, parent: Record | None) -> None:
        """Go on with those of the last job. The record's are later if that was killed between two heartbeats."""
        now = self._now()
        resumed, self._resumed = self._resumed, None
        ready_at = resumed[1] if resumed else now if self._made_at is None else self._made_at
        starting, training = 0.0 if self._made_at is None else ready_at - self._made_at, now - ready_at
        began = time.time() - starting - training
        known = [Accounts(began, began), *(place.accounts for place in (last, parent) if place and place.accounts)]
        earlier = max(known[1:] or known, key=lambda accounts: accounts.until)
        # This job may have been made while the last one still ran.
        gap = max(0.0, time.time() - earlier.until)
        training = min(training, gap)
        starting = min(starting, gap - training)
        has_failed = last is not None and last.state in ("running", "failed")
        accounts = _adding(earlier, down=gap - training - starting, starting=starting, jobs=1, failures=int(has_failed))
        self._ledger, self._made_at, self._opened_at = (accounts, "training", now), None, now
        self._ready_at = ready_at
        if resumed:
            self._go_back_to(resumed[0], last.step if last else 0)
        self._ledger = _adding(self._ledger[0], training=training), "training", self._ledger[2]

    def close_accounts(self) -> None:
        self._undo_idle_resume()
        self._ledger = self.accounts, None, 0.0
        self._forget_pace()

    def turn_to(self, activity: Activity, *, since: float | None = None) -> None:
        """`since` is the moment at which it began, if that was earlier."""
        accounts, before, began = self._ledger
        if before:
            since = self._now() if since is None else max(since, began)
            self._ledger = _adding(accounts, **{before: since - began}), activity, since

    def _go_back_to(self, record: Record | None, from_step: int) -> tuple[float, int]:
        kept = record.accounts.training if record and record.accounts else 0.0
        lost, steps = max(0.0, self.accounts.training - kept), max(0, from_step - (record.step if record else 0))
        self._count_as_repeated(lost, steps)
        return lost, steps

    def _count_as_repeated(self, seconds: float, steps: int) -> None:
        accounts = _adding(self.accounts, training=-seconds, repeated=seconds, repeated_steps=steps)
        self._ledger = accounts, self._ledger[1], self._now()


def rounded(accounts: Accounts) -> Accounts:
    """To milliseconds, which keeps a record short."""
    return replace(accounts, **{name: round(getattr(accounts, name), 3) for name in ("began", "until", *ACTIVITIES)})


def _adding(accounts: Accounts, **amounts: Any) -> Accounts:
    return replace(accounts, **{name: getattr(accounts, name) + amount for name, amount in amounts.items()})
