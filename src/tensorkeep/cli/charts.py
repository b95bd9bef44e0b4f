"""Draw the charts of `tensorkeep plot`, in the terminal or as a picture.

The drawing libraries are optional and slow to import, so each function imports the ones that it needs.
"""

import io
import math
import shutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import typer

from tensorkeep.cli.chart_layout import Chart, Line, downsampled
from tensorkeep.cli.curves import Best
from tensorkeep.cli.output import count
from tensorkeep.sources.text import abridged_path, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class _Colour(NamedTuple):
    terminal: int
    picture: str


_COLOURS = [
    _Colour(33, "tab:blue"),
    _Colour(208, "tab:orange"),
    _Colour(34, "tab:green"),
    _Colour(160, "tab:red"),
    _Colour(135, "tab:purple"),
    _Colour(94, "tab:brown"),
    _Colour(212, "tab:pink"),
    _Colour(142, "tab:olive"),
    _Colour(44, "tab:cyan"),
]
_GREY = _Colour(248, "0.78")
_MAX_NAME = 48


class _Legend(NamedTuple):
    colours: dict[str, _Colour]
    """By run. The runs that are not in it are grey, and have no marks."""
    entries: list[tuple[_Colour, str]]


def draw_in_terminal(charts: Sequence[Chart]) -> None:
    """The legend comes last, since inside a chart it would cover the curves."""
    legend = _legend(charts)
    width = min(shutil.get_terminal_size().columns, 120)
    for chart in charts:
        typer.secho(f"{chart.title} ({'; '.join(chart.notes)})" if chart.notes else chart.title, bold=True)
        if chart.lines:
            typer.echo(_terminal_chart(chart, legend, width))
    for colour, label in legend.entries:
        typer.echo(f"{typer.style('──', fg=colour.terminal)} {label}")
    typer.echo("● checkpoint  ★ best" if _has_best(charts) else "● checkpoint")


def draw_picture(charts: Sequence[Chart], file_format: str) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    max_columns = 2 if len(charts) <= 4 else 3
    columns = min(len(charts), max_columns)
    rows = math.ceil(len(charts) / columns)
    legend = _legend(charts)
    marks = {"checkpoint": "o", "best": "*"} if _has_best(charts) else {"checkpoint": "o"}
    handles = [Line2D([], [], color=colour.picture) for colour, _ in legend.entries]
    handles += [Line2D([], [], marker=mark, color="white", markeredgecolor="black") for mark in marks.values()]
    labels = [*(label for _, label in legend.entries), *marks]
    height = 3.6 * rows + 0.22 * math.ceil(len(labels) / columns)
    with matplotlib.rc_context({"text.parse_math": False}):  # A `$` in a name does not begin a formula.
        figure = Figure(figsize=(6.4 * columns, height), layout="constrained")
        for position, chart in enumerate(charts, 1):
            _draw_chart(figure.add_subplot(rows, columns, position, xlabel="step"), chart, legend)
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize="small")
        picture = io.BytesIO()
        figure.savefig(picture, format=file_format, dpi=130)
    return picture.getvalue()


def _legend(charts: Sequence[Chart]) -> _Legend:
    """If there are more runs than colours, those with the best scores get them."""
    bests = {line.curve.run: line.curve.best for chart in charts for line in chart.lines}
    runs = list(bests)
    if len(runs) > len(_COLOURS):
        runs.sort(key=lambda run: _rank(bests[run]))
    colours = dict(zip(runs, _COLOURS, strict=False))
    entries = [(colour, _label(run, bests[run])) for run, colour in colours.items()]
    if len(runs) > len(colours):
        entries.append((_GREY, count(len(runs) - len(colours), "more run")))
    return _Legend(colours, entries)


def _rank(best: Best | None) -> float:
    if best is None:
        return math.inf
    return -best.score if best.higher_is_better else best.score


def _label(run: str, best: Best | None) -> str:
    name = abridged_path(run, _MAX_NAME)
    return printable(f"{name}: best {best.metric} {best.score:.5g} at step {best.step}" if best else name)


def _has_best(charts: Sequence[Chart]) -> bool:
    return any(line.curve.best for chart in charts for line in chart.lines)


def _grey_first(chart: Chart, legend: _Legend) -> list[tuple[Line, _Colour]]:
    """What is drawn later lies on top."""
    lines = sorted(chart.lines, key=lambda line: line.curve.run in legend.colours)
    return [(line, legend.colours.get(line.curve.run, _GREY)) for line in lines]


def _terminal_chart(chart: Chart, legend: _Legend, width: int) -> str:
    import plotext

    figure = plotext.figure
    figure.clear()
    figure.plot_size(width, 18)
    lines = _grey_first(chart, legend)
    coloured = [(line, colour) for line, colour in lines if colour != _GREY]
    layers = [(downsampled(line.points, 2 * width), "braille", colour) for line, colour in lines]
    layers += [(line.checkpoints, "●", colour) for line, colour in coloured]
    layers += [(line.best, "★", colour) for line, colour in coloured]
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


def _draw_chart(axes: "Axes", chart: Chart, legend: _Legend) -> None:
    from matplotlib.ticker import MaxNLocator

    for line, colour in _grey_first(chart, legend):
        style = "." if len(line.points.steps) == 1 else "-"
        axes.plot(*downsampled(line.points, 1000), style, color=colour.picture, linewidth=1.2)
        if colour == _GREY:
            continue
        if line.unsmoothed:
            axes.plot(*downsampled(line.unsmoothed, 1000), color=colour.picture, linewidth=0.6, alpha=0.2, zorder=1)
        for (steps, values), mark, size in ((line.checkpoints, "o", 5), (line.best, "*", 13)):
            axes.plot(steps, values, mark, color=colour.picture, markersize=size, markeredgecolor="black", zorder=3)
    if chart.log:
        _use_log_axis(axes)
    axes.set_ylim(chart.bottom, chart.top)
    axes.set_title(f"{chart.title}\n({'; '.join(chart.notes)})" if chart.notes else chart.title, fontsize="medium")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(alpha=0.25)


def _use_log_axis(axes: "Axes") -> None:
    """Matplotlib's own labels are formulas, which are switched off, and a narrow range would get hardly any."""
    from matplotlib.ticker import LogLocator, MaxNLocator

    axes.set_yscale("log")
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:g}")
    low, high = axes.get_ylim()
    if high < 10 * low:
        axes.yaxis.set_major_locator(MaxNLocator(6))
    elif high < 1000 * low:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
