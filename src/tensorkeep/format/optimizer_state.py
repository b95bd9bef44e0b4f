"""An optimizer's stored state, taken apart by the names of its parameters and put together again."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from tensorkeep.format.tree import Entries, Items, Node, State, children, dict_node, entries_by_name, fields

Description = tuple[str | None, str, tuple[int, ...]]
"""A parameter's name if it is known, its dtype and its shape."""

PARTITIONED = "partitioned"
"""Among an optimizer's settings, this says that each rank has the state of only some of its parameters."""


class Parameter(NamedTuple):
    description: Description
    group: int
    key: str
    """What the state dict calls it, which is usually its position."""
    state: Node
    """None if it has no state."""
    given_name: Node
    """Its entry in `param_names`, if the optimizer has those."""


class OptimizerState(NamedTuple):
    node: State
    groups: list[Entries]
    """The settings of each group, without its parameters."""
    parameters: dict[str, Parameter]
    """By name. One without a name goes by its position, as `#3`."""
    other_state: dict[str, tuple[Node, Node]]
    """The keys and values of the state that belongs to no parameter."""

    @property
    def is_named(self) -> bool:
        return all(parameter.description[0] for parameter in self.parameters.values())


def is_standard_state(node: Node) -> bool:
    """Whether this has the layout of the state dict of torch's own optimizers."""
    stored = fields(node)
    groups = stored.get("param_groups")
    return (
        stored.keys() == {"state", "param_groups"}
        and isinstance(stored["state"], Entries)
        and isinstance(groups, Items)
        and all("params" in fields(group) for group in groups.items)
    )


def group_sizes(node: Node) -> list[int]:
    sizes = []
    for _, group in children(fields(node)["param_groups"]):
        keys = fields(group)["params"]
        if isinstance(keys, Items):
            sizes.append(len(keys.items))
        else:  # A long list is stored in packed form, with its length in `count`.
            sizes.append(int(str(fields(keys).get("count", 0))))
    return sizes


def taken_apart(node: Node) -> OptimizerState | None:
    """None unless this is the state of a live optimizer, in the standard layout."""
    if not (isinstance(node, State) and node.parameters is not None and is_standard_state(node)):
        return None
    sizes, states = group_sizes(node), entries_by_name(fields(node)["state"])
    if states is None or sum(sizes) != len(node.parameters):
        return None
    groups, parameters = [], {}
    for number, (_, group) in enumerate(children(fields(node)["param_groups"])):
        settings = fields(group)
        keys, given_names = settings.pop("params"), settings.pop("param_names", None)
        groups.append(dict_node(settings))
        for index in range(sizes[number]):
            position = sum(sizes[:number]) + index
            key = str(keys.items[index] if isinstance(keys, Items) else position)
            _, state = states.pop(key, (None, None))
            given_name = given_names.items[index] if isinstance(given_names, Items) else None
            description = node.parameters[position]
            parameters[description[0] or f"#{position}"] = Parameter(description, number, key, state, given_name)
    return OptimizerState(node, groups, parameters, states) if len(parameters) == sum(sizes) else None


def put_together(
    template: State, groups: Sequence[Node], parameters: Sequence[Parameter], other: Mapping[str, tuple[Node, Node]]
) -> State:
    """`parameters` are in the order of their groups. Their keys become their positions."""
    state = Entries("dict", [key for key, _ in other.values()], [value for _, value in other.values()])
    for position, parameter in enumerate(parameters):
        if parameter.state is not None:
            state.keys.append(position)
            state.values.append(parameter.state)
    full_groups: list[Node] = []
    for number, group in enumerate(groups):
        members = {position: item for position, item in enumerate(parameters) if item.group == number}
        settings = fields(group) | {"params": Items("list", list(members))}
        given_names = [parameter.given_name for parameter in members.values()]
        if given_names and all(given_names):
            settings["param_names"] = Items("list", given_names)
        full_groups.append(dict_node(settings))
    inner = dict_node({"state": state, "param_groups": Items("list", full_groups)})
    return msgspec.structs.replace(template, state=inner, parameters=[item.description for item in parameters])
