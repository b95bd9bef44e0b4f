"""`tensorkeep diff`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated

import typer

from tensorkeep.cli.output import (
    SOURCE_HELP,
    AsJson,
    abridged,
    count,
    plain,
    print_json,
    print_table,
    progress_bar,
    say,
)
from tensorkeep.sources.difference import Difference, compare
from tensorkeep.sources.resolve import read_source

_MOST_ROWS = 20


def diff(
    a: Annotated[str, typer.Argument(help=SOURCE_HELP)],
    b: Annotated[str, typer.Argument(help="Another.")],
    everything: Annotated[bool, typer.Option("--all", help="Abridge nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compare two checkpoints. Exits with 1 if their contents or configs differ.

    A tensor's change is the norm of B - A over the norm of A. Tensors with equal hashes are not read.

    \b
    tensorkeep diff runs/gpt2@1000 runs/gpt2@latest
    """
    with progress_bar("comparing", read_source(a, lambda opened: opened.nbytes)) as progress:
        found = read_source(a, lambda first: read_source(b, lambda second: compare(first, second, progress)))
    if as_json:
        print_json(dataclasses.asdict(found))
    else:
        _print(found, None if everything else _MOST_ROWS)
    if any((found.config, found.values, found.added, found.removed, found.reshaped, found.cast, found.changed)):
        raise typer.Exit(1)


def _print(found: Difference, most: int | None) -> None:
    def section(header: list[str], rows: Sequence[Sequence[str]]) -> None:
        if rows:
            print_table(header, rows[:most])
            say(f"... {len(rows) - most:,} more; --all shows them\n" if most and len(rows) > most else "")

    for title, changes in (("CONFIG", found.config), ("PROVENANCE", found.provenance), ("VALUE", found.values)):
        section(
            [title, "A", "B"],
            [[name, *(abridged(side or "-", most and 50) for side in sides)] for name, sides in changes.items()],
        )
    section(["ADDED"], [[name] for name in found.added])
    section(["REMOVED"], [[name] for name in found.removed])
    for title, pairs in (("RESHAPED", found.reshaped), ("CAST", found.cast)):
        section([title, "A", "B"], [[name, str(one), str(other)] for name, (one, other) in pairs.items()])
    largest = sorted(found.changed.items(), key=lambda item: -math.inf if math.isnan(item[1] or 0) else -(item[1] or 0))
    section(["CHANGED", "RELATIVE"], [[name, "" if change is None else f"{change:.3g}"] for name, change in largest])
    for source, nan in found.first_nan.items():
        say(plain(f"First NaN in {source}: {nan['tensor']} at {nan['index']}"))
    say(f"{count(len(found.changed), 'tensor')} changed, {found.unchanged:,} the same.")
