"""`tensorkeep pin`, `unpin`, `rm` and `prune`: decide which checkpoints stay."""

import contextlib
from dataclasses import dataclass
from typing import Annotated

import msgspec
import typer

from tensorkeep.catalog import annotate
from tensorkeep.catalog import prune as pruning
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.garbage import collect_garbage
from tensorkeep.catalog.lost import find_lost
from tensorkeep.catalog.retention import Rules, Verdict, check_policy, judge
from tensorkeep.catalog.select import fallback_order, number_in, select
from tensorkeep.catalog.settle_lost import give_up
from tensorkeep.catalog.stored import run_fetcher, source_name
from tensorkeep.cli.output import CHECKPOINT_HELP, AsJson, print_json, print_table, report, say
from tensorkeep.errors import DamagedError, NotFoundError
from tensorkeep.messages import choices, count, format_size
from tensorkeep.sources.checkpoint import Checkpoint
from tensorkeep.sources.runs import open_run, split_source
from tensorkeep.sources.stored import InRun


def pin(
    source: Annotated[str, typer.Argument(help=CHECKPOINT_HELP)],
    name: Annotated[str, typer.Argument(help="The pin's name. RUN@NAME then means this checkpoint.")],
    as_json: AsJson = False,
) -> None:
    """Keep a checkpoint with all its parts, whatever the retention policy says.

    \b
    tensorkeep pin runs/gpt2@best paper-v1
    """
    checkpoint = Checkpoint(source)
    checkpoint.pin(name)
    report(_pins_summary(checkpoint), f"Pinned {checkpoint.source}, step {checkpoint.step}, as {name}.", as_json)


def _pins_summary(checkpoint: Checkpoint) -> dict[str, object]:
    return {"source": checkpoint.source, "step": checkpoint.step, "pins": checkpoint.pins}


def unpin(
    source: Annotated[str, typer.Argument(help=CHECKPOINT_HELP)],
    name: Annotated[
        str | None, typer.Argument(help="The pin to take away. Not needed if the source is RUN@PIN.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Take a pin away. The next prune may then remove the checkpoint.

    \b
    tensorkeep unpin runs/gpt2@paper-v1
    tensorkeep unpin runs/gpt2@1500 paper-v1
    """
    _, at = split_source(source)
    checkpoint = Checkpoint(f"{source}@{name}" if name and at is None else source)
    if not name:
        if at is None or at not in checkpoint.pins:
            raise NotFoundError(f"Name the pin to take from {checkpoint.source}. Its pins: {choices(checkpoint.pins)}.")
        name = at
    checkpoint.unpin(name)
    report(
        _pins_summary(checkpoint),
        f"{checkpoint.source}, step {checkpoint.step}, is no longer pinned as {name}.",
        as_json,
    )


def rm(
    sources: Annotated[list[str], typer.Argument(help=CHECKPOINT_HELP)],
    as_json: AsJson = False,
    lost: Annotated[
        bool,
        typer.Option(
            "--lost", help="Take runs as the arguments, and give up their checkpoints whose records are lost."
        ),
    ] = False,
) -> None:
    """Remove checkpoints, for good. A pinned one must be unpinned first.

    \b
    tensorkeep rm runs/gpt2@1500 'runs/gpt2@#12'
    tensorkeep rm --lost runs/gpt2
    """
    removed, catalogs = _remove_lost(sources) if lost else _remove(sources)
    freed = sum(map(collect_garbage, catalogs))
    sentence = f"Removed {', '.join(removed) or 'no checkpoint'}; {format_size(freed)} freed."
    if not lost and any(source_name(catalog.storage, catalog.highest) in removed for catalog in catalogs):
        sentence += " The newest checkpoint's space returns after the next save."
    report({"removed": removed, "freed": freed}, sentence, as_json)


def _remove(sources: list[str]) -> tuple[list[str], list[Catalog]]:
    # All are found before any is removed, because a removal changes what `latest` and `best` mean.
    catalogs: dict[str, Catalog] = {}
    targets: dict[str, tuple[Catalog, int]] = {}
    for source in sources:
        location, at = split_source(source)
        if at is None:
            raise ValueError(f"Say which checkpoint to remove, as in {source}@latest or {source}@1500.")
        if location not in catalogs:
            catalogs[location] = open_run(location)
        catalog = catalogs[location]
        number = _number_to_remove(catalog, at)
        targets[source_name(catalog.storage, number)] = catalog, number
    for catalog, number in targets.values():
        if number in catalog.numbers:
            annotate.remove_by_hand(catalog, number)
        else:
            give_up(catalog, [range(number, number + 1)])
    return list(targets), list(catalogs.values())


def _remove_lost(runs: list[str]) -> tuple[list[str], list[Catalog]]:
    catalogs = [open_run(run) for run in runs]
    removed = []
    for catalog in catalogs:
        numbers = give_up(catalog, find_lost(catalog).ranges)
        removed += [source_name(catalog.storage, number) for number in numbers]
    return removed, catalogs


def _number_to_remove(catalog: Catalog, at: str) -> int:
    number = number_in(at)
    # A damaged or lost record can only be named by its number.
    if number is not None and (number in catalog.unreadable or number in find_lost(catalog)):
        return number
    return annotate.require_unpinned(catalog, select(catalog, at)).number


@dataclass(frozen=True)
class PruneRow:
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
    for entry in [] if catalog.storage.traits.slow_requests else fallback_order(catalog.entries()):
        with contextlib.suppress(DamagedError):
            if not InRun(catalog.storage, entry, fetcher).find_damage():
                break
        damaged.append(entry.number)
    return damaged


def _rows(verdict: Verdict) -> list[PruneRow]:
    rows = []
    for entry in sorted([*verdict.kept, *verdict.removed], key=lambda entry: entry.order):
        if entry in verdict.thinned:
            action = "thin"
        elif entry in verdict.kept:
            action = "keep"
        else:
            action = "remove"
        rows.append(PruneRow(entry.number, entry.record.step, action, verdict.kept.get(entry, [])))
    return rows
