"""`tensorkeep plot`."""

import csv
import io
from pathlib import Path
from typing import Annotated

import typer

from tensorkeep.catalog.select import current_line
from tensorkeep.cli.charts import Charts, Curve, draw_in_terminal, draw_picture
from tensorkeep.cli.output import AsJson, print_json, printable, say
from tensorkeep.errors import CheckpointError, NotFoundError, choices
from tensorkeep.sources.history import run_curves
from tensorkeep.sources.resolve import open_run
from tensorkeep.storage.locations import write_small_file

_MAX_CHARTS = 12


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
    suffix = Path(output).suffix.lower() if output else ""
    if output and suffix not in (".png", ".svg", ".csv"):
        raise ValueError(f"Cannot tell the format of {output}. End it with .png, .svg or .csv.")
    charts = _read_charts(runs, metric)
    curves = [curve for chart in charts.values() for curve in chart]
    will_draw = suffix != ".csv" if output else not as_json
    if will_draw and len(charts) > _MAX_CHARTS:
        say(f"Drawing {_MAX_CHARTS} of {len(charts)} metrics; choose with --metric.", error=True)
        charts = dict(list(charts.items())[:_MAX_CHARTS])
    try:
        if output:
            content = _csv(curves) if suffix == ".csv" else draw_picture(charts, suffix.removeprefix("."))
            write_small_file(output, content)
        if as_json:
            print_json(curves)
        elif output:
            say(printable(f"Wrote {output}."))
        else:
            draw_in_terminal(charts)
    except ModuleNotFoundError as error:
        raise CheckpointError(
            f"Drawing needs {error.name}. Install tensorkeep's `plot` extra, or write -o curves.csv."
        ) from None


def _read_charts(runs: list[str], metrics: list[str] | None) -> Charts:
    charts: Charts = {}
    for run in runs:
        catalog = open_run(run)
        for name, (steps, values) in run_curves(catalog).items():
            saved = sorted({entry.record.step for entry in current_line(catalog.entries())})
            charts.setdefault(name, []).append(Curve(run, name, steps, values, saved))
    if not charts:
        raise NotFoundError(f"Nothing is logged in {', '.join(runs)}. Call run.log(step, loss=...) while training.")
    if not metrics:
        return charts
    unknown = [name for name in metrics if name not in charts]
    if unknown:
        raise ValueError(f"No run has the metric {choices(unknown)}. Choose from: {choices(charts)}.")
    return {name: charts[name] for name in metrics}


def _csv(curves: list[Curve]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["run", "metric", "step", "value", "checkpoint"])
    for curve in curves:
        run, metric = _csv_cell(curve.run), _csv_cell(curve.metric)
        saved = set(curve.checkpoints)
        for step, value in zip(curve.steps, curve.values, strict=True):
            writer.writerow([run, metric, step, value, int(step in saved)])
    return text.getvalue().encode()


def _csv_cell(text: str) -> str:
    """A spreadsheet would run text that begins like a formula, unless an apostrophe comes first."""
    if text.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{printable(text)}"
    return printable(text)
