"""`check_resume`: find out whether a training script resumes exactly, and where it does not."""

import fnmatch
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorkeep.blocks.hashing import hash_draft
from tensorkeep.errors import CheckpointError, MismatchError, StateWarning, warn
from tensorkeep.format.record import RNG_PART
from tensorkeep.format.tree import TENSOR_KINDS, Node, State, arrays, path_text, walk
from tensorkeep.messages import bullet_lines
from tensorkeep.run.run import Run, step_observers
from tensorkeep.saving.parts import parts_to_save
from tensorkeep.state.capture import capture
from tensorkeep.values.arguments import listed
from tensorkeep.values.compare import Shown, shown_values

logger = logging.getLogger("tensorkeep")

_LOGGED = "logged "
_GPUS_IN_USE = f"{RNG_PART}/in_use"
"""It depends on the memory that torch has cached during earlier runs in the process."""

_Values = dict[int, dict[str, object]]
"""After each step, every tracked and logged value, or its hashes."""


@dataclass
class _Trace:
    values: _Values = field(default_factory=dict)
    essential: set[str] = field(default_factory=set)
    """The values that may be weights or random state. If these differ, the training itself is not deterministic."""


class _Interrupted(BaseException):
    """Leaves the user's function as a preemption would, past any `except Exception`."""


def check_resume(
    train: Callable[[str], object], *, stop_at: Iterable[int] = (3, 4), until: int = 8, ignore: str | Iterable[str] = ()
) -> None:
    """Check that a training resumes exactly. Raises `MismatchError` with the first step and values that differ.

    The training is run twice without a break, in temporary folders, and then once more with interruptions. A value that
    differs even between the two unbroken runs, such as a time, is left out and reported, unless it may be a weight or
    the state of a generator.

    Args:
        train: A function of a location. It seeds, builds everything afresh, and trains in a `Run` at that location,
            with `steps` or `end_step`.
        stop_at: The steps after which the training is interrupted. They are at least 1, and below `until`.
        until: The last step to compare.
        ignore: Globs over the paths that are reported, such as "env/*_time" or "logged speed".

    Example:
        def train(location):
            torch.manual_seed(0)
            model = torch.nn.Linear(4, 1)
            optimizer = torch.optim.Adam(model.parameters())
            with tensorkeep.Run(location) as run:
                run.track(model=model, optimizer=optimizer)
                for step in run.steps(100):
                    optimizer.zero_grad()
                    model(torch.randn(8, 4)).square().mean().backward()
                    optimizer.step()

        tensorkeep.check_resume(train)
    """
    globs = listed(ignore)
    stops = sorted(set(stop_at))
    if not stops or not 0 < stops[0] <= stops[-1] < until:
        raise ValueError(f"stop_at={stops} must name steps from 1 up to, but not including, until={until}.")
    with tempfile.TemporaryDirectory(prefix="tensorkeep-") as folder:
        first, second = (_trace(train, os.path.join(folder, name), until, globs) for name in ("first", "second"))
        last_step = max(first.values, default=0)
        if last_step <= stops[0]:
            raise CheckpointError(
                f"train() ended at step {last_step}, so there is nothing to interrupt. It must use "
                f"Run(location) with steps() or end_step(), and go past step {stops[0]}."
            )
        noise = _noise(first, second)
        _compare(
            first.values,
            second.values,
            noise,
            "Two unbroken runs",
            "This is not the resume's doing. Seed inside train(), and use deterministic algorithms. "
            "Pass ignore= for a value that has no effect on the training.",
        )
        _announce_left_out(sorted(noise))
        resumed: _Values = {}
        for stop in (*stops, until):
            if stop > max(resumed, default=0):
                segment = _trace(train, os.path.join(folder, "interrupted"), stop, globs).values
                repeated = segment.keys() & resumed.keys()
                if repeated:
                    raise MismatchError(
                        f"After an interruption, train() did step {min(repeated)} again. "
                        "Start from run.resume(), or use run.steps()."
                    )
                resumed |= segment
        remedy = "Something that decides these is not tracked. Track it, with Attributes or ResumableLoader if need be."
        _compare(first.values, resumed, noise, f"An unbroken run and one interrupted after {stops}", remedy)


def _trace(train: Callable[[str], object], location: str, stop: int, ignore: list[str]) -> _Trace:
    """Train in the location, note the values after each step, and save and interrupt after step `stop`."""
    trace = _Trace()

    def observe(run: Run, parts: Mapping[str, Any], step: int) -> None:
        if step in trace.values or (run.resumed_from and step == run.resumed_from.step):
            return
        draft = capture(parts_to_save(parts, None)).draft
        values: dict[str, object] = {path_text(item.path): item.hashes for item in hash_draft(draft).arrays}
        values |= {path_text(path): value for path, value in shown_values(draft.tree).items()}
        values |= {
            _LOGGED + name: repr(curve[-1]) for name, (steps, curve) in run.history().items() if steps[-1] == step
        }
        trace.values[step] = {
            name: value for name, value in values.items() if not _matches(name, [*ignore, _GPUS_IN_USE])
        }
        trace.essential.update(_essential_names(draft.tree))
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


def _matches(name: str, globs: list[str]) -> bool:
    """A glob that names a part or a container covers all that is in it."""
    return any(fnmatch.fnmatchcase(name, glob) or fnmatch.fnmatchcase(name, f"{glob}/*") for glob in globs)


def _essential_names(tree: Node) -> Iterator[str]:
    """Every tensor, and the state of every generator. Without a module, NumPy's arrays may be the weights too."""
    nodes = list(walk(tree))
    has_module = any(isinstance(node, State) and node.kind == "module" for _, node in nodes)
    weight_kinds = TENSOR_KINDS if has_module else (*TENSOR_KINDS, "ndarray")
    for path, node in nodes:
        if path == (RNG_PART,) or (isinstance(node, State) and node.kind == "generator"):
            yield from (path_text(inner) for inner, _ in walk(node, path))
    yield from (path_text(path) for array, path in arrays(tree).items() if array.kind in weight_kinds)


def _noise(first: _Trace, second: _Trace) -> set[str]:
    """The values that differ between any two runs, and so say nothing about a resume."""
    steps = first.values.keys() & second.values.keys()
    differing = {name for step in steps for name in _differing(first.values[step], second.values[step])}
    return differing - first.essential - second.essential


def _announce_left_out(names: list[str]) -> None:
    heading = "check_resume leaves these out, since they differ between two unbroken runs:"
    if any(not name.startswith(_LOGGED) for name in names):
        warn(StateWarning(f"{heading}{bullet_lines(names)}\nIf that is as it should be, name them in ignore=."))
    elif names:  # Most scripts log a timing, and a warning would fail a test that turns warnings into errors.
        logger.warning("%s%s", heading, bullet_lines(names))


def _differing(first: dict[str, object], second: dict[str, object]) -> list[str]:
    return [name for name in first | second if first.get(name) != second.get(name)]


def _compare(first: _Values, second: _Values, noise: set[str], runs: str, remedy: str) -> None:
    for step in sorted(first.keys() | second.keys()):
        if step not in first or step not in second:
            raise MismatchError(f"{runs} part at step {step}, which only one of them reaches.\n{remedy}")
        lines = []
        for name in _differing(first[step], second[step]):
            one, other = first[step].get(name), second[step].get(name)
            if name not in noise:
                one, other = (value.text if isinstance(value, Shown) else value for value in (one, other))
                lines.append(f"{name}: {one} and {other}" if isinstance(one, str) else name)
        if lines:
            raise MismatchError(f"{runs} first differ after step {step}, in:{bullet_lines(lines)}\n{remedy}")
