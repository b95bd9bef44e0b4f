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
    catalogs: dict[str, Catalog] = {}
    doomed: dict[str, tuple[Catalog, int]] = {}
    for source in sources:  # all are found before any goes, since a removal changes what `latest` and `best` mean
        location, at = split_source(source)
        if at is None:
            raise ValueError(f"Say which checkpoint to remove, as in {source}@latest or {source}@1500.")
        catalog = catalogs[location] = catalogs.get(location) or open_run(location)
        number = number_in(at)
        if number not in catalog.unreadable:
            number = annotate.require_unpinned(catalog, select(catalog, at)).number
        assert number is not None
        doomed[source_name(catalog.storage, number)] = catalog, number
    for catalog, number in doomed.values():
        annotate.remove(catalog, number)
    freed = sum(map(sweep, catalogs.values()))
    waiting = any(number == catalog.highest for catalog, number in doomed.values())
    later = " The newest checkpoint's space returns after the next save." if waiting else ""
    report(
        {"removed": list(doomed), "freed": freed},
        f"Removed {', '.join(doomed)}; {format_size(freed)} freed.{later}",
        as_json,
    )
