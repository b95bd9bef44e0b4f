"""Call a module's methods safely, although its class may override them with other arguments or results."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch


def has_text_keys(state: object) -> bool:
    """Whether a module's state has the usual form. An override of `state_dict` may return anything."""
    return isinstance(state, Mapping) and all(type(key) is str for key in state)


def takes_keyword(function: Callable[..., Any], name: str) -> bool:
    """An override need not have all the arguments of the method in torch."""
    parameters = inspect.signature(function).parameters.values()
    return any(parameter.name == name or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def all_named_parameters(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Parameter]]:
    """The module's parameters, with a tied one under each of its names."""
    if takes_keyword(module.named_parameters, "remove_duplicate"):
        return module.named_parameters(remove_duplicate=False)
    return torch.nn.Module.named_parameters(module, remove_duplicate=False)
