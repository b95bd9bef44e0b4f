"""`tensorkeep show`: a checkpoint's summary, and an indented outline of its contents."""

import dataclasses
import datetime
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import typer

from tensorkeep.blocks.contents import Contents
from tensorkeep.cli.output import PART_HELP, SOURCE_HELP, AsJson, print_json, print_table, say
from tensorkeep.format.record import describe_dissent
from tensorkeep.format.tree import (
    Array,
    Entries,
    Items,
    KeyPath,
    Node,
    State,
    arrays,
    children,
    is_optimizer,
    is_packed,
    loaded_size,
    unwrap,
    walk,
)
from tensorkeep.messages import count, format_duration, format_size
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.parts import NamedValue, require_part
from tensorkeep.sources.removal import read_source
from tensorkeep.sources.text import abridged, printable
from tensorkeep.tools.statistics import Statistics, statistics_of
from tensorkeep.values.compare import as_json_value, inline, is_scalar, small_values
from tensorkeep.values.long_lists import length_of, tensor_count, unpack
from tensorkeep.values.secrets import redacted

_ABOUT = ("config", "provenance")
MAX_TEXT = 70
_MAX_CHILDREN = 24
_MAX_PER_FIELD = 8


@dataclass(frozen=True)
class Summary:
    source: str
    step: int | None
    time: float | None
    metrics: dict[str, float]
    parts: list[str]
    nbytes: int
    optimizer_state: bool
    unhealthy: str | None
    replicas: str | None
    cost: dict[str, Any] | None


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

    def read(opened: Opened) -> tuple[Opened, Summary, NamedValue, Statistics | None]:
        if not part:
            tree = redacted(opened.tree)
            return opened, _summary(opened), NamedValue((), tree, tree), None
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
    rows = _outline_rows(opened.contents, shown.path, shown.node, everything)
    print_table(["NAME", "SIZE", "CONTENT"], rows, right=[1])
    if statistics:
        say()
        print_table(["", ""], list(_statistics_rows(statistics)))


def _statistics(opened: Opened, part: NamedValue) -> Statistics | None:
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
        unhealthy=opened.ailment,
        replicas=describe_dissent(opened.record) if opened.record else None,
        cost=msgspec.structs.asdict(opened.record.cost) if opened.record and opened.record.cost else None,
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
    if summary.unhealthy:
        yield "unhealthy", summary.unhealthy
    if summary.replicas:
        yield "replicas", summary.replicas
    if summary.cost:
        waited, seconds = format_duration(summary.cost["waited"]), format_duration(summary.cost["seconds"])
        yield "cost", f"written in {seconds}, of which training waited {waited} for the copy"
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
            rows = []
            for group, values in itertools.groupby(small_values(node), key=lambda value: value[0][:1]):
                found = [[".".join(at), abridged(text, max_text)] for at, text in values]
                if name == "provenance" and not everything and len(found) > _MAX_PER_FIELD:
                    more = f"{len(found) - _MAX_PER_FIELD:,} more; --all shows them"
                    found[_MAX_PER_FIELD:] = [[f"{group[0]}...", more]]
                rows += found
            print_table([name.upper(), ""], rows)


def _outline_rows(contents: Contents, path: KeyPath, tree: Node, everything: bool) -> list[list[str]]:
    """The name, the size and a description of each value in `tree`, which lies at `path`."""
    if path:
        return list(_node_rows(contents, path[-1], tree, 0, everything))
    rows = list(_child_rows(contents, *_shown_of(contents, tree, everything), 0, everything))
    if not rows:  # The checkpoint is a single value, or an empty container.
        rows = list(_node_rows(contents, "value", tree, 0, everything))
    return rows


def _shown_of(contents: Contents, node: Node, everything: bool) -> tuple[Node, int]:
    """The node, and how many children it leaves out: of a packed list, only those that may be printed are unpacked."""
    node = unwrap(node)
    if not is_packed(node):
        return node, 0
    length = length_of(node)
    needed = length if everything else min(length, MAX_TEXT)
    return unpack(node, contents, range(needed)), length - needed


def _node_rows(contents: Contents, name: str, node: Node, depth: int, everything: bool) -> Iterator[list[str]]:
    """Yield a row for the node, and then rows for what it contains."""
    label = "  " * depth + name
    inner, unlisted = _shown_of(contents, node, everything)
    if isinstance(inner, Array):
        tied = ", tied" if inner.tie else ""
        yield [label, format_size(inner.nbytes), f"{inner.dtype} {inner.shape}{tied}"]
        return
    tensors = tensor_count(node)
    text = None if tensors else inline(inner)
    if text is not None:
        yield [label, "", abridged(text, None if everything else MAX_TEXT)]
        return
    assert isinstance(inner, (Entries, Items))
    size = format_size(loaded_size(node)) if tensors else ""
    kind = _kind_of(node, inner)
    yield [label, size, f"{kind}, {count(tensors, 'tensor')}" if tensors else kind]
    yield from _child_rows(contents, inner, unlisted, depth + 1, everything)


def _kind_of(node: Node, inner: Entries | Items) -> str:
    if isinstance(node, State):
        return node.kind
    if isinstance(inner.extra, str):
        return inner.extra
    return inner.kind


def _child_rows(contents: Contents, node: Node, unlisted: int, depth: int, everything: bool) -> Iterator[list[str]]:
    named = list(children(node))
    shown = named if everything else named[: _max_children([child for _, child in named], depth)]
    for name, child in shown:
        yield from _node_rows(contents, name, child, depth, everything)
    if len(shown) < len(named):
        yield ["  " * depth + "...", "", f"{len(named) + unlisted - len(shown):,} more; --all shows them"]


def _max_children(nodes: list[Node], depth: int) -> int:
    """Many dicts deep in the tree tend to be alike, as an optimizer's state for each parameter is. A few will do."""
    if depth > 1 and len(nodes) > 6 and any(isinstance(unwrap(node), Entries) for node in nodes):
        return 3
    return _MAX_CHILDREN
