"""The curves of runs, with what a chart marks on them."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.select import current_line, parse_best, ranked
from tensorkeep.errors import CheckpointError, NotFoundError
from tensorkeep.sources.history import Curves, run_curves
from tensorkeep.sources.nearest import nearest_names
from tensorkeep.sources.sweeps import ranking_rule
from tensorkeep.values.arguments import listed

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Best:
    """The checkpoint that `RUN@best` means."""

    step: int
    metric: str
    score: float
    higher_is_better: bool


@dataclass(frozen=True)
class Curve:
    """What `tensorkeep plot --json` prints."""

    run: str
    metric: str
    steps: list[int]
    values: list[float]
    checkpoints: list[int]
    """The steps at which the run has a checkpoint."""
    best: Best | None
    recoveries: list[int]
    """The steps at which a guard has passed over data."""


def read_curves(run: str, catalog: Catalog) -> list[Curve]:
    return marked_curves(run, run_curves(catalog), catalog)


def marked_curves(run: str, logged: Curves, catalog: Catalog, rule: str | None = None) -> list[Curve]:
    """`rule` takes the place of the run's stored `best=`."""
    saved = sorted({entry.record.step for entry in current_line(catalog.entries())})
    best = _best(catalog, rule or ranking_rule(catalog))
    recoveries = sorted({rewind.step for entry in catalog.entries()[-1:] for rewind in entry.record.rewinds})
    return [Curve(run, metric, steps, values, saved, best, recoveries) for metric, (steps, values) in logged.items()]


def _best(catalog: Catalog, rule: str | None) -> Best | None:
    ranking = ranked(catalog.entries(), rule)
    if not rule or not ranking:
        return None
    metric, sign = parse_best(rule)
    return Best(ranking[0].record.step, metric, ranking[0].metrics[metric], sign < 0)


def by_metric(curves: Sequence[Curve], wanted: str | Iterable[str] | None, place: str) -> list[list[Curve]]:
    """The curves of each metric that is wanted, or of every one. `place` is where they were read."""
    if not curves:
        raise NotFoundError(f"Nothing is logged in {place}. Call run.log(step, loss=...) while training.")
    groups: dict[str, list[Curve]] = {}
    for curve in curves:
        groups.setdefault(curve.metric, []).append(curve)
    names = listed(wanted or ()) or groups
    for name in names:
        if name not in groups:
            raise ValueError(f"No run has the metric {name!r}.{nearest_names(name, groups)}")
    return [groups[name] for name in dict.fromkeys(names)]


def figure_of(groups: Sequence[Sequence[Curve]], *, log: bool, smooth: bool) -> "Figure":
    """A chart of each group of curves."""
    with needing_plot_extra():
        from tensorkeep.viewing.figure import draw_figure

    return draw_figure(groups, log=log, smooth=smooth)


@contextlib.contextmanager
def needing_plot_extra() -> Iterator[None]:
    """For the import of a module that draws, which is put off since its libraries are optional and slow to import."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise CheckpointError(
            f"Drawing needs {error.name}. Install tensorkeep's `plot` extra, or write the values to a file with "
            "`tensorkeep plot RUN -o curves.csv`."
        ) from None
