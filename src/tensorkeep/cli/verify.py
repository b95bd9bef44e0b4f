"""`tensorkeep verify`."""

from collections import defaultdict
from typing import Annotated

import typer

from tensorkeep.blocks.contents import Progress
from tensorkeep.cli.output import SOURCE_HELP, AsJson, count, plain, print_json, progress_bar, say
from tensorkeep.errors import DamagedError
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.resolve import resolve_all
from tensorkeep.sources.stored import InRun


def verify(source: Annotated[str, typer.Argument(help=SOURCE_HELP)], as_json: AsJson = False) -> None:
    """Read every byte and check it against its hash.

    A run without @ means all its checkpoints. A block that several share is read once.

    \b
    tensorkeep verify runs/gpt2
    tensorkeep verify runs/gpt2@best --json
    """
    affected: dict[tuple[str | None, str], list[str]] = defaultdict(list)
    try:
        checkpoints, unreadable = resolve_all(source)
    except DamagedError as error:
        checkpoints, unreadable = [], [(source, str(error))]
    for name, cause in unreadable:
        affected[None, cause].append(name)
    whole = []
    with progress_bar("verifying", _total_bytes(checkpoints)) as progress:
        while checkpoints:
            opened = checkpoints.pop(0)  # so that one index is in memory at a time
            damage = _damage_in(opened, progress)
            if not damage:
                whole.append(opened.source)
            elif not opened.is_gone():
                for finding in damage:
                    affected[finding].append(opened.source)
    if as_json:
        findings = [{"tensor": tensor, "cause": cause, "affects": names} for (tensor, cause), names in affected.items()]
        print_json({"whole": whole, "damage": findings})
    else:
        for (tensor, cause), names in affected.items():
            say(plain(f"{tensor}: {cause}" if tensor else cause) + "\n" + plain(f"  affects {', '.join(names)}"))
        damaged = {name for names in affected.values() for name in names}
        say(f"{count(len(whole), 'checkpoint')} whole, {len(damaged)} damaged.")
    if affected:
        raise typer.Exit(1)


def _damage_in(opened: Opened, progress: Progress) -> list[tuple[str | None, str]]:
    try:
        return list(opened.find_damage(progress).items())
    except DamagedError as error:
        return [(None, str(error))]


def _total_bytes(checkpoints: list[Opened]) -> int | None:
    files = {name: size for c in checkpoints if isinstance(c, InRun) for name, size in c.entry.sizes().items()}
    return sum(files.values()) or (checkpoints[0].nbytes if len(checkpoints) == 1 else None)
