"""`tensorkeep unpin`."""

from typing import Annotated

import typer

from tensorkeep.cli.output import CHECKPOINT_HELP, AsJson, report
from tensorkeep.cli.pin import pins_summary
from tensorkeep.errors import NotFoundError
from tensorkeep.messages import choices
from tensorkeep.sources.checkpoint import Checkpoint
from tensorkeep.sources.runs import split_source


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
        pins_summary(checkpoint),
        f"{checkpoint.source}, step {checkpoint.step}, is no longer pinned as {name}.",
        as_json,
    )
