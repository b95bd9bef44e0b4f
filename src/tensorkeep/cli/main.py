"""The `tensorkeep` command."""

import io
import sys
import warnings
from typing import Annotated

import typer

import tensorkeep
from tensorkeep.cli import checking, converting, cp, diff, keeping, ls, plot, prune, show, status, steering, wrap
from tensorkeep.cli.output import say
from tensorkeep.errors import CheckpointError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS = (
    ls.ls,
    show.show,
    status.status,
    steering.save,
    steering.stop,
    checking.verify,
    checking.repair,
    diff.diff,
    plot.plot,
    keeping.pin,
    keeping.unpin,
    keeping.rm,
    prune.prune,
    cp.cp,
    converting.import_,
    converting.export,
    converting.average,
    wrap.wrap,
)
for command in _COMMANDS:
    name = command.__name__.removesuffix("_")  # `import` is a keyword, so its function is `import_`.
    app.command(name)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"tensorkeep {tensorkeep.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Look into, check and manage PyTorch checkpoints.

    The exit status is 0 for success, 1 for a finding or a failure, and 2 for bad usage.
    """
    if sys.platform == "win32":
        _write_utf8()


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    say(f"tensorkeep: warning: {message}", error=True)


def _write_utf8() -> None:
    """On Windows, a pipe or a file gets a code page that lacks the characters of charts and of many names."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)


def main() -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(prog_name="tensorkeep")
    except (CheckpointError, OSError) as error:
        say(f"tensorkeep: {error}", error=True)
        sys.exit(1)
    except ValueError as error:
        say(f"tensorkeep: {error}", error=True)
        sys.exit(2)
