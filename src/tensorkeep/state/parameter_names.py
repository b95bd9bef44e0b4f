"""The names by which an optimizer's state is matched to its parameters."""

import torch

from tensorkeep.catalog.metrics import storable_name
from tensorkeep.state.overrides import all_named_parameters
from tensorkeep.state.wrappers import unwrapper


class ParameterNames:
    """The names of the parameters met so far, such as `model/head.weight`. A tied parameter has several."""

    def __init__(self) -> None:
        self._unlisted_modules: list[tuple[str, torch.nn.Module]] = []
        self._names: dict[int, list[str]] = {}
        """The names of each parameter, by its id."""
        self._aliases: dict[str, list[str]] = {}
        """The same lists, by each of the names in them."""
        self._parameters: dict[int, torch.Tensor] = {}

    def add_module(self, path: str, module: torch.nn.Module) -> None:
        self._unlisted_modules.append((path, module))

    def add_tensor(self, path: str, tensor: torch.Tensor) -> None:
        path = storable_name(path)
        self._aliases[path] = self._names.setdefault(id(tensor), [])
        self._aliases[path].append(path)
        self._parameters[id(tensor)] = tensor

    def of(self, parameter: torch.Tensor) -> list[str]:
        self._list_modules()
        return sorted(self._names.get(id(parameter), ()))

    def aliases(self, name: str) -> list[str]:
        """All the names of the parameter that has this one."""
        self._list_modules()
        return self._aliases.get(name, [name])

    def parameters(self) -> list[torch.Tensor]:
        self._list_modules()
        return list(self._parameters.values())

    def _list_modules(self) -> None:
        """Only optimizers need the names, so a module's parameters are not listed until one asks."""
        while self._unlisted_modules:
            path, module = self._unlisted_modules.pop()
            unwrap = unwrapper(module)
            for name, tensor in all_named_parameters(module):
                self.add_tensor(f"{path}/{unwrap(name)}", tensor)
