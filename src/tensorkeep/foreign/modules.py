"""The state dict of a module that was pickled whole, or saved as TorchScript."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

from tensorkeep.foreign import quantized
from tensorkeep.foreign.lazy import detached
from tensorkeep.foreign.pickles import Call, name_of, raw_entries

ScriptClasses = Mapping[str, list[str]]
"""For each module class of a TorchScript archive, the names of its parameters and buffers."""


def module_state(node: Call, script: ScriptClasses, evaluate: Callable[[Any], Any]) -> dict[str, Any] | None:
    """Return what `state_dict` would, or None if the node is no module whose form we know.

    A module's other attributes are not even evaluated.
    """
    name, attributes = name_of(node), raw_entries(node.state)
    if quantized.is_convolution(name, node.state):
        return quantized.convolution_state(evaluate(node.state))
    if name in script and (node.state is None or name_of(node.state) == "builtins.dict"):
        tensors = {key: attributes.get(key) for key in script[name]}
        children = {key: child for key, child in attributes.items() if name_of(child) in script}
    elif {"_parameters", "_buffers", "_modules"} <= attributes.keys():
        non_persistent = evaluate(attributes.get("_non_persistent_buffers_set")) or ()
        tensors = raw_entries(attributes["_parameters"]) | raw_entries(attributes["_buffers"])
        tensors = {key: tensor for key, tensor in tensors.items() if key not in non_persistent}
        children = raw_entries(attributes["_modules"])
    else:
        return None

    state: dict[str, Any] = collections.OrderedDict()
    for key, tensor_node in tensors.items():
        tensor = evaluate(tensor_node)
        if tensor is not None:
            state[str(key)] = detached(tensor)
    state.update(quantized.own_state(name, attributes, children, evaluate))
    version = quantized.version_of(name, attributes)
    metadata = {} if version is None else {"": {"version": version}}
    for key, child_node in children.items():
        child = evaluate(child_node)
        if isinstance(child, dict):
            state.update((f"{key}.{inner}", tensor) for inner, tensor in child.items())
            for inner, entry in getattr(child, "_metadata", {}).items():
                metadata[f"{key}.{inner}".rstrip(".")] = entry
        elif child is not None:  # This module pickles itself in its own way.
            state[str(key)] = child
    if metadata:
        vars(state)["_metadata"] = metadata
    return state
