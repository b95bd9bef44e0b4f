"""Find the live objects that a module or an optimizer holds in its attributes, where its state dict does not look."""

from collections.abc import Iterator
from typing import Any

import torch

from tensorkeep.state import attributes, graph
from tensorkeep.state.attributes import Attributes
from tensorkeep.state.kinds import kind_of
from tensorkeep.state.metrics import is_group_of_metrics
from tensorkeep.values.classes import attributes_of

Holder = tuple[tuple[object, ...], Any]
"""A path, and the module or optimizer that is at that path."""

_CONTAINERS = (dict, list, tuple)
_SEARCH = graph.Search(lambda value: type(value) in _CONTAINERS, max_depth=2, max_items=100, max_values=100)
_NO_STATE = graph.LEAVES | {torch.Tensor, torch.nn.Parameter}


def is_network(value: Any) -> bool:
    return isinstance(value, torch.nn.Module) and not is_group_of_metrics(value)


def held_by(holder: Any) -> Iterator[tuple[str, Any]]:
    """The live objects in a module or an optimizer that its state dict leaves out, each with its dotted name."""
    if not isinstance(holder, torch.nn.Module):
        own = {name: value for name, value in attributes_of(holder).items() if name not in ("state", "param_groups")}
        yield from _live_objects("", own)
        return
    # Only the outermost group of metrics is yielded, because its state includes that of the metrics in it.
    metric_prefixes: tuple[str, ...] = ("",) if is_group_of_metrics(holder) else ()
    for name, module in holder.named_modules():
        prefix = f"{name}." if name else ""
        if not prefix.startswith(metric_prefixes) and is_group_of_metrics(module):
            metric_prefixes += (prefix,)
            yield name, module
        yield from _live_objects(prefix, attributes.plain_attributes(module))


def held_objects_to_store(selection: Attributes, holders: list[Holder]) -> dict[str, Any]:
    """What an `Attributes` stores beside the selected attributes, under dotted names such as `policy.optimizer`.

    `holders` are the modules and optimizers in those attributes, with paths that begin at the selected object. A held
    network is left out, because the one that an optimizer refers to is saved under a name of its own.
    """
    seen = set(map(id, attributes.selected(selection).values())) | {id(holder) for _, holder in holders}
    taken = {}
    waiting = [(".".join(map(str, path)), holder) for path, holder in holders]
    while waiting:
        prefix, holder = waiting.pop(0)
        for name, held in held_by(holder):
            if id(held) in seen or is_network(held):
                continue
            seen.add(id(held))
            taken[f"{prefix}.{name}"] = held
            if isinstance(held, torch.optim.Optimizer):
                waiting.append((f"{prefix}.{name}", held))
    return taken


def _live_objects(prefix: str, values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if type(value) in _NO_STATE:
            continue
        for found, path, _ in graph.walk([value], _SEARCH):
            if kind_of(found):
                yield ".".join([prefix + name, *map(str, path)]), found
