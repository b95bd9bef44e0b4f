"""`tensorkeep import`."""

from typing import Annotated, Literal

import typer

from tensorkeep.cli.output import AsJson, count, print_json, progress_bar, say
from tensorkeep.errors import CheckpointError
from tensorkeep.sources.runs import find_run
from tensorkeep.sources.text import printable
from tensorkeep.storage.locations import open_storage


def import_(
    source: Annotated[str, typer.Argument(help="Another tool's checkpoint file, or its folder.")],
    run: Annotated[str, typer.Argument(help="The run to write.")],
    step: Annotated[
        str | None,
        typer.Option(
            metavar="N|auto", help="The step to give a single checkpoint. auto reads it from a key such as global_step."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Turn another tool's checkpoints into a run, with their steps, metrics, curves and config.

    The source is not touched. Run it again after an interruption, and it adds only what is missing. Exits with 1 if
    something could not be read.

    \b
    tensorkeep import old/experiment runs/experiment
    tensorkeep import old/ckpt.pt runs/gpt2 --step auto
    """
    # These import torch, which most commands can do without.
    from tensorkeep.sources.foreign import survey
    from tensorkeep.tools.importing import import_layout

    choice = _step_choice(step)
    if open_storage(run).identity == open_storage(source).identity:
        raise ValueError("An import never touches its source. Name another folder for the run.")
    if find_run(source):
        raise CheckpointError(f"{source} is a run already. Use `tensorkeep cp`.")
    existing = find_run(run)
    target = existing.storage if existing else open_storage(run)
    layout = survey(source)
    with progress_bar("importing", len(layout.checkpoints), in_bytes=False) as done:
        report = import_layout(layout, target, done, choice)
    if as_json:
        print_json(report)
    else:
        there = f"; {len(report.already_there)} were there already" if report.already_there else ""
        say(printable(f"Imported {count(len(report.imported), 'checkpoint')} into {run}{there}."))
        for note in report.notes:
            say(printable(note))
        for line in report.not_carried + report.problems:
            say(printable(f"Not carried: {' '.join(line.split())}"))
    if report.problems:
        raise typer.Exit(1)


def _step_choice(text: str | None) -> int | Literal["auto"] | None:
    if text is None:
        return None
    if text == "auto":
        return "auto"
    if not text.isdecimal() or len(text) > 15:
        raise ValueError(f"--step takes auto or a whole number of at most 15 digits, not {text!r}.")
    return int(text)
