"""`tensorkeep rm`."""

from typing import Annotated

import typer

from tensorkeep.catalog import annotate
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.garbage import collect_garbage
from tensorkeep.catalog.lost import find_lost
from tensorkeep.catalog.select import number_in, select
from tensorkeep.catalog.settle_lost import give_up
from tensorkeep.catalog.stored import source_name
from tensorkeep.cli.output import CHECKPOINT_HELP, AsJson, report
from tensorkeep.messages import format_size
from tensorkeep.sources.runs import open_run, split_source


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
