"""`tensorkeep diff`."""

import math
from collections.abc import Mapping
from typing import Annotated

import typer

from tensorkeep.cli.output import PART_HELP, SOURCE_HELP, AsJson, count, print_json, print_table, progress_bar, say
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.removal import read_source
from tensorkeep.sources.text import abridged, printable
from tensorkeep.tools.difference import Difference, compare

_MAX_ROWS = 20
_MAX_TEXT = 50


def diff(
    a: Annotated[str, typer.Argument(help=SOURCE_HELP)],
    b: Annotated[str, typer.Argument(help="The checkpoint to compare it with.")],
    everything: Annotated[bool, typer.Option("--all", help="Show every change, and long values in full.")] = False,
    as_json: AsJson = False,
    part: Annotated[str | None, typer.Option(help=PART_HELP)] = None,
) -> None:
    """Compare two checkpoints. Exits with 1 if their contents or configs differ.

    A tensor's change is the norm of B - A over the norm of A. Tensors with equal hashes are not read.

    \b
    tensorkeep diff runs/gpt2@1000 runs/gpt2@latest
    tensorkeep diff runs/gpt2@1000 runs/gpt2@latest --part model/transformer.h.3
    """
    difference = _compare_sources(a, b, part)
    if as_json:
        print_json(difference)
    else:
        _print(difference, everything)
    if _differs(difference):
        raise typer.Exit(1)


def _compare_sources(a: str, b: str, part: str | None) -> Difference:
    nbytes = None if part else read_source(a, lambda opened: opened.nbytes)
    with progress_bar("comparing", nbytes) as progress:

        def compare_with_b(first: Opened) -> Difference:
            return read_source(b, lambda second: compare(first, second, progress, part))

        return read_source(a, compare_with_b)


def _differs(difference: Difference) -> bool:
    """A change in the provenance is shown, but it does not count here."""
    tensors = (difference.added, difference.removed, difference.reshaped, difference.cast, difference.changed)
    return any((difference.config, difference.values, *tensors))


def _print(difference: Difference, everything: bool) -> None:
    for header, rows in _tables(difference, None if everything else _MAX_TEXT):
        if not rows:
            continue
        shown = rows if everything else rows[:_MAX_ROWS]
        print_table(header, shown)
        if len(shown) < len(rows):
            say(f"... {len(rows) - len(shown):,} more; --all shows them")
        say()
    for source, nan in difference.first_nan.items():
        say(printable(f"First NaN in {source}: {nan['tensor']} at {nan['index']}"))
    say(f"{count(len(difference.changed), 'tensor')} changed, {difference.unchanged:,} the same.")


def _tables(difference: Difference, max_text: int | None) -> list[tuple[list[str], list[list[str]]]]:
    """Return the header and the rows for each kind of change."""

    def text_rows(changes: Mapping[str, tuple[str | None, str | None]]) -> list[list[str]]:
        return [[name, abridged(a or "-", max_text), abridged(b or "-", max_text)] for name, (a, b) in changes.items()]

    return [
        (["CONFIG", "A", "B"], text_rows(difference.config)),
        (["PROVENANCE", "A", "B"], text_rows(difference.provenance)),
        (["VALUE", "A", "B"], text_rows(difference.values)),
        (["ADDED"], [[name] for name in difference.added]),
        (["REMOVED"], [[name] for name in difference.removed]),
        (["RESHAPED", "A", "B"], [[name, str(a), str(b)] for name, (a, b) in difference.reshaped.items()]),
        (["CAST", "A", "B"], [[name, a, b] for name, (a, b) in difference.cast.items()]),
        (["CHANGED", "RELATIVE"], _changed_rows(difference)),
    ]


def _changed_rows(difference: Difference) -> list[list[str]]:
    """Weights come before optimizer state, and within each the largest change first. NaN is infinitely large."""
    changed = difference.changed

    def magnitude(name: str) -> float:
        change = changed[name] or 0.0
        return math.inf if math.isnan(change) else change

    rows = []
    for name in sorted(changed, key=lambda name: (difference.is_optimizer_state(name), -magnitude(name))):
        change = changed[name]
        rows.append([name, "" if change is None else f"{change:.3g}"])
    return rows
