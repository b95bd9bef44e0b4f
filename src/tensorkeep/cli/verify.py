"""`tensorkeep verify`."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated

import typer

from tensorkeep.blocks.contents import Progress
from tensorkeep.cli.output import SOURCE_HELP, AsJson, count, print_json, printable, progress_bar, say
from tensorkeep.errors import DamagedError
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.resolve import resolve_all
from tensorkeep.sources.stored import InRun


@dataclass(frozen=True)
class Finding:
    tensor: str | None
    """None if the damage is not in one tensor."""
    cause: str
    affects: list[str]
    """The checkpoints that have this damage."""


def verify(source: Annotated[str, typer.Argument(help=SOURCE_HELP)], as_json: AsJson = False) -> None:
    """Read every byte and check it against its hash.

    A run without @ means all its checkpoints. A block that several share is read once.

    \b
    tensorkeep verify runs/gpt2
    tensorkeep verify runs/gpt2@best --json
    """
    undamaged, findings = _verify_all(source)
    if as_json:
        print_json({"whole": undamaged, "damage": findings})
    else:
        _print(undamaged, findings)
    if findings:
        raise typer.Exit(1)


def _verify_all(source: str) -> tuple[list[str], list[Finding]]:
    """Return the undamaged checkpoints, and one finding for each damage, however many checkpoints share it."""
    affected: dict[tuple[str | None, str], list[str]] = defaultdict(list)
    try:
        checkpoints, unreadable = resolve_all(source)
    except DamagedError as error:
        checkpoints, unreadable = [], [(source, str(error))]
    for name, cause in unreadable:
        affected[None, cause].append(name)
    undamaged = []
    with progress_bar("verifying", _total_bytes(checkpoints)) as progress:
        while checkpoints:
            opened = checkpoints.pop(0)  # This keeps only one index in memory at a time.
            damage = _damage_in(opened, progress)
            if not damage:
                undamaged.append(opened.source)
            elif not opened.is_gone():  # A checkpoint that was removed meanwhile is not damaged.
                for tensor, cause in damage:
                    affected[tensor, cause].append(opened.source)
    return undamaged, [Finding(tensor, cause, names) for (tensor, cause), names in affected.items()]


def _print(undamaged: list[str], findings: list[Finding]) -> None:
    for finding in findings:
        say(printable(f"{finding.tensor}: {finding.cause}" if finding.tensor else finding.cause))
        say(printable(f"  affects {', '.join(finding.affects)}"))
    damaged = {name for finding in findings for name in finding.affects}
    say(f"{count(len(undamaged), 'checkpoint')} whole, {len(damaged)} damaged.")


def _damage_in(opened: Opened, progress: Progress) -> list[tuple[str | None, str]]:
    try:
        return list(opened.find_damage(progress).items())
    except DamagedError as error:
        return [(None, str(error))]


def _total_bytes(checkpoints: list[Opened]) -> int | None:
    """Return how much will be read, or None if finding that out would mean opening every checkpoint."""
    file_sizes: dict[str, int] = {}
    for opened in checkpoints:
        if isinstance(opened, InRun):
            file_sizes.update(opened.entry.sizes())
    total = sum(file_sizes.values())
    if total:
        return total
    return checkpoints[0].nbytes if len(checkpoints) == 1 else None
