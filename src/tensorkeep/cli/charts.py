"""Draw the curves for `tensorkeep plot`, in the terminal or as a picture.

The drawing libraries are optional and slow to import, so each function imports the ones that it needs.
"""

import io
import math
import shutil
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import typer

from tensorkeep.cli.output import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Curve:
    run: str
    metric: str
    steps: list[int]
    values: list[float]
    checkpoints: list[int]
    """The steps at which the run has a checkpoint."""


Charts = dict[str, list[Curve]]
"""For each metric, the curve of each run that logged it."""


class _Line(NamedTuple):
    """The points to draw for a curve, and those at which its checkpoints are marked."""

    steps: list[int]
    values: list[float]
    marker_steps: list[int]
    marker_values: list[float]


def draw_in_terminal(charts: Charts) -> None:
    import plotext

    width = min(shutil.get_terminal_size().columns, 120)
    for metric, curves in charts.items():
        figure = plotext.figure
        figure.clear()
        figure.plot_size(width, 18)
        figure.title(_title(metric, curves))
        marker_steps: list[int] = []
        marker_values: list[float] = []
        for curve in curves:
            line = _downsampled(curve, max_buckets=2 * width)
            if line.steps:
                signal = figure.signal(line.steps, line.values, marker="braille").lines()
                if len(curves) > 1:
                    signal = signal.label(printable(curve.run))
                figure.draw(signal)
            marker_steps += line.marker_steps
            marker_values += line.marker_values
        if marker_steps:
            figure.draw(figure.signal(marker_steps, marker_values, marker="●").label("checkpoint"))
        typer.echo(figure.build().string(colorless=not sys.stdout.isatty()))


def draw_picture(charts: Charts, file_format: str) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    max_columns = 2 if len(charts) <= 4 else 3
    columns = min(len(charts), max_columns)
    rows = math.ceil(len(charts) / columns)
    runs = dict.fromkeys(curve.run for curves in charts.values() for curve in curves)
    colours = {run: f"C{position}" for position, run in enumerate(runs)}
    with matplotlib.rc_context({"text.parse_math": False}):  # A `$` in a name does not begin a formula.
        figure = Figure(figsize=(6 * columns, 3.6 * rows), layout="constrained")
        for position, (metric, curves) in enumerate(charts.items(), 1):
            axes = figure.add_subplot(rows, columns, position, title=_title(metric, curves), xlabel="step")
            _draw_chart(axes, curves, colours)
        picture = io.BytesIO()
        figure.savefig(picture, format=file_format, dpi=130)
    return picture.getvalue()


def _draw_chart(axes: "Axes", curves: list[Curve], colours: dict[str, str]) -> None:
    from matplotlib.ticker import MaxNLocator

    handles = []
    for curve in curves:
        line = _downsampled(curve, max_buckets=1000)
        colour = colours[curve.run]
        style = "." if len(line.steps) == 1 else "-"
        handles += axes.plot(line.steps, line.values, style, color=colour, linewidth=1.2)
        axes.plot(line.marker_steps, line.marker_values, "o", color=colour, markeredgecolor="black", zorder=3)
    handles += axes.plot([], [], "o", color="white", markeredgecolor="black")  # This is only for the legend.
    labels = [printable(curve.run) for curve in curves]
    axes.legend(handles, [*labels, "checkpoint"], frameon=False)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(alpha=0.25)


def _downsampled(curve: Curve, max_buckets: int) -> _Line:
    """Split the finite points into buckets, and keep the lowest and highest of each, so that spikes stay visible."""
    import numpy as np

    finite = np.isfinite(curve.values)
    steps, values = np.array(curve.steps)[finite], np.array(curve.values)[finite]
    if not len(steps):
        return _Line([], [], [], [])
    positions = {0, len(steps) - 1}
    for bucket in np.array_split(np.arange(len(steps)), min(len(steps), max_buckets)):
        positions.add(bucket[np.argmin(values[bucket])])
        positions.add(bucket[np.argmax(values[bucket])])
    kept = sorted(positions)
    marker_steps = [step for step in curve.checkpoints if steps[0] <= step <= steps[-1]]
    marker_values = np.interp(marker_steps, steps, values).tolist()
    return _Line(steps[kept].tolist(), values[kept].tolist(), marker_steps, marker_values)


def _title(metric: str, curves: list[Curve]) -> str:
    non_finite_steps = []
    for curve in curves:
        for step, value in zip(curve.steps, curve.values, strict=True):
            if not math.isfinite(value):
                non_finite_steps.append(step)
    if non_finite_steps:
        return f"{printable(metric)} (not finite at step {min(non_finite_steps)})"
    return printable(metric)
