"""Draw charts as a figure. Importing this needs matplotlib."""

import io
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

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


class NotebookFigure(Figure):
    """A notebook shows a plain figure only once pyplot has drawn something, and pyplot would keep ours for ever."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def draw_figure(groups: Sequence[Sequence[Curve]], *, log: bool, smooth: bool) -> Figure:
    charts, note = lay_out_all(groups, log=log, smooth=smooth)
    max_columns = 2 if len(charts) <= 4 else 3
    columns = min(len(charts), max_columns)
    rows = math.ceil(len(charts) / columns)
    legend = legend_of(charts)
    marks = {mark.label: mark.picture for mark in marks_in(charts)}
    handles = [Line2D([], [], color=colour.picture) for colour, _ in legend.entries]
    handles += [Line2D([], [], marker=mark, color="white", markeredgecolor="black") for mark in marks.values()]
    labels = [*(label for _, label in legend.entries), *marks]
    height = 3.6 * rows + 0.22 * math.ceil(len(labels) / columns)
    with matplotlib.rc_context({"text.parse_math": False}):  # A `$` in a name does not begin a formula.
        figure = NotebookFigure(figsize=(6.4 * columns, height), layout="constrained")
        for position, chart in enumerate(charts, 1):
            _draw_chart(figure.add_subplot(rows, columns, position, xlabel="step"), chart, legend)
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize="small")
        if note:
            figure.suptitle(note, fontsize="medium")
    return figure


def _draw_chart(axes: Axes, chart: Chart, legend: Legend) -> None:
    for line, colour in grey_first(chart, legend):
        stroke = "." if len(line.points.steps) == 1 else "-"
        axes.plot(*downsampled(line.points, 1000), stroke, color=colour.picture, linewidth=1.2)
        if colour == GREY:
            continue
        if line.unsmoothed:
            axes.plot(*downsampled(line.unsmoothed, 1000), color=colour.picture, linewidth=0.6, alpha=0.2, zorder=1)
        for mark in MARKS:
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


def _use_log_axis(axes: Axes) -> None:
    """Matplotlib's own labels are formulas, which are switched off, and a narrow range would get hardly any."""
    axes.set_yscale("log")
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:g}")
    low, high = axes.get_ylim()
    if high < 10 * low:
        axes.yaxis.set_major_locator(MaxNLocator(6))
    elif high < 1000 * low:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
