"""`tensorkeep show`."""

import datetime
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from tensorkeep.blocks.tree import Array, Entries, Items, Node, State, arrays, children, fields, unwrap, walk
from tensorkeep.cli.output import SOURCE_HELP, AsJson, abridged, count, plain, print_json, print_table, say
from tensorkeep.errors import format_size
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.resolve import read_source
from tensorkeep.values.compare import as_json_value, inline, is_scalar, small_values

_MOST_CHILDREN = 24
_MOST_TEXT = 70
_ABOUT = ("config", "provenance")


def show(
    source: Annotated[str, typer.Argument(help=SOURCE_HELP)],
    part: Annotated[str | None, typer.Option(help="Only this part, or a path inside one.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Abridge nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what a checkpoint holds, without reading its weights.

    \b
    tensorkeep show runs/gpt2@best
    tensorkeep show agent.safetensors --part optimizer --all
    """
    opened, summary = read_source(source, lambda opened: (opened, _summary(opened)))
    path, tree = opened.part(part) if part else ((), opened.tree)
    if as_json:
        found = {"/".join(at): node for at, node in walk(tree, path)}
        tensors = [
            {"path": "/".join(at), "dtype": a.dtype, "shape": a.shape, "nbytes": a.nbytes}
            for a, at in arrays(tree, path).items()
        ]
        values = {at: as_json_value(node) for at, node in found.items() if is_scalar(node)}
        about = {name: as_json_value(opened.about_node(name)) for name in _ABOUT}
        print_json(summary | about | {"tensors": tensors, "values": values})
        return
    say(plain(opened.source))
    print_table(["", ""], list(_facts(summary)))
    for name in () if part else _ABOUT:
        if (node := opened.about_node(name)) is not None:
            say()
            most = None if everything else _MOST_TEXT
            print_table([name.upper(), ""], [[".".join(at), abridged(text, most)] for at, text in small_values(node)])
    say()
    rows = _rows(path[-1], tree, 0, everything) if path else _child_rows(tree, 0, everything)
    print_table(["NAME", "SIZE", "CONTENT"], list(rows) or list(_rows("value", tree, 0, everything)), right=[1])


def _summary(opened: Opened) -> dict[str, Any]:
    return {
        "source": opened.source,
        "step": opened.step,
        "time": opened.time,
        "metrics": dict(opened.metrics),
        "parts": opened.parts,
        "nbytes": opened.nbytes,
        "optimizer_state": any(_is_optimizer(node) for _, node in walk(opened.tree)),
    }


def _facts(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if summary["step"] is not None:
        yield "step", str(summary["step"])
    if summary["time"] is not None:
        yield "saved", f"{datetime.datetime.fromtimestamp(summary['time']).astimezone():%Y-%m-%d %H:%M:%S %Z}"
    yield "size", format_size(summary["nbytes"])
    yield "optimizer state", "yes" if summary["optimizer_state"] else "no"
    for name, value in summary["metrics"].items():
        yield f"metric {name}", f"{value:.6g}"


def _is_optimizer(node: Node) -> bool:
    if isinstance(node, State):
        return node.kind == "optimizer"
    return isinstance(node, Entries) and len(node.keys) < 8 and {"state", "param_groups"} <= fields(node).keys()


def _child_rows(node: Node, depth: int, everything: bool) -> Iterator[list[str]]:
    found = list(children(node))
    nested = any(isinstance(unwrap(child), Entries) for _, child in found)
    most = len(found) if everything else 3 if nested and depth > 1 and len(found) > 6 else _MOST_CHILDREN
    for name, child in found[:most]:
        yield from _rows(name, child, depth, everything)
    if len(found) > most:
        yield ["  " * depth + "...", "", f"{len(found) - most:,} more; --all shows them"]


def _rows(name: str, node: Node, depth: int, everything: bool) -> Iterator[list[str]]:
    label, inner = "  " * depth + name, unwrap(node)
    if isinstance(inner, Array):
        yield [label, format_size(inner.nbytes), f"{inner.dtype} {inner.shape}" + (", tied" if inner.tie else "")]
    elif (text := inline(inner)) is not None:
        yield [label, "", abridged(text, None if everything else _MOST_TEXT)]
    else:
        assert isinstance(inner, (Entries, Items))
        held = arrays(inner)
        kind = node.kind if isinstance(node, State) else inner.extra if isinstance(inner.extra, str) else inner.kind
        size = format_size(sum({a.tie or a: a.nbytes for a in held}.values())) if held else ""
        if inner.kind == "rows":
            yield [label, size, f"{fields(inner).get('count')} items"]
            return
        yield [label, size, f"{kind}, {count(len(held), 'tensor')}" if held else kind]
        yield from _child_rows(inner, depth + 1, everything)
