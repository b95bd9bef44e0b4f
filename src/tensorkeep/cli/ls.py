"""`tensorkeep ls`."""

import math
from collections import Counter
from typing import Annotated, Any

import typer

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.notes import Entry
from tensorkeep.catalog.select import current_line, parse_best, ranked
from tensorkeep.cli.output import AsJson, count, format_age, print_json, print_table, say
from tensorkeep.errors import DamagedError, choices, format_size
from tensorkeep.sources.resolve import find_run, resolve_all

_MOST_METRICS = 6


def ls(
    run: Annotated[str, typer.Argument(help="A run, or another tool's folder.")],
    sort: Annotated[
        str | None, typer.Option(metavar="METRIC", help="Lowest first, or as best= has it. Add :max for highest.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Add the scores of removed checkpoints.")] = False,
    as_json: AsJson = False,
) -> None:
    """List a run's checkpoints, oldest first.

    SIZE is what a checkpoint loads to, and ALONE the bytes on disk that no other checkpoint needs.

    \b
    tensorkeep ls runs/gpt2
    tensorkeep ls runs/gpt2 --all --sort accuracy:max
    """
    catalog = find_run(run)
    listing = _listing(catalog, everything) if catalog else _plain_listing(run)
    rows, best = listing["checkpoints"], catalog.policy().best if catalog else None
    metrics = list(dict.fromkeys(name for row in rows for name in row["metrics"]))
    leading = [parse_best(best)[0]] if best else []
    if sort:
        metric, sign = _ordering(sort, best, metrics)
        rows.sort(
            key=lambda row: math.inf if math.isnan(score := row["metrics"].get(metric, math.nan)) else sign * score
        )
        leading.insert(0, metric)
    if as_json:
        print_json(listing)
    else:
        _print(listing, [name for name in dict.fromkeys(leading + metrics) if name in metrics])
    if listing["unreadable"]:
        raise typer.Exit(1)


def _ordering(sort: str, best: str | None, metrics: list[str]) -> tuple[str, int]:
    if sort in metrics:
        return parse_best(best) if best and parse_best(best)[0] == sort else (sort, 1)
    if sort.rpartition(":")[0] not in metrics:
        raise ValueError(f"No checkpoint has the metric {sort!r}. Choose from: {choices(metrics)}.")
    return parse_best(sort)


def _listing(catalog: Catalog, everything: bool) -> dict[str, Any]:
    entries = catalog.entries()
    files = {entry: entry.sizes() for entry in entries}
    users = Counter(name for sizes in files.values() for name in sizes)
    on_disk = sum({name: size for sizes in files.values() for name, size in sizes.items()}.values())
    best, current = ranked(entries, catalog.policy().best)[:1], set(current_line(entries))

    def row(entry: Entry) -> dict[str, Any]:
        kept, record = entry in files, entry.record
        marks = {
            "latest": kept and entry is entries[-1],
            "best": entry in best,
            "pinned": kept and bool(entry.pins),
            "thinned": kept and entry.thinned,
            "non-finite": not record.finite,
            "abandoned": kept and entry not in current,
            "removed": not kept,
        }
        return {
            "number": entry.number,
            "step": record.step,
            "time": record.time,
            "metrics": entry.metrics,
            "parts": entry.user_parts if kept else [],
            "size": entry.nbytes if kept else None,
            "alone": sum(size for name, size in files[entry].items() if users[name] == 1) if kept else None,
            "marks": [mark for mark, applies in marks.items() if applies],
            "pins": entry.pins if kept else [],
        }

    shown = sorted(entries + catalog.removed_entries(), key=lambda entry: entry.order) if everything else entries
    return {
        "run": catalog.storage.location,
        "checkpoints": [row(entry) for entry in shown],
        "on_disk": on_disk,
        "saved_by_sharing": sum(sum(sizes.values()) for sizes in files.values()) - on_disk,
        "unreadable": [{"number": number, "cause": str(error)} for number, error in sorted(catalog.unreadable.items())],
    }


def _plain_listing(source: str) -> dict[str, Any]:
    """Of another tool's folder, or of one checkpoint."""
    checkpoints, unreadable = resolve_all(source)
    rows = []
    for number, opened in enumerate(checkpoints, 1):
        try:
            parts, size = opened.parts, opened.nbytes
        except DamagedError as error:
            parts, size = [], None
            unreadable.append((opened.source, str(error)))
        marks = ["latest"] * (1 < number == len(checkpoints)) + ["pinned"] * bool(opened.pins)
        facts = {
            "step": opened.step,
            "time": opened.time,
            "metrics": dict(opened.metrics),
            "parts": parts,
            "size": size,
        }
        rows.append(
            {
                "number": number if len(checkpoints) > 1 else None,
                **facts,
                "alone": None,
                "marks": marks,
                "pins": opened.pins,
            }
        )
    damage = [{"number": None, "cause": cause} for _, cause in unreadable]
    return {"run": source, "checkpoints": rows, "on_disk": None, "saved_by_sharing": None, "unreadable": damage}


def _print(listing: dict[str, Any], metrics: list[str]) -> None:
    rows, shown = listing["checkpoints"], metrics[:_MOST_METRICS]
    table = [
        [
            "" if row["number"] is None else f"#{row['number']}",
            "" if row["step"] is None else str(row["step"]),
            format_age(row["time"]),
            *(f"{row['metrics'][name]:.5g}" if name in row["metrics"] else "" for name in shown),
            *("" if row[key] is None else format_size(row[key]) for key in ("size", "alone")),
            ", ".join(f"pinned {' '.join(row['pins'])}" if mark == "pinned" else mark for mark in row["marks"]),
        ]
        for row in rows
    ]
    print_table(["#", "STEP", "AGE", *shown, "SIZE", "ALONE", ""], table, right=range(5 + len(shown)))
    kept = sum("removed" not in row["marks"] for row in rows)
    if listing["on_disk"] is not None:
        on_disk, saved = format_size(listing["on_disk"]), format_size(listing["saved_by_sharing"])
        say(f"{count(kept, 'checkpoint')} in {on_disk}; sharing saves {saved}.")
    if len(metrics) > len(shown):
        say(f"--json and `show` have {count(len(metrics) - len(shown), 'more metric')}.")
    for damaged in listing["unreadable"]:
        say(f"#{damaged['number']} is damaged: " * bool(damaged["number"]) + damaged["cause"], error=True)
