"""Print tables, JSON and progress. Names come from users and files, so all of it passes through `plain`."""

import contextlib
import json
import math
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Any

import typer

from tensorkeep.blocks.contents import Progress

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]
SOURCE_HELP = "A run, RUN@latest, RUN@best, RUN@STEP, RUN@#NUMBER, RUN@PIN, or a file."
CHECKPOINT_HELP = "RUN@latest, RUN@best, RUN@STEP, RUN@#NUMBER or RUN@PIN."


def plain(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or start a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str = "", *, error: bool = False) -> None:
    typer.echo("\n".join(map(plain, text.split("\n"))), err=error)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> None:
    """Laid out by hand: rich takes longer over a thousand rows than `ls` may take in all."""
    cells = [[plain(cell) for cell in row] for row in (header, *rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    lines = [
        "  ".join(
            c.rjust(w) if n in right else c.ljust(w) for n, (c, w) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]
    if lines[0]:
        typer.secho(lines[0], bold=True)
    if rows:
        typer.echo("\n".join(lines[1:]))


def print_json(value: Any) -> None:
    typer.echo(json.dumps(_strict(value), indent=2))


def report(summary: Any, sentence: str, as_json: bool) -> None:
    if as_json:
        print_json(summary)
    else:
        say(plain(sentence))


def abridged(text: str, most: int | None) -> str:
    return text if most is None or len(text) <= most else text[: most - 3] + "..."


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(item) for item in value]
    if value is None or isinstance(value, (str, int)) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)


def format_age(moment: float) -> str:
    seconds = max(0.0, time.time() - moment)
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextlib.contextmanager
def progress_bar(label: str, total: int | None, *, in_bytes: bool = True) -> Iterator[Progress]:
    """On standard error, where that is a terminal."""
    from rich import console, progress

    columns = (
        progress.TextColumn(label),
        progress.BarColumn(),
        *(
            (progress.DownloadColumn(), progress.TransferSpeedColumn())
            if in_bytes
            else (progress.MofNCompleteColumn(),)
        ),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda nbytes: bar.advance(task, nbytes)
