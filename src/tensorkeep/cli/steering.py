"""`tensorkeep save` and `stop`: ask a live job to act at the end of its step."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Annotated

import typer

from tensorkeep.catalog.liveness import read_heartbeat
from tensorkeep.catalog.select import check_pin_name
from tensorkeep.catalog.stored import source_name
from tensorkeep.cli.output import AsJson, report
from tensorkeep.errors import CheckpointError, NotFoundError
from tensorkeep.format.activity import JOB_FOLDER, REQUEST_PREFIX, Heartbeat, Wish
from tensorkeep.format.names import random_id
from tensorkeep.format.seal import seal_json
from tensorkeep.messages import format_duration
from tensorkeep.sources.runs import open_run, run_locations
from tensorkeep.storage.failures import attempting, delete_if_possible
from tensorkeep.storage.interface import Storage
from tensorkeep.storage.locations import open_storage
from tensorkeep.values.arguments import seconds_of

RunName = Annotated[str, typer.Argument(help="The run, or a framework's output folder.")]
Timeout = Annotated[str | None, typer.Option(metavar="TIME", help="Fail if the job has not acted by then.")]

_PAUSE, _PAUSE_IN_A_BUCKET = 0.1, 2.0


def save(
    run: RunName,
    pin: Annotated[str | None, typer.Option(metavar="NAME", help="Keep the checkpoint under this name.")] = None,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Have a live job save at the end of its step, and wait until that is durable.

    \b
    tensorkeep save runs/gpt2 --pin before-new-data
    """
    if pin is not None:
        check_pin_name(pin)
    seconds, (storage, beat) = _seconds(timeout), _live_job(run)
    with _request(storage, Wish(job=beat.job, action="save", pin=pin)) as name:
        beats = _heartbeats(storage, beat, seconds)
        answer = next((beat.answers[name] for beat in beats if name in beat.answers), None)
    if answer is None:
        raise CheckpointError(f"The job in {run} ended before it could act on the request.")
    if answer.number is None:
        raise CheckpointError(f"The save of step {answer.step} failed: {answer.problem}")
    source = source_name(storage, answer.number)
    if answer.problem:
        raise CheckpointError(f"Step {answer.step} is saved as {source}, but {answer.problem}")
    pinned = f", and pinned as {pin}" if pin else ""
    summary = {"source": source, "step": answer.step, "pin": pin}
    report(summary, f"Step {answer.step} is saved as {source}{pinned}.", as_json)


def stop(run: RunName, timeout: Timeout = None, as_json: AsJson = False) -> None:
    """Have a live job save and exit at the end of its step, and wait until it has. The same command resumes it later.

    \b
    tensorkeep stop runs/gpt2
    """
    seconds, (storage, beat) = _seconds(timeout), _live_job(run)
    with _request(storage, Wish(job=beat.job, action="stop")):
        last = next((beat for beat in _heartbeats(storage, beat, seconds) if beat.state != "running"), None)
    if last is None:
        raise CheckpointError(f"The job in {run} has ended, but another has begun there. Stop whatever restarts it.")
    if last.state == "failed":
        raise CheckpointError(f"The job in {run} failed before it could stop: {last.reason}")
    step = last.saved.step if last.saved else None
    saved = "Nothing is saved" if step is None else f"Step {step} is saved"
    report({"run": run, "state": last.state, "step": step}, f"{run} has {last.state}. {saved}.", as_json)


def _seconds(timeout: str | None) -> float:
    return math.inf if timeout is None else seconds_of(timeout, "--timeout")


def _live_job(run: str) -> tuple[Storage, Heartbeat]:
    with attempting(f"read the run {run}"):
        places = ((storage, read_heartbeat(storage)) for storage in map(open_storage, run_locations(run)))
        storage, beat = next((place for place in places if place[1]), (None, None))
    if storage is None or beat is None:
        open_run(run)  # This says why, if it is no run at all.
        raise NotFoundError(f"No job is running in {run}.")
    if beat.state != "running":
        raise NotFoundError(f"No job is running in {run}: the last one has {beat.state}.")
    if not beat.listens:
        raise CheckpointError(
            f"The job in {run} cannot be asked, since it does not say where its steps end. Have its loop use "
            "run.steps() or run.end_step()."
        )
    return storage, beat


@contextlib.contextmanager
def _request(storage: Storage, wish: Wish) -> Iterator[str]:
    """It is withdrawn at the end, unless the job has read it by then."""
    name = f"{JOB_FOLDER}/{REQUEST_PREFIX}{random_id()[:16]}.json"
    with attempting(f"leave a request in {storage.location}"):
        storage.overwrite(name, seal_json(wish))
    try:
        yield name
    finally:
        delete_if_possible(storage, name)


def _heartbeats(storage: Storage, first: Heartbeat, seconds: float) -> Iterator[Heartbeat]:
    """Those of the same job, up to its last."""
    deadline, beat = time.monotonic() + seconds, first
    while beat.state == "running":
        if time.monotonic() > deadline:
            raise CheckpointError(
                f"The job in {storage.location} has not acted within {format_duration(seconds)}. If it has read the "
                "request, it still will when its step ends."
            )
        time.sleep(_PAUSE_IN_A_BUCKET if storage.traits.slow_requests else _PAUSE)
        with attempting(f"read the run {storage.location}"):
            latest = read_heartbeat(storage)
            if latest is None and not storage.names(JOB_FOLDER):
                raise NotFoundError(f"{storage.location} has been deleted.")
        beat = latest or beat
        if beat.job != first.job:
            return
        yield beat
