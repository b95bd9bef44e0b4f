"""Lay out the charts of `tensorkeep plot`, and draw them in the terminal or as a picture.

The drawing libraries are optional and slow to import, so each function imports the ones that it needs.
"""

import io
import math
import shutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import typer
from numpy.typing import NDArray

from tensorkeep.cli.plot import Best, Curve
from tensorkeep.messages import choices, count
from tensorkeep.sources.text import abridged_path, printable

Numbers = NDArray[np.float64]

_SMOOTHED_POINTS = 400
_WINDOWS_PER_CURVE = 20
_EARLY_SHARE = 0.2
"""The share of a curve's values that count as early. Only those may be cut off."""
_SPIKE = 10
"""An early value is a spike if it lies this many times the range of the later values beyond them."""
_HEADROOM = 3
"""How far the axis may then reach beyond the later values, in the same unit."""
if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Points(NamedTuple):
    steps: Numbers
    values: Numbers


class Line(NamedTuple):
    curve: Curve
    points: Points
    unsmoothed: Points | None
    checkpoints: Points
    best: Points
    recoveries: Points


class Chart(NamedTuple):
    title: str
    notes: list[str]
    """Remarks for the title, on the values that are not drawn."""
    lines: list[Line]
    log: bool
    bottom: float | None
    top: float | None
    """Where the axis is cut, if it is. No line goes further."""


def lay_out(curves: Sequence[Curve], *, log: bool, smooth: bool) -> Chart:
    """The chart of one metric."""
    notes = []
    logged = [Points(np.array(curve.steps, float), np.array(curve.values, float)) for curve in curves]
    non_finite_steps = np.concatenate([steps[~np.isfinite(values)] for steps, values in logged])
    if len(non_finite_steps):
        notes.append(f"not finite at step {non_finite_steps.min():.0f}")
    recovered = sorted({step for curve in curves for step in curve.recoveries})
    if recovered:
        notes.append(f"recovered at step {choices(recovered, 6)}")
    drawn = [_where(points, np.isfinite(points.values)) for points in logged]
    if log and not any((values > 0).any() for _, values in drawn):
        notes.append("no value is positive, so the axis is linear")
        log = False
    if log:
        left_out = sum(int((values <= 0).sum()) for _, values in drawn)
        if left_out:
            notes.append(f"without {count(left_out, 'value')} of 0 or less")
        drawn = [_where(points, points.values > 0) for points in drawn]

    drawn_curves = [(curve, points) for curve, points in zip(curves, drawn, strict=True) if len(points.steps)]
    bottom, top = _axis_limits([points.values for _, points in drawn_curves], log)
    steps, values = np.concatenate(drawn, axis=1)
    if top is not None:
        notes.append(f"off the chart: {values.max():.3g} at step {steps[values.argmax()]:.0f}")
    if bottom is not None:
        notes.append(f"off the chart: {values.min():.3g} at step {steps[values.argmin()]:.0f}")
    lines = []
    for curve, points in drawn_curves:
        # Values are clipped before they are averaged, or a spike would spread over its whole window.
        clipped = np.clip(points.values, -math.inf if bottom is None else bottom, math.inf if top is None else top)
        lines.append(_line(curve, Points(points.steps, clipped), smooth))
    return Chart(printable(curves[0].metric), notes, lines, log, bottom, top)


def downsampled(points: Points, max_buckets: int) -> Points:
    """Split the points into buckets, and keep the lowest and highest of each, so that spikes stay visible."""
    steps, values = points
    if len(steps) <= 2 * max_buckets:
        return points
    positions = {0, len(steps) - 1}
    for bucket in np.array_split(np.arange(len(steps)), max_buckets):
        positions.add(bucket[np.argmin(values[bucket])])
        positions.add(bucket[np.argmax(values[bucket])])
    kept = sorted(positions)
    return Points(steps[kept], values[kept])


def _where(points: Points, wanted: NDArray[np.bool_]) -> Points:
    return Points(points.steps[wanted], points.values[wanted])


def _line(curve: Curve, points: Points, smooth: bool) -> Line:
    is_smoothed = smooth and len(points.steps) >= 2 * _WINDOWS_PER_CURVE
    # The steps are averaged too, so the line neither lags nor bends at its ends.
    shown = Points(*map(_moving_average, points)) if is_smoothed else points

    def marks(steps: Sequence[int]) -> Points:
        inside = np.array([step for step in steps if points.steps[0] <= step <= points.steps[-1]], float)
        return Points(inside, np.interp(inside, *shown))

    best = [curve.best.step] if curve.best else []
    others = [step for step in curve.checkpoints if step not in best]
    return Line(curve, shown, points if is_smoothed else None, marks(others), marks(best), marks(curve.recoveries))


def _moving_average(numbers: Numbers) -> Numbers:
    """Averaging in buckets first keeps a long curve quick. A running sum would lose its digits to one huge value."""
    starts = np.linspace(0, len(numbers), min(len(numbers), _SMOOTHED_POINTS), endpoint=False).astype(int)
    sums, sizes = np.add.reduceat(numbers, starts), np.diff(starts, append=len(numbers))
    window = np.ones(len(starts) // _WINDOWS_PER_CURVE + 1)
    return np.convolve(sums, window, "same") / np.convolve(sizes, window, "same")


def _axis_limits(curves: Sequence[Numbers], log: bool) -> tuple[float | None, float | None]:
    """The bottom and the top of the axis, where early values would flatten the rest. A late spike stays."""
    if not any(len(values) >= 4 for values in curves):
        return None, None
    everything = np.concatenate(curves)
    later = np.concatenate([values[math.ceil(_EARLY_SHARE * len(values)) :] for values in curves])
    low, high = float(later.min()), float(later.max())
    span = high - low
    bottom = top = None
    if span and everything.max() > high + _SPIKE * span:
        fitting = everything[everything <= high + _HEADROOM * span]
        # A logarithmic axis is chosen to see a steep descent, so only a brief spike is cut from it.
        if not log or len(everything) - len(fitting) <= max(1, len(everything) // 100):
            top = float(fitting.max()) + span / 4
    # A rise from zero, as in a warm-up, is no spike.
    if span and everything.min() < min(0, low - _SPIKE * span):
        bottom = float(everything[everything >= low - _HEADROOM * span].min()) - span / 4
    return bottom, top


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


class _Mark(NamedTuple):
    field: str
    """Of a `Line`, and of a `Curve`."""
    label: str
    terminal: str
    picture: str
    size: int


_MARKS = [
    _Mark("checkpoints", "checkpoint", "●", "o", 5),
    _Mark("best", "best", "★", "*", 13),
    _Mark("recoveries", "recovery", "▼", "v", 8),
]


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
    typer.echo("  ".join(f"{mark.terminal} {mark.label}" for mark in _marks_in(charts)))


def draw_picture(charts: Sequence[Chart], file_format: str) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    max_columns = 2 if len(charts) <= 4 else 3
    columns = min(len(charts), max_columns)
    rows = math.ceil(len(charts) / columns)
    legend = _legend(charts)
    marks = {mark.label: mark.picture for mark in _marks_in(charts)}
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


def _marks_in(charts: Sequence[Chart]) -> list[_Mark]:
    curves = [line.curve for chart in charts for line in chart.lines]
    return [mark for mark in _MARKS if mark is _MARKS[0] or any(getattr(curve, mark.field) for curve in curves)]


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
    layers += [(getattr(line, mark.field), mark.terminal, colour) for mark in _MARKS for line, colour in coloured]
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
        stroke = "." if len(line.points.steps) == 1 else "-"
        axes.plot(*downsampled(line.points, 1000), stroke, color=colour.picture, linewidth=1.2)
        if colour == _GREY:
            continue
        if line.unsmoothed:
            axes.plot(*downsampled(line.unsmoothed, 1000), color=colour.picture, linewidth=0.6, alpha=0.2, zorder=1)
        for mark in _MARKS:
            style: dict[str, Any] = {
                "color": colour.picture,
                "markersize": mark.size,
                "markeredgecolor": "black",
                "zorder": 3,
            }
            axes.plot(*getattr(line, mark.field), mark.picture, **style)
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
