"""Lay out charts of curves, and their legend, for a terminal and a figure alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorkeep.messages import choices, count
from tensorkeep.sources.text import abridged_path, printable
from tensorkeep.viewing.curves import Best, Curve

Numbers = NDArray[np.float64]

_MAX_CHARTS = 12
_SMOOTHED_POINTS = 400
_WINDOWS_PER_CURVE = 20
_EARLY_SHARE = 0.2
"""The share of a curve's values that count as early. Only those may be cut off."""
_SPIKE = 10
"""An early value is a spike if it lies this many times the range of the later values beyond them."""
_HEADROOM = 3
"""How far the axis may then reach beyond the later values, in the same unit."""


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


def lay_out_all(groups: Sequence[Sequence[Curve]], *, log: bool, smooth: bool) -> tuple[list[Chart], str | None]:
    """A chart for each group that there is room for, and a sentence on those that are left out."""
    charts = [lay_out(curves, log=log, smooth=smooth) for curves in groups[:_MAX_CHARTS]]
    if len(charts) == len(groups):
        return charts, None
    return charts, f"Drawing {len(charts)} of {len(groups)} metrics. Name those that you want to see."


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


class Colour(NamedTuple):
    terminal: int
    picture: str


_COLOURS = [
    Colour(33, "tab:blue"),
    Colour(208, "tab:orange"),
    Colour(34, "tab:green"),
    Colour(160, "tab:red"),
    Colour(135, "tab:purple"),
    Colour(94, "tab:brown"),
    Colour(212, "tab:pink"),
    Colour(142, "tab:olive"),
    Colour(44, "tab:cyan"),
]
GREY = Colour(248, "0.78")
_MAX_NAME = 48


class Mark(NamedTuple):
    field: str
    """Of a `Line`, and of a `Curve`."""
    label: str
    terminal: str
    picture: str
    size: int


MARKS = [
    Mark("checkpoints", "checkpoint", "●", "o", 5),
    Mark("best", "best", "★", "*", 13),
    Mark("recoveries", "recovery", "▼", "v", 8),
]


class Legend(NamedTuple):
    colours: dict[str, Colour]
    """By run. The runs that are not in it are grey, and have no marks."""
    entries: list[tuple[Colour, str]]


def legend_of(charts: Sequence[Chart]) -> Legend:
    """If there are more runs than colours, those with the best scores get them."""
    bests = {line.curve.run: line.curve.best for chart in charts for line in chart.lines}
    runs = list(bests)
    if len(runs) > len(_COLOURS):
        runs.sort(key=lambda run: _rank(bests[run]))
    colours = dict(zip(runs, _COLOURS, strict=False))
    entries = [(colour, _label(run, bests[run])) for run, colour in colours.items()]
    if len(runs) > len(colours):
        entries.append((GREY, count(len(runs) - len(colours), "more run")))
    return Legend(colours, entries)


def _rank(best: Best | None) -> float:
    if best is None:
        return math.inf
    return -best.score if best.higher_is_better else best.score


def _label(run: str, best: Best | None) -> str:
    name = abridged_path(run, _MAX_NAME)
    return printable(f"{name}: best {best.metric} {best.score:.5g} at step {best.step}" if best else name)


def marks_in(charts: Sequence[Chart]) -> list[Mark]:
    curves = [line.curve for chart in charts for line in chart.lines]
    return [mark for mark in MARKS if mark is MARKS[0] or any(getattr(curve, mark.field) for curve in curves)]


def grey_first(chart: Chart, legend: Legend) -> list[tuple[Line, Colour]]:
    """What is drawn later lies on top."""
    lines = sorted(chart.lines, key=lambda line: line.curve.run in legend.colours)
    return [(line, legend.colours.get(line.curve.run, GREY)) for line in lines]
