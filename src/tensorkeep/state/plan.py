"""`Plan`: the reads and changes that make up a restore.

They are all collected and checked before any is made, so a checkpoint that does not fit changes nothing. A plan is
then carried out in three steps: `read_new` reads into new memory, `read_live` reads straight into the live tensors
and arrays, and `apply` makes the remaining changes, such as calls to `load_state_dict`.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch

from tensorkeep.blocks.contents import Contents, Request
from tensorkeep.blocks.reader import BlockContents
from tensorkeep.blocks.update import Update
from tensorkeep.errors import CheckpointError, MismatchError, bullet_lines, warn
from tensorkeep.format.boxes import Box
from tensorkeep.format.tree import Array, Entries, Node, Path, State, is_subclass_node, path_text
from tensorkeep.state import generators
from tensorkeep.state.trainable import Trainable
from tensorkeep.state.wrappers import ParameterNames
from tensorkeep.tensors import memory, private_torch, shards
from tensorkeep.tensors.device_generators import device_in_use
from tensorkeep.tensors.fill import Fill, fill_tensors
from tensorkeep.tensors.overlap import settle_before_load
from tensorkeep.tensors.subclasses import subclass_fields, subclass_in
from tensorkeep.tensors.update import visit_tensors
from tensorkeep.values import atoms, classes, ndarrays
from tensorkeep.values.decode import Decoder

MODULES, OPTIMIZERS, THE_REST = range(3)
"""The order of the changes. A lazy module must have its parameters before an optimizer takes their state."""

CHECK_THE_NAME = "Check the part's name."

Merge = Callable[[Any, Node, Path], Any]
"""Takes a value in a live state dict and its stored node, and gives the value to pass to `load_state_dict`."""


PARTLY_FILLED = "The target is now partly filled. A load that succeeds mends it."


class LiveDecoder(Decoder):
    """Decodes values for a live object. Where `load` would give a stand-in such as an `Opaque`, this raises."""

    def __init__(self, contents: Contents) -> None:
        super().__init__(contents, None)
        self.keyed_by_tensors: list[tuple[dict[Any, Any], Entries]] = []
        """Dicts whose keys are copies so far, and may stand for live parameters."""
        self._home: torch.device | None = None
        self._moves_host_tensors = False

    @contextlib.contextmanager
    def placing_on(self, device: torch.device | None, *, from_host_too: bool = False) -> Iterator[None]:
        """In this block, new tensors that were saved from an accelerator go to `device`. None changes nothing."""
        outer = self._home, self._moves_host_tensors
        if device is not None and device.type != "meta":
            self._home, self._moves_host_tensors = device, from_host_too
        try:
            yield
        finally:
            self._home, self._moves_host_tensors = outer

    def live_device(self, saved: str) -> torch.device | None:
        """Where the live objects want a new tensor from this kind of device. None if they give no reason to move it."""
        if saved == "cpu" and not self._moves_host_tensors:
            return None
        return self._home or device_in_use(saved)

    def _device_for(self, saved: str) -> Any:
        return self.device or self.live_device(saved) or super()._device_for(saved)

    def tensor(self, array: Array, device: Any = None) -> Any:
        if array.shape == () and array.device == "cpu":
            # A counter stays on the host, where reading it does not wait for the GPU.
            device = device or self.device or "cpu"
        return super().tensor(array, device)

    def value(self, node: Node) -> Any:
        value = super().value(node)
        if isinstance(value, dict):
            self.note_keys(value, node)
        return value

    def allocate(self, array: Array, dtype: Any, device: Any) -> Any:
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
        remedy = f"Call tensorkeep.register({name.rpartition('.')[2]}) before resuming"
        if kind == "reference":
            remedy = "Files hold no code, so put it in place before resuming"
        elif is_subclass_node(node):
            remedy = "Import that class before resuming"
        elif isinstance(node, State):
            remedy = f"Create it before resuming, or call tensorkeep.register({name.rpartition('.')[2]})"
        raise MismatchError.before_any_change(
            f"{self.where(node)} is a {name}, which the live object does not hold", f" {remedy}."
        )


class Plan:
    def __init__(self, contents: Contents, *, resuming: bool) -> None:
        settle_before_load()
        self.contents = contents
        self.resuming = resuming
        """Whether a run is being resumed, as opposed to state being loaded by `load_into` or `from_checkpoint`."""
        self.decoder = LiveDecoder(contents)
        self.names = ParameterNames()
        self.warnings: list[Warning] = []
        self.same_ranks = False
        """Whether every rank that saved is restoring now, so that the plan may use collective operations."""
        self.reshaped: set[int] = set()
        """The ids of the parameters to which their module's own loading will give another shape."""
        self.uneven_boxes: dict[object, Box] = {}
        """This rank's box of each live `DTensor` that is split unevenly, by its `shard_identity`."""
        self.regrouped: list[Any] = []
        """The optimizers whose groups are not the saved ones, because the model is split over other ranks."""
        self.missing_ok: Collection[str] = ()
        self.keeping_rates: Collection[int] = ()
        """The ids of the optimizers' groups that get the script's rates back afterwards."""
        self.trainable: Trainable | None = None
        """The one whose module is being planned."""
        self.touched = False
        """Whether any live object has been changed."""
        self._changes: list[tuple[int, Callable[[], object]]] = []
        self._fills: list[Fill] = []
        self._requests: list[Request] = []
        self._bound: dict[object, Array] = {}

    def later(self, change: Callable[[], object], phase: int = THE_REST) -> None:
        """Add a change for `apply` to make."""
        self._changes.append((phase, change))

    def mismatch(self, path: Path, lines: list[str], remedy: str, waiver: str = "") -> MismatchError:
        target = f'part "{path_text(path)}"' if path else "the target"
        return MismatchError.before_any_change(
            f"{self.contents.place} does not fit {target}", f"{bullet_lines(lines)}\n{remedy}", waiver
        )

    def bound_to(self, live: torch.Tensor | np.ndarray) -> Array | None:
        """The stored array that will be read into this live memory, if there is one."""
        return self._bound.get(live_identity(live))

    def bind(self, array: Array, live: Any, *, cast: bool = False) -> bool:
        """Arrange for a stored array to be read straight into live memory. Returns False if that cannot be done.

        With `cast`, a tensor may have another dtype.
        """
        key = live_identity(live)
        if key in self._bound:  # One memory can take two arrays only if they were saved as one tensor.
            return array.tie is not None and self._bound[key].tie == array.tie
        if tuple(live.shape) != array.shape:
            return False
        self.contents.check_size(array)
        is_ndarray = isinstance(live, np.ndarray)
        bound = self._bind_ndarray(array, live) if is_ndarray else self._bind_tensor(array, live, cast)
        if bound:
            self._bound[key] = array
        return bound

    def _bind_ndarray(self, array: Array, live: np.ndarray) -> bool:
        if not (live.flags.c_contiguous and live.flags.writeable) or ndarrays.dtype_name(live.dtype) != array.dtype:
            return False
        if live.nbytes != array.nbytes:
            return False
        if array.nbytes:
            self._requests.append(Request(array, ndarrays.memory_of(live)))
        return True

    def _bind_tensor(self, array: Array, live: Any, cast: bool) -> bool:
        dtype = getattr(torch, array.dtype, None)
        if not isinstance(dtype, torch.dtype) or math.prod(array.shape) * dtype.itemsize != array.nbytes:
            return False
        if (dtype != live.dtype and not cast) or subclass_in(live) is not None:
            return False
        if shards.is_sharded(live):
            self._fills += [(array, local, box) for local, box in shards.local_pieces(live, self.uneven_boxes)]
            return True
        if is_dense(live) and not memory.is_expanded(live):
            self._fills.append((array, live, None))
            return True
        return False

    def new_like(self, array: Array, template: torch.Tensor) -> torch.Tensor:
        """A new tensor for the array, on the template's device. If the shapes agree, it has the same layout too."""
        sharded = shards.is_dtensor(template)
        same_shape = not torch.nn.parameter.is_lazy(template) and tuple(template.shape) == array.shape
        # A tied array is left to the decoder, which makes one tensor for all its names.
        can_copy_layout = same_shape and (sharded or (lies_alike(array, template) and array.tie is None))
        if not can_copy_layout:
            tensor: torch.Tensor = self.decoder.tensor(array, template.device)
            return tensor
        self.contents.check_size(array)
        dtype = atoms.torch_dtype(array.dtype)
        if math.prod(array.shape) * dtype.itemsize != array.nbytes:
            raise CheckpointError(f"{self.decoder.where(array)} is malformed: its size does not match its shape.")
        if not sharded:
            tensor = torch.empty_like(template, dtype=dtype, requires_grad=False)
            self.decoder.fill_later((array, tensor, None))
            return tensor
        old = private_torch.local_tensor(template)
        local = torch.empty(old.shape, dtype=dtype, device=old.device)
        for _, box in shards.local_pieces(template, self.uneven_boxes):
            self.decoder.fill_later((array, local, box))
        return shards.sharded_like(local, template)

    def put_parameters_in_keys(self) -> None:
        """A dict that was keyed by parameters must be keyed by the live ones, or its entries would never be found."""
        if not self.decoder.keyed_by_tensors:
            return
        bound = [(self.bound_to(parameter), parameter) for parameter in self.names.parameters()]
        by_tie: dict[object, Any] = {
            array.tie: parameter for array, parameter in bound if array and array.tie is not None
        }
        for mapping, node in self.decoder.keyed_by_tensors:
            entries = list(mapping.items())
            mapping.clear()
            for stored_key, (key, value) in zip(node.keys, entries, strict=True):
                mapping[by_tie.get(getattr(stored_key, "tie", None), key)] = value

    def read_new(self) -> None:
        """Read everything that goes into new memory. If that is damaged, no live object has been changed yet."""
        self.decoder.flush()

    def carry_out(self) -> None:
        update = self._begin_update()
        try:
            self.read_live(update)
            self.apply()
        except CheckpointError as error:
            message = error.without_assurance if isinstance(error, MismatchError) else None
            raise type(error)(f"{message or error}\n{PARTLY_FILLED}") from error
        for warning in self.warnings:
            warn(warning)

    def read_live(self, update: Update | None = None) -> None:
        self.touched = bool(self._fills or self._requests)
        if update:
            visit_tensors(self._fills, update.read, write_back=True)
            update.read(self._requests)
        else:
            fill_tensors(self.contents, self._fills)
            self.contents.read(self._requests)

    def _begin_update(self) -> Update | None:
        """Where reading costs more than hashing the live object, only what that lacks is read."""
        contents = self.contents
        if not (isinstance(contents, BlockContents) and (contents.fetcher.storage.remote or contents.has_deltas)):
            return None
        update = Update(contents)
        visit_tensors(self._fills, update.survey, write_back=False)
        update.survey(self._requests)
        update.download()
        return update

    def apply(self) -> None:
        self.touched = True
        # Autograd should notice that these changed, as it would after `copy_`.
        torch.autograd.graph.increment_version([tensor for _, tensor, _ in self._fills])
        # The changes refer to the plan. Keeping them would make a cycle that holds on to their memory.
        changes, self._changes = self._changes, []
        with torch.no_grad():
            for _, change in sorted(changes, key=lambda change: change[0]):
                change()


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether this is an ordinary strided tensor with data, so that bytes can be read straight into it."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)


def lies_alike(array: Array, live: torch.Tensor) -> bool:
    """Whether products with this tensor would have the same last bits as those with the saved one."""
    return is_dense(live) and (memory.is_transposed(live) or not array.transposed)


def zero_gradient(tensor: torch.Tensor) -> None:
    """The tensor stays, because a CUDA graph or a gradient bucket may write to it."""
    if tensor.is_leaf and tensor.grad is not None:
        tensor.grad.detach().zero_()


def is_tensor_node(node: Node) -> bool:
    return isinstance(node, Array) and node.kind in ("tensor", "parameter")


def is_custom(node: Node) -> bool:
    """Whether this was stored through the `encode=` of a registered class."""
    return isinstance(node, Entries) and node.kind == "custom"


def is_reference(node: Node) -> bool:
    """Whether only a name was stored, for code or for an object that is stored elsewhere in the tree."""
    return isinstance(node, Entries) and node.kind == "reference"


def live_identity(live: Any) -> object:
    """A key that is equal for two names of one tensor."""
    subclass = subclass_in(live)
    if subclass is not None:
        return tuple(map(live_identity, subclass_fields(subclass)["tensors"].values()))
    if shards.is_sharded(live):
        return shards.shard_identity(live)
    if isinstance(live, torch.Tensor) and is_dense(live) and live.numel():
        return memory.identity(live)
    return id(live)
