"""`tensorkeep plot`."""

import csv
import io
from pathlib import Path
from typing import Annotated

import typer

from tensorkeep.cli.output import AsJson, named_runs, print_json, report_problems, say
from tensorkeep.sources.sweeps import read_runs
from tensorkeep.sources.text import printable
from tensorkeep.storage.locations import write_small_file
from tensorkeep.viewing.curves import Curve, by_metric, figure_of, needing_plot_extra, read_curves


def plot(
    runs: Annotated[list[str], typer.Argument(help="One run, several to compare, or a folder of runs.")],
    metric: Annotated[
        list[str] | None, typer.Option("--metric", "-m", help="Draw only this metric. May be repeated.")
    ] = None,
    output: Annotated[str | None, typer.Option("--output", "-o", help="Write a .png, .svg or .csv file.")] = None,
    log: Annotated[bool, typer.Option("--log", help="Put the values on a logarithmic axis.")] = False,
    smooth: Annotated[bool, typer.Option("--smooth", help="Draw a moving average.")] = False,
    as_json: AsJson = False,
) -> None:
    """Draw the logged curves, with the checkpoints and the best one marked.

    \b
    tensorkeep plot runs/gpt2 --log --smooth
    tensorkeep plot runs/a runs/b --metric val_loss -o loss.png
    """
    suffix = Path(output).suffix.lower() if output else ""
    if output and suffix not in (".png", ".svg", ".csv"):
        raise ValueError(f"Cannot tell the format of {output}. End it with .png, .svg or .csv.")
    will_draw = suffix != ".csv" if output else not as_json
    if (log or smooth) and not will_draw:
        raise ValueError("CSV and JSON hold the values as they were logged. Leave out --log and --smooth.")
    by_run, problems = read_runs(named_runs(runs), read_curves)
    report_problems(problems)
    logged = [curve for curves in by_run for curve in curves]
    if not logged and problems:
        raise typer.Exit(1)
    groups = by_metric(logged, metric, ", ".join(runs))
    curves = [curve for chosen in groups for curve in chosen]
    if will_draw and output:
        picture = io.BytesIO()
        figure_of(groups, log=log, smooth=smooth).savefig(picture, format=suffix.removeprefix("."), dpi=130)
        write_small_file(output, picture.getvalue())
    elif will_draw:
        with needing_plot_extra():
            from tensorkeep.cli.terminal_charts import draw_in_terminal
        draw_in_terminal(groups, log=log, smooth=smooth)
    elif output:
        write_small_file(output, _csv(curves))
    if as_json:
        print_json(curves)
    elif output:
        say(printable(f"Wrote {output}."))
    if problems:
        raise typer.Exit(1)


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
