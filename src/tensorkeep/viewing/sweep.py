"""`Sweep`: the runs in a folder, side by side."""

from __future__ import annotations

import datetime
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorkeep.errors import FallbackWarning, NotFoundError, warn
from tensorkeep.messages import bullet_lines, count
from tensorkeep.sources.checkpoint import Checkpoint
from tensorkeep.sources.display import Section, TextTable, as_html, as_text, read_in_time
from tensorkeep.sources.sweeps import Problem, best_in_sweep, read_runs, runs_in
from tensorkeep.storage.locations import Location
from tensorkeep.values.arguments import listed
from tensorkeep.viewing.curves import by_metric, figure_of, read_curves
from tensorkeep.viewing.table import MeanRow, RunRow, compare_runs, lay_out_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Sweep:
    """The runs in a folder and below it. Each use reads them afresh, so it may be used while they train.

    A notebook shows it as a table, with the best run first.

    Args:
        folder: A folder, or a URL such as "s3://bucket/sweep".

    Example:
        sweep = tensorkeep.Sweep("runs/sweep")
        print(sweep.best.metrics, sweep.best.config)
        pandas.DataFrame(sweep.table(sort="val_loss", mean_over="seed"))
    """

    def __init__(self, folder: Location) -> None:
        self._folder = os.fspath(folder)

    @property
    def runs(self) -> list[str]:
        """The path or URL of each run, sorted so that `trial-2` comes before `trial-10`."""
        found = runs_in(self._folder)
        self._warn_of(found.problems)
        return list(found.runs)

    @property
    def best(self) -> Checkpoint | None:
        """What `FOLDER@best` means, or None if no run has a score. Raises if the runs rank in different ways."""
        found = runs_in(self._folder)
        try:
            return Checkpoint._of(best_in_sweep(self._folder, found))
        except NotFoundError:
            return None

    def table(self, *, sort: str | None = None, mean_over: str | Iterable[str] = ()) -> list[dict[str, Any]]:
        """Return a dict for each run, with the scores of its best checkpoint and the settings that earned them.

        Its keys are `run`, `state`, `step`, `time`, `best_step`, `source`, `on_disk` and `unhealthy`, the name of each
        metric, and the dotted name of each setting in which the runs differ.

        Args:
            sort: A metric or a setting, perhaps with ":min" or ":max". The runs' `best` metric sorts best first.
            mean_over: A setting, or several. Runs that differ in nothing else then share a dict, with `runs`,
                `states`, `on_disk`, the other settings, and for each metric `NAME`, `NAME std` and `NAME count`.

        Example:
            pandas.DataFrame(sweep.table(sort="val_loss", mean_over="seed"))
        """
        listing = compare_runs(runs_in(self._folder), sort, listed(mean_over)).listing
        self._warn_of(listing.unreadable)
        return _flat_rows(listing.means or listing.runs)

    def plot(self, metrics: str | Iterable[str] | None = None, *, log: bool = False, smooth: bool = False) -> Figure:
        """Return a matplotlib figure with a line for each run, and its checkpoints and its best one marked.

        Args:
            metrics: The name of a metric, or several. By default, each metric gets a chart.
            log: Put the values on a logarithmic axis.
            smooth: Draw a moving average.

        Example:
            sweep.plot("val_loss", log=True).savefig("sweep.png")
        """
        by_run, problems = read_runs(runs_in(self._folder), read_curves)
        self._warn_of(problems)
        curves = [curve for of_run in by_run for curve in of_run]
        return figure_of(by_metric(curves, metrics, self._folder), log=log, smooth=smooth)

    def __repr__(self) -> str:
        return f"Sweep({self._folder!r})"

    def __str__(self) -> str:
        return as_text(repr(self), read_in_time(self._sections))

    def _repr_html_(self) -> str:
        return as_html(repr(self), read_in_time(self._sections))

    def _warn_of(self, problems: Sequence[Problem]) -> None:
        if problems:
            warn(FallbackWarning(f"Not all of {self._folder} can be read:{bullet_lines(map(str, problems))}"))

    def _sections(self) -> list[Section]:
        comparison = compare_runs(runs_in(self._folder), best_first=True)
        damage = [str(problem) for problem in comparison.listing.unreadable]
        if not comparison.listing.runs:
            return [*damage] if damage else ["It has no runs."]
        table = lay_out_table(comparison)
        more = [f"table() has {count(table.more_settings, 'more setting')}."] if table.more_settings else []
        return [TextTable(table.header, table.rows), table.totals, *more, *damage]


def _flat_rows(rows: Sequence[RunRow | MeanRow]) -> list[dict[str, Any]]:
    """A name that is taken in any row becomes `metric NAME` or `setting NAME` in all, so that columns line up."""
    facts = [_facts(row) for row in rows]
    for kind, values in (("metric", [_scores(row) for row in rows]), ("setting", [row.settings for row in rows])):
        taken = {name for flat in facts for name in flat}
        for flat, more in zip(facts, values, strict=True):
            flat.update({f"{kind} {name}" if name in taken else name: value for name, value in more.items()})
    return facts


def _facts(row: RunRow | MeanRow) -> dict[str, Any]:
    if isinstance(row, MeanRow):
        return {"runs": row.runs, "states": row.states, "on_disk": row.on_disk}
    return {
        "run": row.run,
        "state": row.state,
        "step": row.step,
        "time": None if row.time is None else datetime.datetime.fromtimestamp(row.time, datetime.timezone.utc),
        "best_step": row.best_step,
        "source": row.source,
        "on_disk": row.on_disk,
        "unhealthy": row.unhealthy,
    }


def _scores(row: RunRow | MeanRow) -> Mapping[str, object]:
    if isinstance(row, RunRow):
        return row.metrics
    scores: dict[str, object] = {}
    for name, mean in row.metrics.items():
        scores |= {name: mean, f"{name} std": row.std[name], f"{name} count": row.counts[name]}
    return scores
