"""`tensorkeep ls`: a row for each checkpoint of one run, folder or file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import typer

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.lost import files_elsewhere, find_losses
from tensorkeep.catalog.select import marks_of
from tensorkeep.cli.output import AsJson, named_runs, print_json, print_table, report_problems, say
from tensorkeep.errors import DamagedError, NotFoundError
from tensorkeep.format.notes import Entry
from tensorkeep.format.record import describe_unhealthy
from tensorkeep.messages import count, format_age, format_size
from tensorkeep.sources.nearest import with_nearest_paths
from tensorkeep.sources.resolve import is_sweep, resolve_all
from tensorkeep.sources.runs import find_run, read_catalog
from tensorkeep.sources.sweeps import FoundRuns, find_runs
from tensorkeep.sources.text import printable
from tensorkeep.storage.locations import open_storage
from tensorkeep.viewing.columns import best_metrics, by_importance, parse_sort, sorted_by
from tensorkeep.viewing.table import compare_runs, lay_out_table

_MAX_METRICS = 6


def ls(
    run: Annotated[list[str], typer.Argument(help="A run, another tool's folder, a folder of runs, or several runs.")],
    sort: Annotated[
        str | None,
        typer.Option(
            metavar="METRIC",
            help="Sort by a metric: best first if it is the run's best= metric, else lowest first. Add :min or :max to "
            "choose. Several runs also sort by a setting, step, age or size.",
        ),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Also list removed checkpoints. For several runs, show every column in full.")
    ] = False,
    as_json: AsJson = False,
    mean_over: Annotated[
        list[str] | None,
        typer.Option(metavar="SETTING", help="Average the runs that differ only in this setting. May be repeated."),
    ] = None,
) -> None:
    """List a run's checkpoints, oldest first, or compare runs.

    SIZE is that of a checkpoint's tensors when loaded, and ALONE the bytes on disk that no other checkpoint needs.
    Several runs get a row each, with the state, the best score, the settings that earned it, and the size on disk.

    \b
    tensorkeep ls runs/gpt2
    tensorkeep ls runs/gpt2 --all --sort accuracy:max
    tensorkeep ls runs/sweep --sort val_loss --mean-over seed
    """
    if len(run) > 1 or mean_over:
        _print_sweep(named_runs(run), sort, mean_over or [], everything, as_json)
        return
    location = run[0]
    catalog = find_run(location)
    found = FoundRuns() if catalog else find_runs(location)
    if unsaved := found.run_at(location):  # Its job has made no checkpoint yet.
        catalog = read_catalog(open_storage(unsaved))
    if catalog:
        _print_listing(_list_run(catalog, everything), catalog.policy().best, sort, as_json)
    elif is_sweep(location, found):
        _print_sweep(found, sort, [], everything, as_json)
    else:
        _print_listing(_list_other_source(location), None, sort, as_json)
        for name in found.runs:
            say(printable(f"{location} also holds the run {name}."), error=True)


def _print_sweep(found: FoundRuns, sort: str | None, mean_over: list[str], everything: bool, as_json: bool) -> None:
    comparison = compare_runs(found, sort, mean_over)
    listing = comparison.listing
    if as_json:
        print_json(listing)
    else:
        table = lay_out_table(comparison, everything)
        print_table(table.header, table.rows, right=table.right)
        say(table.totals)
        if table.more_settings:
            say(f"--all and --json have {count(table.more_settings, 'more setting')} in which they differ.")
        report_problems(listing.unreadable)
    if listing.unreadable:
        raise typer.Exit(1)


@dataclass(frozen=True)
class CheckpointRow:
    number: int | None
    step: int | None
    time: float | None
    metrics: dict[str, float]
    parts: list[str]
    size: int | None
    alone: int | None
    """The bytes on disk that no other checkpoint needs."""
    marks: list[str]
    pins: Sequence[str]
    unhealthy: str | None


@dataclass(frozen=True)
class Unreadable:
    number: int | None
    cause: str


@dataclass(frozen=True)
class Recovered:
    step: int
    back_to: int
    length: int
    description: str


@dataclass(frozen=True)
class Listing:
    """What `--json` prints. The totals are None for anything but a run."""

    run: str
    checkpoints: list[CheckpointRow]
    on_disk: int | None
    saved_by_sharing: int | None
    unreadable: list[Unreadable]
    recoveries: Sequence[Recovered] = ()
    elsewhere: int = 0
    """Of `on_disk`, the bytes that only other machines hold."""


def _print_listing(listing: Listing, best: str | None, sort: str | None, as_json: bool) -> None:
    metrics = by_importance(name for row in listing.checkpoints for name in row.metrics)
    first_columns = []
    if sort:
        metric, sign = parse_sort(sort, [best], metrics, "No checkpoint has the metric")
        rows = sorted_by(listing.checkpoints, lambda row: row.metrics.get(metric), sign)
        listing = replace(listing, checkpoints=rows)
        first_columns.append(metric)
    first_columns += best_metrics([best])
    if as_json:
        print_json(listing)
    else:
        _print(listing, [name for name in dict.fromkeys(first_columns + metrics) if name in metrics])
    if listing.unreadable:
        raise typer.Exit(1)


def _list_run(catalog: Catalog, include_removed: bool) -> Listing:
    losses = find_losses(catalog)
    entries = catalog.entries()
    file_sizes = {
        entry: {name: size for name, size in entry.sizes().items() if name not in losses.files.get(entry, ())}
        for entry in entries
    }
    references = Counter(name for sizes in file_sizes.values() for name in sizes)
    marks = marks_of(entries, catalog.policy().best, losses.files)

    def kept_row(entry: Entry) -> CheckpointRow:
        return CheckpointRow(
            number=entry.number,
            step=entry.record.step,
            time=entry.record.time,
            metrics=entry.metrics,
            parts=entry.user_parts,
            size=entry.nbytes,
            alone=sum(size for name, size in file_sizes[entry].items() if references[name] == 1),
            marks=marks[entry],
            pins=entry.pins,
            unhealthy=_ailment(entry),
        )

    shown = entries
    if include_removed:
        shown = sorted(entries + catalog.removed_entries(), key=lambda entry: entry.order)
    distinct_files = {name: size for sizes in file_sizes.values() for name, size in sizes.items()}
    on_disk = sum(distinct_files.values())
    without_sharing = sum(sum(sizes.values()) for sizes in file_sizes.values())
    return Listing(
        run=catalog.storage.location,
        checkpoints=[kept_row(entry) if entry in file_sizes else _removed_row(entry) for entry in shown],
        on_disk=on_disk,
        saved_by_sharing=without_sharing - on_disk,
        unreadable=[Unreadable(number, cause) for number, cause in losses.causes().items()],
        elsewhere=sum(files_elsewhere(catalog.storage, entries).values()),
        recoveries=[
            Recovered(r.step, r.back_to, r.length, r.describe()) for e in entries[-1:] for r in e.record.rewinds
        ],
    )


def _removed_row(entry: Entry) -> CheckpointRow:
    return CheckpointRow(
        number=entry.number,
        step=entry.record.step,
        time=entry.record.time,
        metrics=entry.metrics,
        parts=[],
        size=None,
        alone=None,
        marks=["removed"] if entry.record.finite else ["non-finite", "removed"],
        pins=[],
        unhealthy=_ailment(entry),
    )


def _ailment(entry: Entry) -> str | None:
    return None if entry.record.finite else describe_unhealthy(entry.record)


def _list_other_source(source: str) -> Listing:
    """List another tool's folder, or a single checkpoint."""
    try:
        checkpoints, problems = resolve_all(source)
    except NotFoundError as error:
        raise with_nearest_paths(error, source) from None
    unreadable = [Unreadable(None, str(error)) for _, error in problems]
    several = len(checkpoints) > 1
    latest = next((opened for opened in checkpoints if opened.is_named_latest), checkpoints[-1])
    rows = []
    for number, opened in enumerate(checkpoints, 1):
        try:
            parts, size = opened.parts, opened.nbytes
        except DamagedError as error:
            parts, size = [], None
            unreadable.append(Unreadable(None, str(error)))
        marks = []
        if several and opened is latest:
            marks.append("latest")
        if opened.pins:
            marks.append("pinned")
        if opened.ailment:
            marks.append("non-finite")
        row = CheckpointRow(
            number=number if several else None,
            step=opened.step,
            time=opened.time,
            metrics=dict(opened.metrics),
            parts=parts,
            size=size,
            alone=None,
            marks=marks,
            pins=opened.pins,
            unhealthy=opened.ailment,
        )
        rows.append(row)
    return Listing(source, rows, on_disk=None, saved_by_sharing=None, unreadable=unreadable)


def _print(listing: Listing, metrics: list[str]) -> None:
    shown, hidden = metrics[:_MAX_METRICS], metrics[_MAX_METRICS:]
    header = ["#", "STEP", "AGE", *shown, "SIZE", "ALONE", ""]
    print_table(header, [_cells(row, shown) for row in listing.checkpoints], right=range(len(header) - 1))
    if listing.on_disk is not None and listing.saved_by_sharing is not None:
        kept = sum("removed" not in row.marks for row in listing.checkpoints)
        on_disk, saved = format_size(listing.on_disk), format_size(listing.saved_by_sharing)
        say(f"{count(kept, 'checkpoint')} in {on_disk}; sharing saves {saved}.")
        if listing.elsewhere:
            here, elsewhere = format_size(listing.on_disk - listing.elsewhere), format_size(listing.elsewhere)
            say(f"This machine holds {here} of that, and {elsewhere} is only on the run's other machines.")
    unhealthy = [row for row in listing.checkpoints if row.unhealthy]
    if unhealthy:
        first = min(unhealthy, key=lambda row: row.number or 0)
        say(
            f"The first that is unhealthy, #{first.number}, has {first.unhealthy}."
            if first.number
            else f"It has {first.unhealthy}."
        )
    for recovered in listing.recoveries:
        say(printable(f"Recovered: {recovered.description}"))
    if hidden:
        say(f"--json and `show` have {count(len(hidden), 'more metric')}.")
    for damaged in listing.unreadable:
        if damaged.number:
            say(f"#{damaged.number} is damaged: {damaged.cause}", error=True)
        else:
            say(damaged.cause, error=True)


def _cells(row: CheckpointRow, metrics: list[str]) -> list[str]:
    scores = [f"{row.metrics[name]:.5g}" if name in row.metrics else "" for name in metrics]
    marks = [f"pinned {' '.join(row.pins)}" if mark == "pinned" else mark for mark in row.marks]
    return [
        "" if row.number is None else f"#{row.number}",
        "" if row.step is None else str(row.step),
        "" if row.time is None else format_age(row.time),
        *scores,
        "" if row.size is None else format_size(row.size),
        "" if row.alone is None else format_size(row.alone),
        ", ".join(marks),
    ]
