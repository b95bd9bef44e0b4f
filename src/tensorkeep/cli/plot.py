"""`tensorkeep plot`."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.select import current_line, parse_best, ranked
from tensorkeep.cli.output import AsJson, named_runs, print_json, report_problems, say
from tensorkeep.errors import CheckpointError, NotFoundError
from tensorkeep.sources.history import run_curves
from tensorkeep.sources.nearest import nearest_names
from tensorkeep.sources.sweeps import read_runs
from tensorkeep.sources.text import printable
from tensorkeep.storage.locations import write_small_file

_MAX_CHARTS = 12


@dataclass(frozen=True)
class Best:
    """The checkpoint that `RUN@best` means."""

    step: int
    metric: str
    score: float
    higher_is_better: bool


@dataclass(frozen=True)
class Curve:
    """What `--json` prints."""

    run: str
    metric: str
    steps: list[int]
    values: list[float]
    checkpoints: list[int]
    """The steps at which the run has a checkpoint."""
    best: Best | None
    recoveries: list[int]
    """The steps at which a guard has passed over data."""


def _read_curves(run: str, catalog: Catalog) -> list[Curve]:
    logged = run_curves(catalog)
    saved = sorted({entry.record.step for entry in current_line(catalog.entries())})
    best = _best(catalog)
    recoveries = sorted({rewind.step for entry in catalog.entries()[-1:] for rewind in entry.record.rewinds})
    return [Curve(run, metric, steps, values, saved, best, recoveries) for metric, (steps, values) in logged.items()]


def _best(catalog: Catalog) -> Best | None:
    rule = catalog.policy().best
    ranking = ranked(catalog.entries(), rule)
    if not rule or not ranking:
        return None
    metric, sign = parse_best(rule)
    return Best(ranking[0].record.step, metric, ranking[0].metrics[metric], sign < 0)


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
    by_run, problems = read_runs(named_runs(runs), _read_curves)
    report_problems(problems)
    logged = [curve for curves in by_run for curve in curves]
    if not logged and problems:
        raise typer.Exit(1)
    if not logged:
        raise NotFoundError(f"Nothing is logged in {', '.join(runs)}. Call run.log(step, loss=...) while training.")
    by_metric = _by_metric(logged, metric)
    curves = [curve for chosen in by_metric.values() for curve in chosen]
    if will_draw:
        _draw(list(by_metric.values()), output, log=log, smooth=smooth)
    elif output:
        write_small_file(output, _csv(curves))
    if as_json:
        print_json(curves)
    elif output:
        say(printable(f"Wrote {output}."))
    if problems:
        raise typer.Exit(1)


def _by_metric(curves: list[Curve], wanted: list[str] | None) -> dict[str, list[Curve]]:
    by_metric: dict[str, list[Curve]] = {}
    for curve in curves:
        by_metric.setdefault(curve.metric, []).append(curve)
    for name in wanted or ():
        if name not in by_metric:
            raise ValueError(f"No run has the metric {name!r}.{nearest_names(name, by_metric)}")
    return {name: by_metric[name] for name in wanted or by_metric}


def _draw(groups: list[list[Curve]], output: str | None, *, log: bool, smooth: bool) -> None:
    """Draw a chart of each group of curves."""
    # These import NumPy, which other commands do without.
    from tensorkeep.cli.charts import draw_in_terminal, draw_picture, lay_out

    if len(groups) > _MAX_CHARTS:
        say(f"Drawing {_MAX_CHARTS} of {len(groups)} metrics; choose with --metric.", error=True)
    charts = [lay_out(curves, log=log, smooth=smooth) for curves in groups[:_MAX_CHARTS]]
    try:
        if output:
            write_small_file(output, draw_picture(charts, Path(output).suffix.lower().removeprefix(".")))
        else:
            draw_in_terminal(charts)
    except ModuleNotFoundError as error:
        raise CheckpointError(
            f"Drawing needs {error.name}. Install tensorkeep's `plot` extra, or write -o curves.csv."
        ) from None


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
