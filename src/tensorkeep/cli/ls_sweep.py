"""`tensorkeep ls` of several runs: a row for each, with the settings in which they differ."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import typer

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.select import current_line, ranked
from tensorkeep.cli.columns import best_metrics, by_importance, parse_sort, sorted_by
from tensorkeep.cli.output import format_age, print_json, print_table, report_problems, say
from tensorkeep.format.names import DATA
from tensorkeep.format.tree import Entries, Items, Node, Text, children
from tensorkeep.messages import count, format_size
from tensorkeep.sources.removal import GoneError, read_unless_gone
from tensorkeep.sources.stored import InRun
from tensorkeep.sources.sweeps import FoundRuns, Problem, read_runs
from tensorkeep.sources.text import abridged_path
from tensorkeep.values.compare import inline, is_scalar
from tensorkeep.values.secrets import redacted

_MAX_METRICS = 2
_MAX_SETTINGS = 6
_MAX_WIDTH = 24
Settings = dict[str, object]
"""By dotted name, such as `optimizer.lr`."""

_AS_WRITTEN = ("Path", "str", "Decimal", "date", "time", "dtype", "device", "version")
"""A `Text` node whose kind ends in one of these is shown as it is stored."""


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
    unhealthy: str | None
    """What is wrong with its latest checkpoint."""


@dataclass(frozen=True)
class SweepListing:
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


def compare_runs(sweep: FoundRuns, sort: str | None, everything: bool, as_json: bool) -> None:
    summaries, problems = read_runs(sweep, _summarize)
    settings = _differing_names([summary.row.settings for summary in summaries])
    rows = [summary.row for summary in summaries]
    sorted_column = None
    if sort and rows:
        rows, sorted_column = _sorted(rows, sort)
    rows = [
        replace(row, settings={name: row.settings[name] for name in settings if name in row.settings}) for row in rows
    ]
    on_disk = sum({file: size for summary in summaries for file, size in summary.files.items()}.values())
    listing = SweepListing(rows, on_disk, sum(row.on_disk for row in rows) - on_disk, problems)
    if as_json:
        print_json(listing)
    else:
        _print(listing, settings, sorted_column, everything)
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
        unhealthy=InRun(catalog.storage, entries[-1]).ailment if entries else None,
    )
    return _Summary(row, {_file_key(catalog, file): size for file, size in sizes.items()})


def _latest_settings(catalog: Catalog) -> Settings:
    while latest := catalog.latest():
        try:
            config = read_unless_gone(InRun(catalog.storage, latest), lambda opened: opened.about_node("config"))
        except GoneError:
            catalog.refresh()
        else:
            return _flat_settings(config)
    return {}


def _file_key(catalog: Catalog, file: str) -> object:
    storage = catalog.storage
    stat = storage.stat(f"{DATA}/{file}") if storage.traits.has_hard_links else None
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


def _print(listing: SweepListing, settings: list[str], sorted_column: str | None, everything: bool) -> None:
    rows = listing.runs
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
    numbers = range(1, len(columns))
    if any(row.unhealthy for row in rows):
        columns.append(("", ["non-finite" if row.unhealthy else "" for row in rows]))
    header, cells = zip(*columns, strict=True)
    print_table(header, list(zip(*cells, strict=True)), right=numbers)

    totals = f"{count(len(rows), 'run')} in {format_size(listing.on_disk)}"
    if listing.saved_by_sharing:
        totals += f"; hard links between them save {format_size(listing.saved_by_sharing)}"
    say(f"{totals}.")
    if len(settings) > len(shown_settings):
        say(f"--all and --json have {count(len(settings) - len(shown_settings), 'more setting')} in which they differ.")


def _cell(value: object, width: int | None) -> str:
    return f"{value:.5g}" if isinstance(value, float) and width else abridged_path(str(value), width)


def _flat_settings(config: Node) -> Settings:
    return _flattened(redacted(config), "")


def _flattened(node: Node, prefix: str) -> Settings:
    settings: Settings = {}
    for name, child in children(node):
        if _is_group(child):
            settings |= _flattened(child, f"{prefix}{name}.")
        else:
            settings[prefix + name] = _value(child)
    return settings


def _differing_names(configs: Sequence[Settings]) -> list[str]:
    """The settings that some of the configs lack, or have another value for. Empty configs are not compared."""
    configs = [config for config in configs if config]
    names = dict.fromkeys(name for config in configs for name in config)
    # By their text, so that NaN equals NaN, and 1 differs from True.
    return [name for name in names if len({repr(config.get(name, ...)) for config in configs}) > 1]


def _is_group(node: Node) -> bool:
    if isinstance(node, Items):
        return not all(map(is_scalar, node.items))
    return isinstance(node, Entries) and bool(node.keys) and node.kind != "enum" and node.keys != ["repr"]


def _value(node: Node) -> object:
    if isinstance(node, Items):
        return [_value(item) for item in node.items]
    if isinstance(node, Entries) and node.values:  # This is an enum's name, or an object's repr.
        return _value(node.values[0])
    if isinstance(node, Text):
        return _text_value(node)
    return node if is_scalar(node) else inline(node)


def _text_value(node: Text) -> object:
    if node.kind.endswith(_AS_WRITTEN):
        return node.text
    text = node.text if node.kind == "float" else str(inline(node))
    if node.kind in ("float", "int", "numpy"):  # Rates from `np.logspace` must sort as numbers.
        for number in (int, float):
            with contextlib.suppress(ValueError):
                return number(text)
    return text
