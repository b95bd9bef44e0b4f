"""A module's keys as they would be without DDP, `torch.compile` and other wrappers."""

from collections.abc import Callable

import torch

_WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def strip_wrappers(key: str, names: frozenset[str] = _WRAPPER_NAMES) -> str:
    """The dotted key without those of its pieces that are in `names`."""
    if "mod" not in key:  # Every wrapper's name has these letters, and most keys do not.
        return key
    return ".".join(piece for piece in key.split(".") if piece not in names)


def unwrapper(module: torch.nn.Module) -> Callable[[str], str]:
    """A function that removes all wrappers from this module's keys.

    The name `module` is removed only where it belongs to a parallel wrapper. `AveragedModel` and others have a real
    child of that name.
    """
    wrapped_paths = {
        strip_wrappers(f"{name}.module".lstrip("."))
        for name, child in module.named_modules(remove_duplicate=False)
        if isinstance(child, _PARALLEL)
    }
    if not wrapped_paths:
        return strip_wrappers

    def unwrap(key: str) -> str:
        pieces = strip_wrappers(key).split(".")
        kept = [piece for end, piece in enumerate(pieces, start=1) if ".".join(pieces[:end]) not in wrapped_paths]
        return ".".join(kept)

    return unwrap
