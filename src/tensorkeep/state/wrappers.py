"""A module's keys as they would be without DDP, `torch.compile` and other wrappers."""

from collections.abc import Callable

import torch

WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def without(key: str, names: frozenset[str] = WRAPPER_NAMES) -> str:
    return ".".join(piece for piece in key.split(".") if piece not in names) if "mod" in key else key


def unwrapper(module: torch.nn.Module) -> Callable[[str], str]:
    """Only a wrapper's `module` is dropped: `AveragedModel` and others have a real child of that name."""
    named = module.named_modules(remove_duplicate=False)
    wrapped = {without(f"{name}.module".lstrip(".")) for name, child in named if isinstance(child, _PARALLEL)}

    def unwrap(key: str) -> str:
        if not wrapped:
            return without(key)
        pieces = without(key).split(".")
        return ".".join(piece for at, piece in enumerate(pieces) if ".".join(pieces[: at + 1]) not in wrapped)

    return unwrap


class ParameterNames:
    """The names of the parameters met so far, such as `model/head.weight`. A tied parameter has several."""

    def __init__(self) -> None:
        self._modules: list[tuple[str, torch.nn.Module]] = []
        self._names: dict[int, list[str]] = {}

    def add_module(self, path: str, module: torch.nn.Module) -> None:
        self._modules.append((path, module))

    def add_tensor(self, path: str, tensor: torch.Tensor) -> None:
        self._names.setdefault(id(tensor), []).append(path)

    def of(self, parameter: torch.Tensor) -> list[str]:
        while self._modules:
            path, module = self._modules.pop()
            unwrap = unwrapper(module)
            for name, tensor in module.named_parameters(remove_duplicate=False):
                self.add_tensor(f"{path}/{unwrap(name)}", tensor)
        return sorted(self._names.get(id(parameter), ()))
