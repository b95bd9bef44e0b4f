"""`tensorkeep prune`."""

import contextlib
from dataclasses import dataclass
from typing import Annotated

import msgspec
import typer

from tensorkeep.catalog import prune as pruning
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.retention import Rules, Verdict, check_policy, judge
from tensorkeep.catalog.select import fallback_order
from tensorkeep.catalog.stored import run_fetcher
from tensorkeep.cli.output import AsJson, count, print_json, print_table, say
from tensorkeep.errors import DamagedError
from tensorkeep.messages import format_size
from tensorkeep.sources.runs import open_run
from tensorkeep.sources.stored import InRun


@dataclass(frozen=True)
class Row:
    number: int
    step: int
    action: str
    reasons: list[str]
    """Why the checkpoint is kept."""


def prune(
    run: Annotated[str, typer.Argument(help="A run's folder.")],
    keep_last: Annotated[int | None, typer.Option(metavar="N", help="Keep the newest N.")] = None,
    keep_best: Annotated[int | None, typer.Option(metavar="N", help="Keep the best N, by the run's metric.")] = None,
    keep_every: Annotated[
        int | None, typer.Option(metavar="N", help="Keep every step that is a multiple of N.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would go, and change nothing.")] = False,
    as_json: AsJson = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Also remove what was left behind, or is kept only by earlier rules.")
    ] = False,
) -> None:
    """Remove the checkpoints that the run's retention policy does not keep.

    The options override the stored policy, for this call only. Nothing is removed unless the run has a keep_last, or
    --keep-last is given. It is safe while the run trains.

    \b
    tensorkeep prune runs/gpt2 --keep-last 2 --dry-run
    """
    catalog = open_run(run)
    given = {"keep_last": keep_last, "keep_best": keep_best, "keep_every": keep_every}
    changes = {name: value for name, value in given.items() if value is not None}
    policy = msgspec.structs.replace(catalog.policy(), **changes)
    if keep_best and policy.best is None:
        raise ValueError(
            f"--keep-best needs a metric, and {run} was not saved with Run(best=...). Pin what should stay."
        )
    rules = Rules(check_policy(policy), overriding=changes, strict=strict)
    damaged = _damaged_newest(catalog) if policy.keep_last is not None or policy.thin_to else []
    if dry_run:
        verdict, freed = pruning.rehearse_prune(catalog, rules, damaged)
    else:
        verdict, freed = pruning.prune(catalog, rules, damaged=damaged)
    rows = _rows(verdict)
    if as_json:
        print_json({"dry_run": dry_run, "checkpoints": rows, "freed": freed})
        return
    table = [[f"#{row.number}", str(row.step), row.action, ", ".join(row.reasons)] for row in rows]
    print_table(["#", "STEP", "ACTION", "KEPT AS"], table, right=(0, 1))
    removed, size = count(len(verdict.removed), "checkpoint"), format_size(freed)
    say(f"Would remove {removed} and free {size}." if dry_run else f"Removed {removed} and freed {size}.")
    if policy.keep_last is None:
        say("Nothing is removed without --keep-last.")
    elif not (strict or damaged) and (more := judge(list(verdict.kept), rules._replace(strict=True)).removed):
        say(f"--strict would remove {len(more)} more.")


def _damaged_newest(catalog: Catalog) -> list[int]:
    """Read the checkpoints that a resume would try, up to the first sound one. In a bucket that would cost too much."""
    damaged, fetcher = [], run_fetcher(catalog.storage)
    for entry in [] if catalog.storage.remote else fallback_order(catalog.entries()):
        with contextlib.suppress(DamagedError):
            if not InRun(catalog.storage, entry, fetcher).find_damage():
                break
        damaged.append(entry.number)
    return damaged


def _rows(verdict: Verdict) -> list[Row]:
    rows = []
    for entry in sorted([*verdict.kept, *verdict.removed], key=lambda entry: entry.order):
        if entry in verdict.thinned:
            action = "thin"
        elif entry in verdict.kept:
            action = "keep"
        else:
            action = "remove"
        rows.append(Row(entry.number, entry.record.step, action, verdict.kept.get(entry, [])))
    return rows
