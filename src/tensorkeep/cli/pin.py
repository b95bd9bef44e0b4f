"""`tensorkeep pin`."""

from typing import Annotated

import typer

from tensorkeep.cli.output import CHECKPOINT_HELP, AsJson, report
from tensorkeep.sources.checkpoint import Checkpoint


def pin(
    source: Annotated[str, typer.Argument(help=CHECKPOINT_HELP)],
    name: Annotated[str, typer.Argument(help="The pin's name. RUN@NAME then means this checkpoint.")],
    as_json: AsJson = False,
) -> None:
    """Keep a checkpoint with all its parts, whatever the retention policy says.

    \b
    tensorkeep pin runs/gpt2@best paper-v1
    """
    checkpoint = Checkpoint(source)
    checkpoint.pin(name)
    report(pins_summary(checkpoint), f"Pinned {checkpoint.source}, step {checkpoint.step}, as {name}.", as_json)


def pins_summary(checkpoint: Checkpoint) -> dict[str, object]:
    return {"source": checkpoint.source, "step": checkpoint.step, "pins": checkpoint.pins}
