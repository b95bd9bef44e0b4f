"""`tensorkeep show`."""

import dataclasses
import datetime
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import typer

from tensorkeep.cli.outline import MAX_TEXT, outline_rows
from tensorkeep.cli.output import PART_HELP, SOURCE_HELP, AsJson, print_json, print_table, say
from tensorkeep.format.tree import (
    Array,
    Node,
    arrays,
    is_optimizer,
    unwrap,
    walk,
)
from tensorkeep.messages import format_size
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.parts import Part, require_part
from tensorkeep.sources.removal import read_source
from tensorkeep.sources.text import abridged, printable
from tensorkeep.tools.statistics import Statistics, statistics_of
from tensorkeep.values.compare import as_json_value, is_scalar, small_values
from tensorkeep.values.secrets import redacted

_ABOUT = ("config", "provenance")


@dataclass(frozen=True)
class Summary:
    source: str
    step: int | None
    time: float | None
    metrics: dict[str, float]
    parts: list[str]
    nbytes: int
    optimizer_state: bool


def show(
    source: Annotated[str, typer.Argument(help=SOURCE_HELP)],
    part: Annotated[str | None, typer.Option(help=PART_HELP)] = None,
    everything: Annotated[bool, typer.Option("--all", help="Show every entry, and long values in full.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what a checkpoint holds. No weights are read, unless --part names one tensor.

    \b
    tensorkeep show runs/gpt2@best
    tensorkeep show agent.safetensors --part optimizer --all
    tensorkeep show runs/gpt2 --part model/lm_head.weight
    """

    def read(opened: Opened) -> tuple[Opened, Summary, Part, Statistics | None]:
        if not part:
            tree = redacted(opened.tree)
            return opened, _summary(opened), Part((), tree, tree), None
        # The whole is redacted, since the names above a part may say that it is a secret.
        found = require_part(redacted(opened.tree_to(part)), part, opened.source)
        return opened, _summary(opened), found, _statistics(opened, found)

    opened, summary, shown, statistics = read_source(source, read)
    if as_json:
        _print_as_json(opened, summary, opened.unpacked(shown.tree), statistics)
        return
    say(printable(opened.source))
    print_table(["", ""], list(_summary_rows(summary)))
    if not part:
        _print_about(opened, everything)
    say()
    rows = outline_rows(opened.contents, shown.path, shown.node, everything)
    print_table(["NAME", "SIZE", "CONTENT"], rows, right=[1])
    if statistics:
        say()
        print_table(["", ""], list(_statistics_rows(statistics)))


def _statistics(opened: Opened, part: Part) -> Statistics | None:
    array = unwrap(part.node)
    if not isinstance(array, Array):
        return None
    opened.warn_of_conflicts(part.path, part.node)
    return statistics_of(opened.contents, array)


def _summary(opened: Opened) -> Summary:
    return Summary(
        source=opened.source,
        step=opened.step,
        time=opened.time,
        metrics=dict(opened.metrics),
        parts=opened.parts,
        nbytes=opened.nbytes,
        optimizer_state=any(is_optimizer(node) for _, node in walk(opened.tree)),
    )


def _print_as_json(opened: Opened, summary: Summary, tree: Node, statistics: Statistics | None) -> None:
    tensors = [
        {"path": "/".join(at), "dtype": array.dtype, "shape": array.shape, "nbytes": array.nbytes}
        for array, at in arrays(tree).items()
    ]
    nodes = {"/".join(at): node for at, node in walk(tree)}
    values = {at: as_json_value(node) for at, node in nodes.items() if is_scalar(node)}
    about = {name: as_json_value(redacted(opened.about_node(name))) for name in _ABOUT}
    print_json(dataclasses.asdict(summary) | about | {"tensors": tensors, "values": values, "statistics": statistics})


def _summary_rows(summary: Summary) -> Iterator[tuple[str, str]]:
    if summary.step is not None:
        yield "step", str(summary.step)
    if summary.time is not None:
        yield "saved", f"{datetime.datetime.fromtimestamp(summary.time).astimezone():%Y-%m-%d %H:%M:%S %Z}"
    yield "size", format_size(summary.nbytes)
    yield "optimizer state", "yes" if summary.optimizer_state else "no"
    for name, value in summary.metrics.items():
        yield f"metric {name}", f"{value:.6g}"


def _statistics_rows(statistics: Statistics) -> Iterator[tuple[str, str]]:
    more = ", ..." if statistics.count > len(statistics.first) else ""
    yield "first values", ", ".join(map(_number, statistics.first)) + more
    if statistics.mean is not None:
        yield "range", f"{_number(statistics.min)} to {_number(statistics.max)}"
        yield "mean", _number(statistics.mean)
    if statistics.std is not None:
        yield "deviation", _number(statistics.std)
    yield "NaN", f"{statistics.nan:,} of {statistics.count:,}"
    if statistics.infinite:
        yield "infinite", f"{statistics.infinite:,} of {statistics.count:,}"


def _number(value: complex | None) -> str:
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def _print_about(opened: Opened, everything: bool) -> None:
    max_text = None if everything else MAX_TEXT
    for name in _ABOUT:
        node = redacted(opened.about_node(name))
        if node is not None:
            say()
            rows = [[".".join(at), abridged(text, max_text)] for at, text in small_values(node)]
            print_table([name.upper(), ""], rows)
