"""Print tables, JSON and progress. Names come from users and files, so all text passes through `printable`."""

import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Any

import typer

from tensorkeep.blocks.contents import Progress
from tensorkeep.sources.sweeps import FoundRuns, Problem, gather_runs
from tensorkeep.sources.text import printable, table_lines

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]
SOURCE_HELP = "A run, RUN@latest, RUN@best, RUN@STEP, RUN@#NUMBER, RUN@PIN, FOLDER@best, or a file."
PART_HELP = "Only this part, a path inside one, or a submodule, such as model/encoder.layer.3."
DTYPE_HELP = "Cast floating-point tensors to this dtype, such as bfloat16."
CHECKPOINT_HELP = "RUN@latest, RUN@best, RUN@STEP, RUN@#NUMBER, RUN@PIN or FOLDER@best."


def say(text: str = "", *, error: bool = False) -> None:
    """Print text that may have several lines. If it must stay one line, pass it through `printable` first."""
    typer.echo("\n".join(map(printable, text.split("\n"))), err=error)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> None:
    """Print aligned columns. `right` holds the positions of those that are aligned to the right.

    This does not use rich, which takes longer over a thousand rows than `ls` may take in all.
    """
    title, *lines = table_lines([header, *rows], right)
    if title:
        typer.secho(title, bold=True)
    if lines:
        typer.echo("\n".join(lines))


def print_json(value: Any) -> None:
    """Print strict JSON. A dataclass becomes an object, so the names of its fields are part of the interface."""
    typer.echo(json.dumps(_jsonable(value), indent=2))


def _jsonable(value: Any) -> Any:
    """Whatever JSON cannot hold, including NaN and the infinities, becomes a string."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, dict):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_jsonable(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {field.name: _jsonable(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return str(value)


def report(summary: Any, sentence: str, as_json: bool) -> None:
    """Print a command's result: the summary as JSON, or else the sentence."""
    if as_json:
        print_json(summary)
    else:
        say(printable(sentence))


def named_runs(locations: Sequence[str]) -> FoundRuns:
    """The runs that a command's arguments stand for."""
    found = gather_runs(locations)
    for location in found.left_out:
        say(printable(f"{location} holds no run, and is left out."), error=True)
    return found


def report_problems(problems: Sequence[Problem]) -> None:
    for problem in problems:
        say(printable(str(problem)), error=True)


@contextlib.contextmanager
def progress_bar(label: str, total: int | None, *, in_bytes: bool = True) -> Iterator[Progress]:
    """Show a bar on standard error, if that is a terminal. Yields the function that advances it."""
    from rich import console, progress

    columns: list[progress.ProgressColumn] = [progress.TextColumn(label), progress.BarColumn()]
    if in_bytes:
        columns += [progress.DownloadColumn(), progress.TransferSpeedColumn()]
    else:
        columns.append(progress.MofNCompleteColumn())
    columns.append(progress.TimeRemainingColumn())
    stderr = console.Console(stderr=True)
    with progress.Progress(*columns, console=stderr, transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)
