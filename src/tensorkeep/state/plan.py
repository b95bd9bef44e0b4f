"""A restore that has been checked and has changed nothing yet."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tensorkeep.blocks.contents import Contents, Request
from tensorkeep.blocks.tree import Array, Node, Path, State, path_text
from tensorkeep.errors import CheckpointError, MismatchError, bullet_lines, warn
from tensorkeep.state.wrappers import ParameterNames
from tensorkeep.values import atoms, classes, memory, ndarrays, shards
from tensorkeep.values.decode import Decoder
from tensorkeep.values.fill import Fill, fill_tensors

MODULES, OPTIMIZERS, THE_REST = range(3)
"""The order of the changes: a lazy module must have its parameters before an optimizer takes their state."""


class LiveDecoder(Decoder):
    """Decodes for a live object, which must never be handed a stand-in."""

    def __init__(self, contents: Contents) -> None:
        super().__init__(contents, None)
        self.live_classes: set[type] = set()

    def state(self, node: State) -> Any:
        remedy = "Create it before resuming"
        if node.kind == "attributes":
            remedy += ", or give its class to tensorkeep.register in the script that saves"
        raise MismatchError(
            f"{self.where(node)} is the state of an object that is not there; nothing was changed. {remedy}."
        )

    def builder(self, kind: str, name: str, node: Node) -> Callable[[dict[str, Any]], Any]:
        if found := classes.find_class(name, self.live_classes):
            return functools.partial(classes.build, found, kind)
        remedy = f"Call tensorkeep.register({name.rpartition('.')[2]}) before resuming"
        if kind == "reference":
            remedy = "Files hold no code, so put it in place before resuming"
        raise MismatchError(
            f"{self.where(node)} is a {name}, which the live object does not hold; nothing was changed. {remedy}."
        )


class Plan:
    def __init__(self, contents: Contents, *, resuming: bool) -> None:
        self.contents, self.resuming = contents, resuming
        self.decoder = LiveDecoder(contents)
        self.names = ParameterNames()
        self.warnings: list[Warning] = []
        self.same_ranks = False
        """Every rank that saved is restoring now, so the plan may be collective."""
        self.touched = False
        """Whether any live object has been changed."""
        self._changes: list[tuple[int, Callable[[], object]]] = []
        self._fills: list[Fill] = []
        self._requests: list[Request] = []
        self._bound: dict[object, Array] = {}

    def later(self, change: Callable[[], object], phase: int = THE_REST) -> None:
        self._changes.append((phase, change))

    def mismatch(self, path: Path, lines: list[str], remedy: str) -> MismatchError:
        target = f'part "{path_text(path)}"' if path else "the target"
        return MismatchError(
            f"{self.contents.place} does not fit {target}; nothing was changed.{bullet_lines(lines)}\n{remedy}"
        )

    def bound_to(self, live: torch.Tensor | np.ndarray) -> Array | None:
        return self._bound.get(live_identity(live))

    def bind(self, array: Array, live: torch.Tensor | np.ndarray) -> bool:
        """Have the array read straight into the live memory, if it fits there."""
        key = live_identity(live)
        if key in self._bound:
            return array.tie is not None and self._bound[key].tie == array.tie
        if tuple(live.shape) != array.shape or live.nbytes != array.nbytes:
            return False
        self.contents.check_size(array)
        if isinstance(live, np.ndarray):
            if not (live.flags.c_contiguous and live.flags.writeable) or ndarrays.dtype_name(live.dtype) != array.dtype:
                return False
            if array.nbytes:
                self._requests.append(Request(array, ndarrays.memory_of(live)))
        elif shards.is_sharded(live) and memory.dtype_name(live.dtype) == array.dtype:
            self._fills.append((array, *shards.local_share(live)))
        elif is_dense(live) and memory.dtype_name(live.dtype) == array.dtype and not memory.is_expanded(live):
            self._fills.append((array, live, None))
        else:
            return False
        self._bound[key] = array
        return True

    def new_like(self, array: Array, model: torch.Tensor) -> torch.Tensor:
        """A new tensor for the array, on the model's device and, if it has the model's shape, in its layout."""
        sharded = shards.is_sharded(model)
        alike = not torch.nn.parameter.is_lazy(model) and tuple(model.shape) == array.shape
        if not (alike and (sharded or (is_dense(model) and array.tie is None))):
            tensor: torch.Tensor = self.decoder.tensor(array, model.device)
            return tensor
        self.contents.check_size(array)
        tensor = torch.empty_like(model, dtype=atoms.torch_dtype(array.dtype), requires_grad=False)
        if tensor.nbytes != array.nbytes:
            raise CheckpointError(f"{self.decoder.where(array)} is malformed: its size does not match its shape.")
        self.decoder.fill_later((array, *shards.local_share(tensor)) if sharded else (array, tensor, None))
        return tensor

    def read_new(self) -> None:
        """Read all that is not going into live memory. Damage found here has cost nothing."""
        self.decoder.flush()

    def carry_out(self) -> None:
        try:
            self.read_live()
        except CheckpointError as error:
            raise type(error)(f"{error}\nThe target is now partly filled.") from error
        self.apply()
        for warning in self.warnings:
            warn(warning)

    def read_live(self) -> None:
        self.touched = bool(self._fills or self._requests)
        fill_tensors(self.contents, self._fills)
        self.contents.read(self._requests)

    def apply(self) -> None:
        self.touched = True
        # Autograd should notice that these changed, as it would after `copy_`.
        torch.autograd.graph.increment_version([tensor for _, tensor, _ in self._fills])
        changes, self._changes = self._changes, []  # they refer to the plan, and the cycle would hold their memory
        with torch.no_grad():
            for _, change in sorted(changes, key=lambda change: change[0]):
                change()


def is_dense(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)


def is_tensor_node(node: Node) -> bool:
    return isinstance(node, Array) and node.kind in ("tensor", "parameter")


def live_identity(live: torch.Tensor | np.ndarray) -> object:
    """Equal for two names of one tensor."""
    if shards.is_sharded(live):
        return shards.shard_identity(live)
    return memory.identity(live) if isinstance(live, torch.Tensor) and is_dense(live) and live.numel() else id(live)
