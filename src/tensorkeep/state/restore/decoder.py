"""Decode the values that a restore has to make anew, and put their tensors on the devices of the live objects."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tensorkeep.blocks.contents import Contents
from tensorkeep.errors import MismatchError
from tensorkeep.format.tree import TENSOR_KINDS, Array, Entries, Node, State, is_subclass_node
from tensorkeep.state.kinds import generators
from tensorkeep.state.wrappers.attributes import Attributes
from tensorkeep.tensors.device_generators import device_in_use
from tensorkeep.values import classes
from tensorkeep.values.decode import Decoder


class LiveDecoder(Decoder):
    """Decodes values for a live object. Where `load` would give a stand-in such as an `Opaque`, this raises."""

    def __init__(self, contents: Contents) -> None:
        super().__init__(contents, None)
        self.keyed_by_tensors: list[tuple[dict[Any, Any], Entries]] = []
        """The decoded dicts that have tensors as keys, for `Plan.put_parameters_in_keys`."""
        self._preferred_device: torch.device | None = None
        self._moves_host_tensors = False

    @contextlib.contextmanager
    def placing_on(self, device: torch.device | None, *, from_host_too: bool = False) -> Iterator[None]:
        """In this block, new tensors that were saved from an accelerator go to `device`. None changes nothing."""
        outer = self._preferred_device, self._moves_host_tensors
        if device is not None and device.type != "meta":
            self._preferred_device, self._moves_host_tensors = device, from_host_too
        try:
            yield
        finally:
            self._preferred_device, self._moves_host_tensors = outer

    def live_device(self, saved: str) -> torch.device | None:
        """Where the live objects want a new tensor from this kind of device. None if they give no reason to move it."""
        if saved == "cpu" and not self._moves_host_tensors:
            return None
        return self._preferred_device or device_in_use(saved)

    def _device_for(self, saved: str) -> Any:
        return self.device or self.live_device(saved) or super()._device_for(saved)

    def tensor(self, array: Array, device: Any = None) -> Any:
        if is_host_scalar(array):
            device = device or self.device or "cpu"
        return super().tensor(array, device)

    def value(self, node: Node) -> Any:
        value = super().value(node)
        if isinstance(value, dict):
            self.note_keys(value, node)
        return value

    def allocate(self, array: Array, dtype: Any, device: Any) -> Any:
        """A tensor that lay in memory column by column is made that way again."""
        if not array.transposed or len(array.shape) < 2:
            return super().allocate(array, dtype, device)
        *batch, rows, columns = array.shape
        return torch.empty((*batch, columns, rows), dtype=dtype, device=device).mT

    def note_keys(self, mapping: dict[Any, Any], node: Node) -> None:
        if isinstance(node, Entries) and any(isinstance(key, Array) for key in node.keys):
            self.keyed_by_tensors.append((mapping, node))

    def state(self, node: State) -> Any:
        name = classes.stored_class(node)
        if name:
            return self.builder("object", name, node)(self.value(node.state))
        if node.kind == "generator":
            return self._generator(self.load(node.state))
        remedy = "Create it before resuming"
        if node.kind == "attributes":
            remedy += ", or give its class to tensorkeep.register in the script that saves"
        raise MismatchError.before_any_change(
            f"{self.where(node)} is the state of an object that is not there", f" {remedy}."
        )

    def _generator(self, state: Any) -> Any:
        accelerator = None
        if generators.is_from_accelerator(state):
            accelerator = torch.accelerator.current_accelerator(check_available=True)
        return generators.new_generator(state, self._device_for(accelerator.type) if accelerator else "cpu")

    def stand_in(self, kind: str, name: str, node: Node) -> Callable[[dict[str, Any]], Any]:
        short_name = name.rpartition(".")[2]
        if kind == "reference":
            remedy = "Files hold no code, so put it in place before resuming"
        elif is_subclass_node(node):
            remedy = "Import that class before resuming"
        elif isinstance(node, State):
            remedy = f"Create it before resuming, or call tensorkeep.register({short_name})"
        else:
            remedy = f"Call tensorkeep.register({short_name}) before resuming"
        raise MismatchError.before_any_change(
            f"{self.where(node)} is a {name}, which the live object does not hold", f" {remedy}."
        )


def device_of(live: Any) -> torch.device | None:
    """The device of a module's first weight. For any other object, that of the modules among its attributes."""
    if isinstance(live, Attributes):
        live = live.obj
    candidates = [live] if isinstance(live, torch.nn.Module) else getattr(live, "__dict__", {}).values()
    found = None
    for module in candidates:
        if not isinstance(module, torch.nn.Module):
            continue
        weight = next(itertools.chain(module.parameters(), module.buffers()), None)
        if weight is not None and weight.device.type != "meta":
            found = weight.device
            if found.type != "cpu":  # A module on the host, such as an offloaded average, says little of the rest.
                break
    return found


def device_of_submodule(module: torch.nn.Module, key: str) -> torch.device | None:
    """The device of the submodule that a key of the state dict belongs to. A model may be spread over devices."""
    path = key.rpartition(".")[0]
    if not path:
        return None
    try:
        return device_of(module.get_submodule(path))
    except AttributeError:  # A hook may give keys of its own making.
        return None


def is_tensor_node(node: Node) -> bool:
    return isinstance(node, Array) and node.kind in TENSOR_KINDS


def is_custom(node: Node) -> bool:
    """Whether this was stored through the `encode=` of a registered class."""
    return isinstance(node, Entries) and node.kind == "custom"


def is_reference(node: Node) -> bool:
    """Whether only a name was stored, for code or for an object that is stored elsewhere in the tree."""
    return isinstance(node, Entries) and node.kind == "reference"


def is_host_scalar(array: Array) -> bool:
    """Whether this may be a counter, which should stay on the host, where reading it does not wait for the GPU."""
    return array.shape == () and array.device == "cpu"


def saved_settings(node: Node) -> dict[str, str]:
    """What was noted of a live object beside its state, such as its class. Other tools' files have nothing."""
    return (node.settings or {}) if isinstance(node, State) else {}
