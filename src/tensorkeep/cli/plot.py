"""`tensorkeep plot`."""

import csv
import io
import math
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from tensorkeep.catalog.select import current_line
from tensorkeep.cli.output import AsJson, plain, print_json, say
from tensorkeep.errors import CheckpointError, NotFoundError, choices
from tensorkeep.sources.history import run_curves
from tensorkeep.sources.resolve import open_run
from tensorkeep.storage.locations import write_small_file

_MOST_CHARTS = 12


class Curve(NamedTuple):
    run: str
    metric: str
    steps: list[int]
    values: list[float]
    checkpoints: list[int]


def plot(
    runs: Annotated[list[str], typer.Argument(help="One run, or several to compare.")],
    metric: Annotated[list[str] | None, typer.Option("--metric", "-m", help="Only this one. May be repeated.")] = None,
    output: Annotated[str | None, typer.Option("--output", "-o", help="Write a .png, .svg or .csv file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Draw the logged curves, with the checkpoints marked.

    \b
    tensorkeep plot runs/gpt2
    tensorkeep plot runs/a runs/b --metric val_loss -o loss.png
    """
    suffix = Path(output).suffix.lower() if output else None
    if suffix not in (None, ".png", ".svg", ".csv"):
        raise ValueError(f"Cannot tell the format of {output}. End it with .png, .svg or .csv.")
    charts = _charts(runs, metric)
    curves = [curve for chart in charts.values() for curve in chart]
    if len(charts) > _MOST_CHARTS and suffix != ".csv" and (output or not as_json):
        say(f"Drawing {_MOST_CHARTS} of {len(charts)} metrics; choose with --metric.", error=True)
        charts = dict(list(charts.items())[:_MOST_CHARTS])
    try:
        if output:
            write_small_file(output, _csv(curves) if suffix == ".csv" else _picture(charts, str(suffix)[1:]))
        if as_json:
            print_json([curve._asdict() for curve in curves])
        elif output:
            say(plain(f"Wrote {output}."))
        else:
            _draw_in_terminal(charts)
    except ModuleNotFoundError as error:
        raise CheckpointError(
            f"Drawing needs {error.name}. Install tensorkeep's `plot` extra, or write -o curves.csv."
        ) from None


def _charts(runs: list[str], metrics: list[str] | None) -> dict[str, list[Curve]]:
    charts: dict[str, list[Curve]] = {}
    for run in runs:
        catalog = open_run(run)
        for name, (steps, values) in run_curves(catalog).items():
            saved = sorted({entry.record.step for entry in current_line(catalog.entries())})
            charts.setdefault(name, []).append(Curve(run, name, steps, values, saved))
    if not charts:
        raise NotFoundError(f"Nothing is logged in {', '.join(runs)}. Call run.log(step, loss=...) while training.")
    if unknown := [name for name in metrics or () if name not in charts]:
        raise ValueError(f"No run has the metric {choices(unknown)}. Choose from: {choices(charts)}.")
    return {name: charts[name] for name in metrics or charts}


def _csv(curves: list[Curve]) -> bytes:
    def cell(text: str) -> str:
        """A spreadsheet would run what begins like a formula."""
        return f"'{plain(text)}" if text.lstrip().startswith(("=", "+", "-", "@")) else plain(text)

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["run", "metric", "step", "value", "checkpoint"])
    for curve in curves:
        names, saved = (cell(curve.run), cell(curve.metric)), set(curve.checkpoints)
        writer.writerows(
            (*names, step, value, int(step in saved)) for step, value in zip(curve.steps, curve.values, strict=True)
        )
    return text.getvalue().encode()


def _points(curve: Curve, most: int) -> tuple[list[Any], list[Any], list[Any], list[Any]]:
    """The line, thinned to each stretch's extremes so that spikes survive, and the checkpoints on it."""
    import numpy as np

    finite = np.isfinite(curve.values)
    steps, values = np.array(curve.steps)[finite], np.array(curve.values)[finite]
    if not len(steps):
        return [], [], [], []
    marked = [step for step in curve.checkpoints if steps[0] <= step <= steps[-1]]
    stretches = np.array_split(np.arange(len(steps)), min(len(steps), most))
    kept = sorted({0, len(steps) - 1, *(at[pick(values[at])] for at in stretches for pick in (np.argmin, np.argmax))})
    return steps[kept].tolist(), values[kept].tolist(), marked, np.interp(marked, steps, values).tolist()


def _title(name: str, curves: list[Curve]) -> str:
    broken = [
        step
        for curve in curves
        for step, value in zip(curve.steps, curve.values, strict=True)
        if not math.isfinite(value)
    ]
    return plain(name) + (f" (not finite at step {min(broken)})" if broken else "")


def _draw_in_terminal(charts: dict[str, list[Curve]]) -> None:
    import plotext

    width = min(shutil.get_terminal_size().columns, 120)
    for name, curves in charts.items():
        figure = plotext.figure
        figure.clear()
        figure.plot_size(width, 18)
        figure.title(_title(name, curves))
        lines = [_points(curve, 2 * width) for curve in curves]
        for curve, (steps, values, _, _) in zip(curves, lines, strict=True):
            if steps:
                line = figure.signal(steps, values, marker="braille").lines()
                figure.draw(line.label(plain(curve.run)) if len(curves) > 1 else line)
        if marks := [mark for _, _, steps, values in lines for mark in zip(steps, values, strict=True)]:
            figure.draw(figure.signal(*map(list, zip(*marks, strict=True)), marker="●").label("checkpoint"))
        typer.echo(figure.build().string(colorless=not sys.stdout.isatty()))


def _picture(charts: dict[str, list[Curve]], kind: str) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    columns = min(len(charts), 2 if len(charts) <= 4 else 3)
    rows = math.ceil(len(charts) / columns)
    colours = {run: f"C{n}" for n, run in enumerate(dict.fromkeys(c.run for chart in charts.values() for c in chart))}
    with matplotlib.rc_context({"text.parse_math": False}):  # a `$` in a name is no formula
        figure = Figure(figsize=(6 * columns, 3.6 * rows), layout="constrained")
        for position, (name, curves) in enumerate(charts.items(), 1):
            axes = figure.add_subplot(rows, columns, position, title=_title(name, curves), xlabel="step")
            handles = []
            for curve in curves:
                steps, values, marked, heights = _points(curve, 1000)
                handles += axes.plot(
                    steps, values, "." if len(steps) == 1 else "-", color=colours[curve.run], linewidth=1.2
                )
                axes.plot(marked, heights, "o", color=colours[curve.run], markeredgecolor="black", zorder=3)
            handles += axes.plot([], [], "o", color="white", markeredgecolor="black")
            axes.legend(handles, [*(plain(curve.run) for curve in curves), "checkpoint"], frameon=False)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            axes.grid(alpha=0.25)
        picture = io.BytesIO()
        figure.savefig(picture, format=kind, dpi=130)
    return picture.getvalue()
