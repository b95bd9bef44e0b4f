"""`tensorkeep repair`."""

from typing import Annotated

import typer

from tensorkeep.cli.output import AsJson, count, print_json, progress_bar, say
from tensorkeep.copies.repair.repair import advice_after_repair, open_damaged_run, repair_run
from tensorkeep.sources.runs import open_run
from tensorkeep.sources.text import printable


def repair(
    run: Annotated[str, typer.Argument(help="The run to mend: a folder or a URL.")],
    copies: Annotated[
        list[str] | None,
        typer.Option("--from", metavar="RUN", help="A mirror, or any run with the same data. May be repeated."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Mend damaged or missing files, from the run itself and from others.

    It changes no step, order, pin or score, and is safe while the run trains. Exits with 1 if some damage remains.

    \b
    tensorkeep repair runs/gpt2
    tensorkeep repair runs/gpt2 --from s3://bucket/gpt2
    """
    catalog, others = open_damaged_run(run), [open_run(copy) for copy in copies or ()]
    sizes = {name: size for entry in catalog.entries() for name, size in entry.sizes().items()}
    with progress_bar("checking", sum(sizes.values())) as progress:
        report = repair_run(catalog, others, progress)
    if as_json:
        print_json(report)
    else:
        for path in report.mended:
            say(printable(f"Mended {path}"))
        for line in report.other_links:
            say(printable(line))
        for line in report.unmended:
            say(printable(f"Not mended: {line}"))
        outcome = advice_after_repair(catalog) if report.unmended else "Nothing is damaged."
        say(printable(f"Mended {count(len(report.mended), 'file')}. {outcome}"))
    if report.unmended:
        raise typer.Exit(1)
