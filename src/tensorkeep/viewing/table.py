"""The table of a sweep, for `tensorkeep ls` and `Sweep`: a row for each run, or for each group that is averaged."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.liveness import job_state
from tensorkeep.catalog.select import current_line, ranked
from tensorkeep.catalog.stored import source_name
from tensorkeep.format.names import DATA
from tensorkeep.format.notes import Entry
from tensorkeep.messages import count, format_age, format_size
from tensorkeep.sources.nearest import nearest_names
from tensorkeep.sources.stored import InRun
from tensorkeep.sources.sweeps import FoundRuns, Problem, ranking_rule, read_runs
from tensorkeep.sources.text import abridged_path
from tensorkeep.viewing.columns import best_metrics, by_importance, parse_sort, sorted_by
from tensorkeep.viewing.settings import Settings, differing_names, flat_settings

_MAX_METRICS = 2
_MAX_SETTINGS = 6
_MAX_WIDTH = 24


@dataclass(frozen=True)
class RunRow:
    run: str
    state: str
    step: int | None
    time: float | None
    checkpoints: int
    best: str | None
    """What the run ranks by, such as `val_loss:min`."""
    best_step: int | None
    source: str | None
    """The best checkpoint, or else the latest."""
    metrics: dict[str, float]
    """Those of the best checkpoint. Without one, the newest value of each that today's settings have earned."""
    settings: Settings
    """Those of `source`."""
    on_disk: int
    unhealthy: str | None
    """What is wrong with its latest checkpoint."""


@dataclass(frozen=True)
class MeanRow:
    """Runs that differ only in the settings that are averaged over."""

    runs: list[str]
    states: dict[str, int]
    best: str | None
    metrics: dict[str, float]
    """The mean of each, over the runs that have it."""
    std: dict[str, float | None]
    """The sample standard deviation, which takes two runs."""
    counts: dict[str, int]
    settings: Settings
    on_disk: int


@dataclass(frozen=True)
class SweepListing:
    """What `tensorkeep ls --json` prints."""

    runs: list[RunRow]
    means: list[MeanRow]
    on_disk: int
    saved_by_sharing: int
    """By hard links between the runs."""
    unreadable: list[Problem]


class Comparison(NamedTuple):
    listing: SweepListing
    sorted_column: str | None


Row = TypeVar("Row", RunRow, MeanRow)


def compare_runs(
    found: FoundRuns, sort: str | None = None, mean_over: Collection[str] = (), *, best_first: bool = False
) -> Comparison:
    """Each row keeps only the settings in which the rows differ. `best_first` sorts runs that all rank in one way."""
    summaries, problems = read_runs(found, _summarize)
    runs = [summary.row for summary in summaries]
    means = _means(runs, mean_over) if mean_over else []
    rules = {row.best for row in runs if row.best_step is not None}
    if best_first and len(rules) == 1:
        sort = rules.pop()
    name = None
    if sort and runs:
        names = dict.fromkeys(name for row in means or runs for name in _sortable_values(row))
        name, sign = parse_sort(sort, [row.best for row in runs], names, "No run has the metric or setting")
        runs, means = _sorted(runs, name, sign), _sorted(means, name, sign)
    on_disk = sum({file: size for summary in summaries for file, size in summary.files.items()}.values())
    saved = sum(row.on_disk for row in runs) - on_disk
    return Comparison(SweepListing(_differences(runs), _differences(means), on_disk, saved, problems), name)


def _differences(rows: list[Row]) -> list[Row]:
    names = differing_names([row.settings for row in rows])
    return [replace(row, settings={name: row.settings[name] for name in names if name in row.settings}) for row in rows]


def _sorted(rows: list[Row], name: str, sign: int) -> list[Row]:
    return sorted_by(rows, lambda row: _sortable_values(row).get(name), sign)


def _sortable_values(row: RunRow | MeanRow) -> dict[str, object]:
    """If a metric and a setting have the same name, the metric wins."""
    own: dict[str, object] = {"size": row.on_disk}
    if isinstance(row, RunRow):
        own |= {"state": row.state, "step": row.step, "age": None if row.time is None else -row.time}
    return {**own, **row.settings, **row.metrics}


# One run


class _Summary(NamedTuple):
    row: RunRow
    files: dict[object, int]
    """The size of each file, under a key that all hard links to it have in common."""


def _summarize(name: str, catalog: Catalog) -> _Summary:
    entries, latest, rule = catalog.entries(), catalog.latest(), ranking_rule(catalog)
    best = next(iter(ranked(entries, rule)), None)
    shown = best or latest
    settings = _settings_of(catalog, shown) if shown else {}
    sizes = {file: size for entry in entries for file, size in entry.sizes().items()}
    row = RunRow(
        run=name,
        state=job_state(catalog.storage),
        step=latest.record.step if latest else None,
        time=latest.record.time if latest else None,
        checkpoints=len(entries),
        best=rule,
        best_step=best.record.step if best else None,
        source=source_name(catalog.storage, shown.number) if shown else None,
        metrics=best.metrics if best else _newest_metrics(catalog, settings),
        settings=settings,
        on_disk=sum(sizes.values()),
        unhealthy=InRun(catalog.storage, latest).ailment if latest else None,
    )
    return _Summary(row, {_file_key(catalog, file): size for file, size in sizes.items()})


def _settings_of(catalog: Catalog, entry: Entry) -> Settings:
    return flat_settings(InRun(catalog.storage, entry).about_node("config"))


def _newest_metrics(catalog: Catalog, settings: Settings) -> dict[str, float]:
    """Back to the first checkpoint with other settings than these, which are the latest's."""
    metrics: dict[str, float] = {}
    for age, entry in enumerate(reversed(current_line(catalog.entries()))):
        if entry.metrics.keys() - metrics.keys():
            if age and differing_names([settings, _settings_of(catalog, entry)]):
                break
            metrics = entry.metrics | metrics
    return metrics


def _file_key(catalog: Catalog, file: str) -> object:
    storage = catalog.storage
    stat = storage.stat(f"{DATA}/{file}") if storage.traits.has_hard_links else None
    return stat.inode if stat and stat.links > 1 else (storage.identity, file)


# Means


def _means(runs: Sequence[RunRow], over: Collection[str]) -> list[MeanRow]:
    known = dict.fromkeys(name for row in runs for name in row.settings)
    for name in over:
        if known and name not in known:
            raise ValueError(f"No run has the setting {name!r}.{nearest_names(name, known)}")
    groups: dict[object, tuple[Settings, list[RunRow]]] = {}
    for row in runs:
        rest = {name: value for name, value in row.settings.items() if not (name in over or _is_own_path(row, value))}
        # Nothing says which runs are like one that has no config.
        key = (row.best, repr(sorted(rest.items()))) if row.settings else row.run
        groups.setdefault(key, (rest, []))[1].append(row)
    return [_mean_row(rows, settings) for settings, rows in groups.values()]


def _is_own_path(row: RunRow, value: object) -> bool:
    """A setting such as `output_dir`, which leads to the run's folder or into it, would part each run from the rest."""
    folder = Path(row.run).absolute()
    return isinstance(value, str) and (folder.parent.name, folder.name) in itertools.pairwise(Path(value).parts)


def _mean_row(rows: list[RunRow], settings: Settings) -> MeanRow:
    values: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.metrics.items():
            values.setdefault(name, []).append(value)
    # The module `statistics` raises at the NaN or infinity of a run that diverged.
    means = {name: sum(numbers) / len(numbers) for name, numbers in values.items()}
    return MeanRow(
        runs=[row.run for row in rows],
        states=dict(Counter(row.state for row in rows)),
        best=rows[0].best,
        metrics=means,
        std={name: _deviation(numbers, means[name]) for name, numbers in values.items()},
        counts={name: len(numbers) for name, numbers in values.items()},
        settings=settings,
        on_disk=sum(row.on_disk for row in rows),
    )


def _deviation(numbers: list[float], mean: float) -> float | None:
    if len(numbers) < 2:
        return None
    return math.hypot(*(number - mean for number in numbers)) / math.sqrt(len(numbers) - 1)


# As text


class Table(NamedTuple):
    header: list[str]
    rows: list[tuple[str, ...]]
    right: range
    """The columns that are aligned to the right."""
    totals: str
    more_settings: int
    """How many there was no room for."""


def lay_out_table(comparison: Comparison, everything: bool = False) -> Table:
    listing = comparison.listing
    rows = listing.means or listing.runs
    metrics, settings, more_settings = _shown_names(rows, comparison.sorted_column, everything)
    width = None if everything else _MAX_WIDTH
    columns = _mean_columns(listing.means, metrics, width) if listing.means else _columns(listing.runs, metrics, width)
    columns += [(name, [_cell(row.settings.get(name, ""), width) for row in rows]) for name in settings]
    columns.append(("SIZE", [format_size(row.on_disk) for row in rows]))
    right = range(2, len(columns))
    if not listing.means and any(row.unhealthy for row in listing.runs):
        columns.append(("", ["non-finite" if row.unhealthy else "" for row in listing.runs]))
    totals = f"{count(len(listing.runs), 'run')} in {format_size(listing.on_disk)}"
    if listing.saved_by_sharing:
        totals += f"; hard links between them save {format_size(listing.saved_by_sharing)}"
    header, cells = zip(*columns, strict=True)
    return Table(list(header), list(zip(*cells, strict=True)), right, f"{totals}.", more_settings)


def _shown_names(
    rows: Sequence[RunRow | MeanRow], sorted_column: str | None, everything: bool
) -> tuple[list[str], list[str], int]:
    """The metrics and the settings that get a column, and how many settings do not."""
    metrics = by_importance(name for row in rows for name in row.metrics)
    scores = [name for name in best_metrics(row.best for row in rows) if name in metrics]
    settings = list(dict.fromkeys(name for row in rows for name in row.settings))
    # A setting such as `output_dir` differs in every run, and says the least.
    settings.sort(key=lambda name: any("/" in str(row.settings.get(name)) for row in rows))
    if everything:
        return list(dict.fromkeys(scores + metrics)), settings, 0
    shown_metrics, shown_settings = scores or metrics[:_MAX_METRICS], settings[:_MAX_SETTINGS]
    for names, shown in ((metrics, shown_metrics), (settings, shown_settings)):
        if sorted_column in names and sorted_column not in shown:
            shown.insert(0, sorted_column)
    return shown_metrics, shown_settings, len(settings) - len(shown_settings)


def _columns(rows: list[RunRow], metrics: list[str], width: int | None) -> list[tuple[str, list[str]]]:
    columns = [
        ("RUN", [row.run for row in rows]),
        ("STATE", [row.state for row in rows]),
        ("STEP", ["" if row.step is None else str(row.step) for row in rows]),
        ("AGE", ["" if row.time is None else format_age(row.time) for row in rows]),
    ]
    if any(row.best_step is not None for row in rows):
        columns.append(("BEST", ["" if row.best_step is None else f"@{row.best_step}" for row in rows]))
    return columns + [(name, [_cell(row.metrics.get(name, ""), width) for row in rows]) for name in metrics]


def _mean_columns(rows: list[MeanRow], metrics: list[str], width: int | None) -> list[tuple[str, list[str]]]:
    def names(row: MeanRow) -> str:
        return f"{row.runs[0]} and {len(row.runs) - 1} more" if width and len(row.runs) > 1 else ", ".join(row.runs)

    def mean(row: MeanRow, name: str) -> str:
        text = _cell(row.metrics.get(name, ""), width)
        if (std := row.std.get(name)) is not None:
            text += f" ± {std:.2g}"
        if 0 < row.counts.get(name, 0) < len(row.runs):
            text += f" ({row.counts[name]} of {len(row.runs)})"
        return text

    return [
        ("RUNS", [names(row) for row in rows]),
        ("STATES", [", ".join(f"{runs} {state}" for state, runs in row.states.items()) for row in rows]),
        *((name, [mean(row, name) for row in rows]) for name in metrics),
    ]


def _cell(value: object, width: int | None) -> str:
    return f"{value:.5g}" if isinstance(value, float) and width else abridged_path(str(value), width)
