"""Decide what a chart shows, be it in the terminal or in a picture: its points, marks, axis and title."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorkeep.cli.curves import Curve
from tensorkeep.cli.output import count
from tensorkeep.sources.text import printable

Numbers = NDArray[np.float64]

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
    return Line(curve, shown, points if is_smoothed else None, marks(others), marks(best))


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
