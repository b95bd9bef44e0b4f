"""The state dict of a module that was pickled whole, or saved as TorchScript, be it quantized or not."""

import collections
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from tensorkeep.foreign.lazy import detached
from tensorkeep.foreign.pickling.parse import Call, name_of, raw_entries

ScriptClasses = Mapping[str, list[str]]
"""For each module class of a TorchScript archive, the names of its parameters and buffers."""
_PICKLED_OBJECT = "torch.ScriptObject"
_SCRIPT_OBJECTS = "__torch__.torch.classes."
"""Packed weights are objects of torch's C++ classes. A pickle has one name for them all, and TorchScript a prefix."""
_RECURRENT_WEIGHTS = ("param", "_packed_weight_ih", "_packed_weight_hh")
_LINEAR_VERSION = 3
_SCRIPT_DTYPES = {5: torch.float16, 6: torch.float32, 12: torch.qint8, 13: torch.quint8, 16: torch.quint4x2}
"""TorchScript stores a dtype as its number."""


def module_state(node: Call, script: ScriptClasses, evaluate: Callable[[Any], Any]) -> dict[str, Any] | None:
    """Return what `state_dict` would, or None if the node is no module whose form we know.

    A module's other attributes are not even evaluated.
    """
    name, attributes = name_of(node), raw_entries(node.state)
    if is_convolution(name, node.state):
        return convolution_state(evaluate(node.state))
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
    state.update(own_state(name, attributes, children, evaluate))
    version = version_of(name, attributes)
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


def is_quantized_class(name: str) -> bool:
    return name.removeprefix("__torch__.").startswith("torch.") and ".quantized." in name


def is_convolution(name: str, state: Any) -> bool:
    return is_quantized_class(name) and "Conv" in name and isinstance(state, tuple) and len(state) == 15


def convolution_state(state: tuple[Any, ...]) -> dict[str, Any]:
    """A convolution pickles itself as a tuple, which begins with its sizes and strides."""
    *_, weight, bias, scale, zero_point, _training = state
    return collections.OrderedDict(
        weight=weight,
        bias=detached(bias),
        scale=torch.tensor(float(scale), device="cpu"),
        zero_point=torch.tensor(int(zero_point), device="cpu"),
    )


def own_state(
    name: str, attributes: dict[str, Any], children: Collection[str], evaluate: Callable[[Any], Any]
) -> dict[str, Any]:
    """Return the entries that a module makes from its plain attributes. Only a quantized one has any."""
    state: dict[str, Any] = {}
    has_output_scale = "_packed_params" in children or (is_quantized_class(name) and name.endswith(".QFunctional"))
    if has_output_scale and isinstance(attributes.get("scale"), (int, float)):
        state["scale"] = torch.tensor(attributes["scale"], device="cpu")
        state["zero_point"] = torch.tensor(int(attributes["zero_point"]), device="cpu")
    for key, node in attributes.items():
        if not name_of(node).startswith((_PICKLED_OBJECT, _SCRIPT_OBJECTS)):
            continue
        if key in _RECURRENT_WEIGHTS:  # The state dict holds the object itself.
            state[key] = evaluate(node)
        elif key in ("_packed_params", "_packed_weight") and "dtype" in attributes:
            dtype = evaluate(attributes["dtype"])
            state["dtype"] = _SCRIPT_DTYPES.get(dtype, dtype)
            state[key] = _unpacked(key, evaluate(node))
    return state


def version_of(name: str, attributes: dict[str, Any]) -> int | None:
    """Return the version without which `load_state_dict` would look for older keys, or compute differently."""
    if not is_quantized_class(name):
        return None
    if isinstance(attributes.get("version"), int):  # Dynamic layers record theirs.
        return int(attributes["version"])
    return _LINEAR_VERSION if "Linear" in name else None


def _unpacked(key: str, packed: Any) -> Any:
    state = packed.fields["__state__"]
    if packed.name == _PICKLED_OBJECT:
        state, _class_name = state
    if key == "_packed_weight":  # An embedding's state is a version, and lists of tensors, floats and integers.
        return state[1][0]
    return state  # A linear layer's state is its weight and its bias.
