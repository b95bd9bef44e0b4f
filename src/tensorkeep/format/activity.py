"""What a job says of itself: its heartbeat, the rows that it has not saved yet, and the requests to it.

None of this is part of a checkpoint, but a record has the `Cost` of its save and the `Accounts` up to it.
"""

from typing import Literal

import msgspec

from tensorkeep.format.seal import FORMAT

JOB_FOLDER = ".tensorkeep-job"
HEARTBEAT = f"{JOB_FOLDER}/heartbeat.json"
PAGE_PREFIX, REQUEST_PREFIX = "rows-", "request-"

State = Literal["running", "finished", "stopped", "failed", "unknown"]
Activity = Literal["training", "repeated", "waiting", "starting", "down"]
ACTIVITIES: tuple[Activity, ...] = ("training", "repeated", "waiting", "starting", "down")


class Cost(msgspec.Struct, frozen=True, omit_defaults=True):
    """In seconds."""

    waited: float = 0.0
    """For the copy."""
    seconds: float = 0.0
    """Until the data files were written."""
    slowest_rank: int = 0
    slowest_host: str = ""


class Accounts(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where the seconds from `began` to `until` have gone, over all the jobs of a run."""

    began: float
    until: float
    training: float = 0.0
    repeated: float = 0.0
    """Training that was lost, because a later resume went back."""
    waiting: float = 0.0
    """For saves."""
    starting: float = 0.0
    down: float = 0.0
    """Between jobs."""
    repeated_steps: int = 0
    jobs: int = 0
    failures: int = 0
    """The jobs that failed or were killed."""


class Saved(msgspec.Struct, frozen=True):
    step: int
    time: float


class MirrorState(msgspec.Struct, frozen=True, omit_defaults=True):
    latest: Saved | None = None
    lag: float = 0.0
    problem: str | None = None


class Answer(msgspec.Struct, frozen=True, omit_defaults=True):
    """To a request for a save."""

    step: int
    number: int | None = None
    problem: str | None = None


class Process(msgspec.Struct, frozen=True):
    host: str
    pid: int
    namespace: str
    """Only processes that share this and the host can see each other."""


class Heartbeat(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    requires: list[str] = []
    job: str
    process: Process
    state: State
    reason: str | None = None
    interval: float
    """The seconds until the next one."""
    listens: bool = False
    """Whether the job ends steps, and so can act on requests."""
    step: int = 0
    total: int | None = None
    stepped_at: float | None = None
    seconds_per_step: float | None = None
    longest_step: float = 0.0
    saved: Saved | None = None
    save_problem: str | None = None
    save_waited: float | None = None
    save_seconds: float | None = None
    save_bytes: int | None = None
    """These three are the means over the last few saves."""
    free_bytes: int | None = None
    room_problem: str | None = None
    """Why the disk will be too small."""
    mirror: MirrorState | None = None
    accounts: Accounts
    answers: dict[str, Answer] = {}


class Page(msgspec.Struct, frozen=True, kw_only=True):
    """Logged rows, packed as in a checkpoint's history."""

    format: int = FORMAT
    requires: list[str] = []
    after: str | None
    """The id of the last save that was durable when this was written."""
    instead_of: str | None = None
    """That of the run's latest save, when the job went back to an earlier one."""
    names: list[str]
    rows: bytes


class Wish(msgspec.Struct, frozen=True, kw_only=True):
    """What a request asks of a job."""

    format: int = FORMAT
    requires: list[str] = []
    job: str
    action: Literal["save", "stop"]
    pin: str | None = None
