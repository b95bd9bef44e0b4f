"""`tensorkeep average`."""

from typing import Annotated

import typer

from tensorkeep.cli.output import DTYPE_HELP, AsJson, count, progress_bar, report
from tensorkeep.messages import command_line
from tensorkeep.sources.checkpoint import Checkpoint, Source
from tensorkeep.tools.averaging.choosing import best_checkpoints, last_checkpoints


def average(
    sources: Annotated[
        list[str], typer.Argument(help="The checkpoints to average. With --last or --best, the runs to take them from.")
    ],
    out: Annotated[str, typer.Option("--out", "-o", help="A .safetensors file, a torch.save file, or a folder.")],
    last: Annotated[int | None, typer.Option(metavar="K", min=1, help="Take the last K of each run.")] = None,
    best: Annotated[int | None, typer.Option(metavar="K", min=1, help="Take the best K of each run.")] = None,
    by: Annotated[
        str | None,
        typer.Option(metavar="METRIC:min|max", help="What --best ranks by. The default is the run's best= setting."),
    ] = None,
    coefficients: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,...",
            help="A weight for each checkpoint, in the order named. --last takes the oldest first, --best the best.",
        ),
    ] = None,
    part: Annotated[
        str | None, typer.Option(help="The part to average, or a path inside one. The default is the model.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help=DTYPE_HELP)] = None,
    as_json: AsJson = False,
) -> None:
    """Write the mean of several checkpoints' weights.

    \b
    tensorkeep average runs/gpt2 --last 5 -o averaged.safetensors
    tensorkeep average runs/a@best runs/b@best --coefficients 2,1 -o soup.pt --part model
    """
    if last and best:
        raise ValueError("Give --last or --best, not both.")
    if by and not best:
        raise ValueError("--by says what --best ranks by. Give --best K too.")
    if len(sources) == 1 and not (last or best):
        advice = command_line("average", sources[0], "--last", "3", "-o", out)
        raise ValueError(f"Name several sources, or say which checkpoints of a run to take, as in `{advice}`.")
    factors = None if coefficients is None else _numbers(coefficients)
    chosen: list[Source] = []
    for source in sources:
        if last:
            chosen += map(Checkpoint._of, last_checkpoints(source, last))
        elif best:
            chosen += map(Checkpoint._of, best_checkpoints(source, best, by))
        else:
            chosen.append(source)

    from tensorkeep.tools.averaging.average import write_average  # This imports torch.

    with progress_bar("averaging", None) as progress:
        averaged = write_average(chosen, out, part, factors, dtype, progress)
    steps = [str(source.step) for source in averaged if source.step is not None]
    of_steps = f", of steps {', '.join(steps)}" if len(steps) == len(averaged) else ""
    sentence = f"Wrote {out}, the average of {count(len(averaged), 'checkpoint')}{of_steps}."
    report({"out": out, "sources": averaged}, sentence, as_json)


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise ValueError(f"--coefficients takes numbers between commas, such as 1,2,3, not {text!r}.") from None
