"""`tensorkeep export`."""

from typing import Annotated

import typer

from tensorkeep.cli.output import DTYPE_HELP, PART_HELP, SOURCE_HELP, AsJson, progress_bar, report


def export(
    source: Annotated[str, typer.Argument(help=SOURCE_HELP)],
    out: Annotated[str, typer.Argument(help="A .safetensors file, a .pt, .pth, .ckpt or .bin file, or a folder.")],
    part: Annotated[str | None, typer.Option(help=PART_HELP)] = None,
    dtype: Annotated[str | None, typer.Option(help=DTYPE_HELP)] = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Change a key prefix. May be repeated.")
    ] = None,
    trim: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB=ROWS", help="Keep only the first ROWS of matching tensors. May be repeated."),
    ] = None,
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Write shards of at most SIZE, such as 5GB, into the folder OUT.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write plain safetensors or a torch.save file. It is written whole, or not at all.

    \b
    tensorkeep export runs/gpt2@best release/model.safetensors --part model --dtype bfloat16
    tensorkeep export runs/gpt2 release/ --max-shard-size 5GB --trim '*wte.weight=50257'
    """
    from tensorkeep.tools.exporting.conversion import Conversion  # This imports torch.
    from tensorkeep.tools.exporting.export import write_export

    rows = _pairs(trim, "--trim takes GLOB=ROWS")
    if not all(value.isdecimal() for value in rows.values()):
        raise ValueError(f"--trim takes a whole number of rows, not {', '.join(rows.values())}.")
    prefixes = _pairs(rename, "--rename takes OLD=NEW")
    conversion = Conversion(dtype, prefixes, {glob: int(count) for glob, count in rows.items()})
    with progress_bar("exporting", None) as progress:
        write_export(source, out, part, conversion, max_shard_size, progress)
    report({"out": out}, f"Wrote {out}.", as_json)


def _pairs(options: list[str] | None, usage: str) -> dict[str, str]:
    pairs = {}
    for option in options or ():
        name, equals, value = option.partition("=")
        if not equals:
            raise ValueError(f"{usage}, not {option!r}.")
        pairs[name] = value
    return pairs
