"""Give memory to the weights of a module that was built on the meta device."""

from collections import defaultdict
from collections.abc import Collection

import torch

from tensorkeep.state.overrides import all_named_parameters
from tensorkeep.state.wrappers import unwrapper
from tensorkeep.tensors import private_torch, shards


def names_on_meta(module: torch.nn.Module) -> list[str]:
    unwrap = unwrapper(module)
    return [unwrap(key) for key, tensor in _named_tensors(module) if tensor.is_meta]


def give_memory(module: torch.nn.Module, names: Collection[str]) -> None:
    """Allocate the tensors of these names. The others stay on the meta device, so that using one fails loudly."""
    unwrap = unwrapper(module)
    tensors = _named_tensors(module)
    wanted = {id(tensor) for key, tensor in tensors if tensor.is_meta and unwrap(key) in names}
    keys_of: dict[int, list[str]] = defaultdict(list)
    for key, tensor in tensors:
        keys_of[id(tensor)].append(key)
    device = _device_for([tensor for _, tensor in tensors])

    def with_memory(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(tensor, device=device) if id(tensor) in wanted and tensor.is_meta else tensor

    private_torch.replace_tensors(module, with_memory)
    now = dict(_named_tensors(module))
    for first, *others in keys_of.values():  # Torch makes a new tensor for each name of a tied one.
        for key in others:
            if now[key] is not now[first]:
                owner, _, attribute = key.rpartition(".")
                setattr(module.get_submodule(owner), attribute, now[first])


def _named_tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*all_named_parameters(module), *module.named_buffers(remove_duplicate=False)]


def _device_for(tensors: list[torch.Tensor]) -> torch.device | str:
    """The device of the mesh, or else that of the module's other parameters, or else torch's default."""
    for tensor in tensors:
        if shards.is_dtensor(tensor):
            return str(tensor.device_mesh.device_type)  # type: ignore[attr-defined]
    devices = [tensor.device for tensor in tensors if isinstance(tensor, torch.nn.Parameter)]
    return next((device for device in (*devices, torch.get_default_device()) if device.type != "meta"), "cpu")
