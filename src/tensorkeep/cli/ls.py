"""`tensorkeep ls`."""

from typing import Annotated

import typer

from tensorkeep.cli.comparison import compare_runs
from tensorkeep.cli.listing import list_other_source, list_run, print_listing
from tensorkeep.cli.output import AsJson, say
from tensorkeep.cli.sweeps import Sweep, find_runs, gather_runs
from tensorkeep.errors import CheckpointError
from tensorkeep.format.suffixes import POSSIBLE_SUFFIXES
from tensorkeep.sources.resolve import resolve_all
from tensorkeep.sources.runs import find_run
from tensorkeep.sources.text import printable
from tensorkeep.storage.locations import open_storage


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
) -> None:
    """List a run's checkpoints, oldest first, or compare runs.

    SIZE is that of a checkpoint's tensors when loaded, and ALONE the bytes on disk that no other checkpoint needs.
    Several runs get a row each, with the best score, the settings that differ, and the size on disk.

    \b
    tensorkeep ls runs/gpt2
    tensorkeep ls runs/gpt2 --all --sort accuracy:max
    tensorkeep ls runs/sweep --sort val_loss
    """
    if len(run) > 1:
        compare_runs(gather_runs(run), sort, everything, as_json)
        return
    location = run[0]
    catalog = find_run(location)
    if catalog:
        print_listing(list_run(catalog, everything), catalog.policy().best, sort, as_json)
        return
    sweep = find_runs(location)
    if sweep.runs and not _was_imported_in_place(location, sweep):
        compare_runs(sweep, sort, everything, as_json)
        return
    print_listing(list_other_source(location), None, sort, as_json)
    for name in sweep.runs:
        say(printable(f"{location} also holds the run {name}."), error=True)


def _was_imported_in_place(folder: str, sweep: Sweep) -> bool:
    """One run among a series of another tool's checkpoints does not make their folder a sweep."""
    names = open_storage(folder).names("")
    series = [name for name in names if name.endswith(POSSIBLE_SUFFIXES) or name.startswith("checkpoint-")]
    if len(sweep.runs) > 1 or len(series) < 2:
        return False
    try:
        return len(resolve_all(folder)[0]) > 1
    except CheckpointError:
        return False
