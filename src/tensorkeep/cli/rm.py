"""`tensorkeep rm`."""

from typing import Annotated

import typer

from tensorkeep.catalog import annotate
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.select import number_in, select
from tensorkeep.catalog.stored import source_name
from tensorkeep.catalog.sweep import sweep
from tensorkeep.cli.output import CHECKPOINT_HELP, AsJson, report
from tensorkeep.errors import format_size
from tensorkeep.sources.resolve import open_run, split_source


def rm(sources: Annotated[list[str], typer.Argument(help=CHECKPOINT_HELP)], as_json: AsJson = False) -> None:
    """Remove checkpoints, for good. A pinned one must be unpinned first.

    \b
    tensorkeep rm runs/gpt2@1500 'runs/gpt2@#12'
    """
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
        annotate.remove(catalog, number)
    freed = sum(map(sweep, catalogs.values()))
    sentence = f"Removed {', '.join(targets)}; {format_size(freed)} freed."
    if any(number == catalog.highest for catalog, number in targets.values()):
        sentence += " The newest checkpoint's space returns after the next save."
    report({"removed": list(targets), "freed": freed}, sentence, as_json)


def _number_to_remove(catalog: Catalog, at: str) -> int:
    number = number_in(at)
    if number is not None and number in catalog.unreadable:  # A damaged record can only be named by its number.
        return number
    return annotate.require_unpinned(catalog, select(catalog, at)).number
