"""Draw charts in the terminal. Importing this needs plotext."""

import shutil
import sys
from collections.abc import Sequence

import numpy as np
import plotext
import typer

from tensorkeep.cli.output import say
from tensorkeep.viewing.charts import (
    GREY,
    MARKS,
    Chart,
    Legend,
    downsampled,
    grey_first,
    lay_out_all,
    legend_of,
    marks_in,
)
from tensorkeep.viewing.curves import Curve


def draw_in_terminal(groups: Sequence[Sequence[Curve]], *, log: bool, smooth: bool) -> None:
    """The legend comes last, since inside a chart it would cover the curves."""
    charts, note = lay_out_all(groups, log=log, smooth=smooth)
    if note:
        say(note, error=True)
    legend = legend_of(charts)
    width = min(shutil.get_terminal_size().columns, 120)
    for chart in charts:
        typer.secho(f"{chart.title} ({'; '.join(chart.notes)})" if chart.notes else chart.title, bold=True)
        if chart.lines:
            typer.echo(_terminal_chart(chart, legend, width))
    for colour, label in legend.entries:
        typer.echo(f"{typer.style('──', fg=colour.terminal)} {label}")
    typer.echo("  ".join(f"{mark.terminal} {mark.label}" for mark in marks_in(charts)))


def _terminal_chart(chart: Chart, legend: Legend, width: int) -> str:
    figure = plotext.figure
    figure.clear()
    figure.plot_size(width, 18)
    lines = grey_first(chart, legend)
    coloured = [(line, colour) for line, colour in lines if colour != GREY]
    layers = [(downsampled(line.points, 2 * width), "braille", colour) for line, colour in lines]
    layers += [(getattr(line, mark.field), mark.terminal, colour) for mark in MARKS for line, colour in coloured]
    all_heights = []
    for points, symbol, colour in layers:
        if len(points.steps):
            heights = (np.log10(points.values) if chart.log else points.values).tolist()
            marker = plotext.marker(symbol, pixel=plotext.pixel(foreground=colour.terminal))
            figure.draw(figure.signal(points.steps.tolist(), heights, marker=marker).lines(symbol == "braille"))
            all_heights += heights
    if chart.log:
        ticks = np.unique(np.linspace(min(all_heights), max(all_heights), 6)).tolist()
        figure.ruler("y").ticks(ticks, [f"{10**tick:.3g}" for tick in ticks])
    first, last = min(line.curve.steps[0] for line, _ in lines), max(line.curve.steps[-1] for line, _ in lines)
    steps = np.unique(np.linspace(first, last, 5).round().astype(int)).tolist()
    figure.ruler("x").ticks(steps, list(map(str, steps)))
    if first < last:
        figure.ruler("x").lim(first, last)
    return str(figure.build().string(colorless=not sys.stdout.isatty()))
