"""`check_resume`: find out whether a training script resumes exactly, and where it does not."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensorkeep.blocks.hashing import hash_draft
from tensorkeep.errors import CheckpointError, MismatchError, bullet_lines
from tensorkeep.format.tree import path_text
from tensorkeep.run.parts import capture
from tensorkeep.run.run import Run, step_observers
from tensorkeep.values.compare import small_values

_Trace = dict[int, dict[str, object]]
"""After each step, every tracked and logged value, or its hashes."""

_LOGGED = "logged "


class _Interrupted(BaseException):
    """Leaves the user's function as a preemption would, past any `except Exception`."""


def check_resume(train: Callable[[str], object], *, stop_at: Iterable[int] = (3, 4), until: int = 8) -> None:
    """Raise `MismatchError`, naming the first step and values that differ, unless a resume is exact.

    `train(location)` seeds, builds everything afresh, and trains in a `Run(location)` with `steps` or `end_step`. It is
    run twice up to step `until`, and then once more with an interruption after each step of `stop_at`.
    """
    stops = sorted(set(stop_at))
    if not stops or not 0 < stops[0] <= stops[-1] < until:
        raise ValueError(f"stop_at={stops} must name steps from 1 up to, but not including, until={until}.")
    with tempfile.TemporaryDirectory(prefix="tensorkeep-") as folder:
        first, second = (_trace(train, os.path.join(folder, name), until) for name in ("first", "second"))
        if max(first, default=0) <= stops[0]:
            raise CheckpointError(
                f"train() ended at step {max(first, default=0)}, so there is nothing to interrupt. It must use "
                f"Run(location) with steps() or end_step(), and go past step {stops[0]}."
            )
        # A logged time differs between any two runs, and says nothing about the state.
        noise = {
            name for step in first for name in _differing(first[step], second.get(step, {})) if name.startswith(_LOGGED)
        }
        _compare(
            first,
            second,
            noise,
            "Two unbroken runs",
            "This is not the resume's doing. Seed inside train(), and use deterministic algorithms.",
        )
        resumed: _Trace = {}
        for stop in (*stops, until):
            if stop > max(resumed, default=0):
                segment = _trace(train, os.path.join(folder, "interrupted"), stop)
                repeated = segment.keys() & resumed.keys()
                if repeated:
                    raise MismatchError(
                        f"After an interruption, train() did step {min(repeated)} again. "
                        "Start from run.resume(), or use run.steps()."
                    )
                resumed |= segment
        remedy = "Something that decides these is not tracked. Track it, with Attributes or ResumableLoader if need be."
        _compare(first, resumed, noise, f"An unbroken run and one interrupted after {stops}", remedy)


def _trace(train: Callable[[str], object], location: str, stop: int) -> _Trace:
    trace: _Trace = {}

    def observe(run: Run, parts: Mapping[str, Any], step: int) -> None:
        if step in trace or (run.resumed_from and step == run.resumed_from.step):
            return
        draft = capture(parts, None)
        trace[step] = {path_text(item.path): item.hashes for item in hash_draft(draft).arrays}
        trace[step] |= {path_text(path): text for path, text in small_values(draft.tree)}
        trace[step] |= {
            _LOGGED + name: repr(values[-1]) for name, (steps, values) in run.history().items() if steps[-1] == step
        }
        if step >= stop:
            run.save(step, block=True)
            raise _Interrupted

    step_observers[os.path.realpath(location)] = observe
    try:
        train(location)
    except _Interrupted:
        pass
    finally:
        del step_observers[os.path.realpath(location)]
    return trace


def _differing(first: dict[str, object], second: dict[str, object]) -> list[str]:
    return [name for name in first | second if first.get(name) != second.get(name)]


def _compare(first: _Trace, second: _Trace, noise: set[str], runs: str, remedy: str) -> None:
    for step in sorted(first.keys() | second.keys()):
        if step not in first or step not in second:
            raise MismatchError(f"{runs} part at step {step}, which only one of them reaches.\n{remedy}")
        lines = []
        for name in _differing(first[step], second[step]):
            one, other = first[step].get(name), second[step].get(name)
            if name not in noise:
                lines.append(f"{name}: {one} and {other}" if isinstance(one, str) else name)
        if lines:
            raise MismatchError(f"{runs} first differ after step {step}, in:{bullet_lines(lines)}\n{remedy}")
