"""`tensorkeep ls` of several runs: a row for each."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import typer

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.select import current_line, ranked
from tensorkeep.cli.columns import best_metrics, by_importance, parse_sort, sorted_by
from tensorkeep.cli.output import count, format_age, print_json, print_table, say
from tensorkeep.cli.run_settings import Settings, differing_names, flat_settings
from tensorkeep.cli.sweeps import Problem, Sweep, read_runs, report_problems
from tensorkeep.format.names import DATA
from tensorkeep.messages import format_size
from tensorkeep.sources.removal import GoneError, read_unless_gone
from tensorkeep.sources.stored import InRun
from tensorkeep.sources.text import abridged_path

_MAX_METRICS = 2
_MAX_SETTINGS = 6
_MAX_WIDTH = 24


@dataclass(frozen=True)
class RunRow:
    run: str
    step: int | None
    time: float | None
    checkpoints: int
    best: str | None
    """The run's `best=`, such as `val_loss:min`."""
    best_step: int | None
    metrics: dict[str, float]
    """Those of the best checkpoint. Without one, the newest value of each."""
    settings: Settings
    on_disk: int


@dataclass(frozen=True)
class Comparison:
    """What `--json` prints."""

    runs: list[RunRow]
    on_disk: int
    saved_by_sharing: int
    """By hard links between the runs."""
    unreadable: list[Problem]


class _Summary(NamedTuple):
    row: RunRow
    files: dict[object, int]
    """The size of each file, under a key that all hard links to it have in common."""


def compare_runs(sweep: Sweep, sort: str | None, everything: bool, as_json: bool) -> None:
    summaries, problems = read_runs(sweep, _summarize)
    settings = differing_names([summary.row.settings for summary in summaries])
    rows = [summary.row for summary in summaries]
    sorted_column = None
    if sort and rows:
        rows, sorted_column = _sorted(rows, sort)
    rows = [
        replace(row, settings={name: row.settings[name] for name in settings if name in row.settings}) for row in rows
    ]
    on_disk = sum({file: size for summary in summaries for file, size in summary.files.items()}.values())
    comparison = Comparison(rows, on_disk, sum(row.on_disk for row in rows) - on_disk, problems)
    if as_json:
        print_json(comparison)
    else:
        _print(comparison, settings, sorted_column, everything)
        report_problems(problems)
    if problems:
        raise typer.Exit(1)


def _summarize(name: str, catalog: Catalog) -> _Summary:
    settings = _latest_settings(catalog)
    entries, policy = catalog.entries(), catalog.policy()
    best = next(iter(ranked(entries, policy.best)), None)
    newest_metrics = {metric: value for entry in current_line(entries) for metric, value in entry.metrics.items()}
    sizes = {file: size for entry in entries for file, size in entry.sizes().items()}
    row = RunRow(
        run=name,
        step=entries[-1].record.step if entries else None,
        time=entries[-1].record.time if entries else None,
        checkpoints=len(entries),
        best=policy.best,
        best_step=best.record.step if best else None,
        metrics=best.metrics if best else newest_metrics,
        settings=settings,
        on_disk=sum(sizes.values()),
    )
    return _Summary(row, {_file_key(catalog, file): size for file, size in sizes.items()})


def _latest_settings(catalog: Catalog) -> Settings:
    while latest := catalog.latest():
        try:
            config = read_unless_gone(InRun(catalog.storage, latest), lambda opened: opened.about_node("config"))
        except GoneError:
            catalog.refresh()
        else:
            return flat_settings(config)
    return {}


def _file_key(catalog: Catalog, file: str) -> object:
    storage = catalog.storage
    stat = None if storage.remote else storage.stat(f"{DATA}/{file}")
    return stat.inode if stat and stat.links > 1 else (storage.identity, file)


def _sorted(rows: list[RunRow], sort: str) -> tuple[list[RunRow], str]:
    """Also returns the name that they are sorted by."""
    values = {row.run: _sortable_values(row) for row in rows}
    names = dict.fromkeys(name for row in rows for name in values[row.run])
    name, sign = parse_sort(sort, [row.best for row in rows], names, "No run has the metric or setting")
    return sorted_by(rows, lambda row: values[row.run].get(name), sign), name


def _sortable_values(row: RunRow) -> dict[str, object]:
    """If a metric and a setting have the same name, the metric wins."""
    own = {"step": row.step, "age": None if row.time is None else -row.time, "size": row.on_disk}
    return {**own, **row.settings, **row.metrics}


def _print(comparison: Comparison, settings: list[str], sorted_column: str | None, everything: bool) -> None:
    rows = comparison.runs
    metrics = by_importance(name for row in rows for name in row.metrics)
    scores = [name for name in best_metrics(row.best for row in rows) if name in metrics]
    # A setting such as `output_dir` differs in every run, and says the least.
    settings = sorted(settings, key=lambda name: any("/" in str(row.settings.get(name)) for row in rows))
    if everything:
        shown_metrics, shown_settings = list(dict.fromkeys(scores + metrics)), settings
    else:
        shown_metrics, shown_settings = scores or metrics[:_MAX_METRICS], settings[:_MAX_SETTINGS]
    if sorted_column in metrics and sorted_column not in shown_metrics:
        shown_metrics = [sorted_column, *shown_metrics]
    if sorted_column in settings and sorted_column not in shown_settings:
        shown_settings = [sorted_column, *shown_settings]

    width = None if everything else _MAX_WIDTH
    columns = [
        ("RUN", [row.run for row in rows]),
        ("STEP", ["" if row.step is None else str(row.step) for row in rows]),
        ("AGE", ["" if row.time is None else format_age(row.time) for row in rows]),
    ]
    if any(row.best_step is not None for row in rows):
        columns.append(("BEST", ["" if row.best_step is None else f"@{row.best_step}" for row in rows]))
    columns += [(name, [_cell(row.metrics.get(name, ""), width) for row in rows]) for name in shown_metrics]
    columns += [(name, [_cell(row.settings.get(name, ""), width) for row in rows]) for name in shown_settings]
    columns.append(("SIZE", [format_size(row.on_disk) for row in rows]))
    header, cells = zip(*columns, strict=True)
    print_table(header, list(zip(*cells, strict=True)), right=range(1, len(header)))

    totals = f"{count(len(rows), 'run')} in {format_size(comparison.on_disk)}"
    if comparison.saved_by_sharing:
        totals += f"; hard links between them save {format_size(comparison.saved_by_sharing)}"
    say(f"{totals}.")
    if len(settings) > len(shown_settings):
        say(f"--all and --json have {count(len(settings) - len(shown_settings), 'more setting')} in which they differ.")


def _cell(value: object, width: int | None) -> str:
    return f"{value:.5g}" if isinstance(value, float) and width else abridged_path(str(value), width)
