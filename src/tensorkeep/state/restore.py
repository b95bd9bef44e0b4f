"""Walk a live object and its stored state together, and plan the restore of whatever is met."""

import functools
import re
from typing import Any

import numpy as np
import torch

from tensorkeep.errors import StateWarning
from tensorkeep.format.optimizer_state import is_standard_state
from tensorkeep.format.tree import (
    Array,
    Entries,
    Items,
    KeyPath,
    Node,
    State,
    Text,
    fields,
    is_subclass_node,
    path_text,
    stored_shape,
    unwrap,
)
from tensorkeep.messages import bullet_lines, choices
from tensorkeep.state.aliases import AliasCheck
from tensorkeep.state.attribute_restore import AttributeRestore
from tensorkeep.state.attributes import Attributes, BundleBase
from tensorkeep.state.containers import ContainerRestore, stores_fields
from tensorkeep.state.deepspeed.engine import plan_engine
from tensorkeep.state.deepspeed.pieces import plan_piece
from tensorkeep.state.filling import fill_live
from tensorkeep.state.keys import Matching, live_spellings
from tensorkeep.state.kinds import Kind, classes_in, is_helper, kind_of
from tensorkeep.state.live_tensors import is_dense, suits_saved_layout, zero_gradient
from tensorkeep.state.metrics import plan_running_state
from tensorkeep.state.modules import plan_module
from tensorkeep.state.nodes import is_custom, is_reference, is_tensor_node
from tensorkeep.state.objects import plan_generator, plan_state_dict
from tensorkeep.state.optimizers import plan_optimizer
from tensorkeep.state.overrides import has_text_keys
from tensorkeep.state.placement import device_of
from tensorkeep.state.plan import CHECK_THE_NAME, Plan
from tensorkeep.state.report import LoadReport
from tensorkeep.state.subclasses import bind_subclass, local_shape, new_subclass
from tensorkeep.state.trainable import Trainable
from tensorkeep.tensors.shards import is_sharded

_DEVICE = re.compile(r"(cpu|cuda|mps|xpu|xla|hpu|npu)(:\d+)?")


class Restore:
    """Fills in a `Plan`. Call `into`, `module` or `attributes.bundle` for each target, and then `finish`."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._optimizers: list[tuple[Any, Node, KeyPath]] = []
        self._containers = ContainerRestore(plan, self.value)
        self._aliases = AliasCheck(plan)
        self.attributes = AttributeRestore(plan, self.value, self._aliases)

    def into(self, live: Any, node: Node, path: KeyPath) -> None:
        """Restore a tracked part or the target of a load. It cannot be replaced, so it must be changed in place."""
        self.plan.decoder.known_classes.update(classes_in(live))
        if isinstance(live, (torch.Tensor, np.ndarray)) and stored_shape(node) != tuple(live.shape):
            raise self._shape_mismatch(live, node, path)
        if isinstance(live, torch.Tensor):
            self._fill(live, node, path)
            return
        if type(live) is dict and isinstance(unwrap(node), Entries):
            self._warn_of_dropped_keys(live, fields(node), path)
        value = self.value(live, node, path)
        if value is live:
            return
        if isinstance(live, np.ndarray) and isinstance(value, np.ndarray) and value.dtype == live.dtype:
            self.plan.later(functools.partial(np.copyto, live, value))
            return
        lines = [f"saved {_dtype_or_class(value)}, live {_dtype_or_class(live)}"]
        raise self.plan.mismatch(path, lines, "Make the live object as it was saved.")

    def module(self, live: torch.nn.Module, node: Node, path: KeyPath, matching: Matching) -> LoadReport:
        with self.plan.decoder.placing_on(device_of(live)):
            node = plan_running_state(self.plan, live, node, path)
            return plan_module(self.plan, live, node, path, matching, self.merge)

    def finish(self) -> Plan:
        """Complete the plan. Optimizers are planned only now, when the names of all parameters are known."""
        while self._optimizers:
            optimizer, node, path = self._optimizers.pop(0)
            plan_optimizer(self.plan, optimizer, node, path, self.merge)
        self.plan.put_parameters_in_keys()
        self._aliases.check_memory()
        self.plan.read_new()
        return self.plan

    def merge(self, live: Any, node: Node, path: KeyPath) -> Any:
        """Restore a value in a state dict. Only `load_state_dict` may change it, so containers and tensors are new."""
        self.plan.decoder.known_classes.update(classes_in(live))
        return self.value(live, node, path, in_place=False)

    def value(self, live: Any, node: Node, path: KeyPath, *, in_place: bool = True) -> Any:
        """Returns what should take the place of `live`, which is `live` itself if it is restored in place."""
        if isinstance(live, Trainable):
            self.plan.trainable = live
            self.value(live.module, node, path)
            self.plan.trainable = None
            return live
        if is_reference(node) and (callable(live) or kind_of(live) or is_helper(live)):
            return live
        if node is None and not in_place:
            return None
        if _are_both_devices(live, node, path):
            return live
        kind = None if is_custom(node) else kind_of(live)
        if kind or (is_helper(live) and _holds_attributes(node, live)):
            with self.plan.decoder.placing_on(device_of(live)):
                self._live_object(live, kind, node, path)
            return live
        if isinstance(node, State) and isinstance(live, dict):
            node = unwrap(node)
        if is_sharded(live) and isinstance(node, Array):
            if node.shape != tuple(live.shape):
                raise self._shape_mismatch(live, node, path)
            self._fill(live, node, path)  # Even in a state dict, since a second copy may not fit.
            return live
        if isinstance(live, torch.Tensor) and stored_shape(node) is not None:
            return self._tensor(live, node, path, in_place)
        if isinstance(live, np.ndarray) and isinstance(node, Array) and node.kind == "ndarray":
            if in_place and self._read_in_place(node, live, path):
                return live
        elif isinstance(node, (Entries, Items)) and live is not None:
            return self._containers.restore(live, node, path, in_place)
        return self.plan.decoder.value(node)

    def _live_object(self, live: Any, kind: Kind | None, node: Node, path: KeyPath) -> None:
        """`kind` is None for a helper object."""
        plan_piece(self.plan, live, path)
        if isinstance(node, State) and kind in ("module", "generator") and node.kind != kind:
            raise self.plan.mismatch(path, [f"saved {node.kind} state, live {type(live).__name__}"], CHECK_THE_NAME)
        if kind not in ("attributes", None):
            self._aliases.add_object(live, "state", node, path)
        if kind in ("module", "optimizer"):
            self.attributes.holders.append((path, live))
        if kind == "module" and _has_usual_state_dict(live):
            self._tracked_module(live, node, path)
        elif kind == "optimizer" and is_standard_state(node):
            self._optimizers.append((live, node, path))
        elif kind == "engine":
            plan_engine(self.plan, live, node, path, self.value, self.merge)
        elif kind == "generator":
            plan_generator(self.plan, live, node, path)
        elif isinstance(live, BundleBase):
            self.attributes.bundle(live, node, path)
        elif kind == "attributes":
            self.attributes.restore(live, node, path)
        elif kind is None:
            self.attributes.restore(Attributes(live), node, path)
        else:
            plan_state_dict(self.plan, live, kind, node, path, self.merge)

    def _tracked_module(self, module: torch.nn.Module, node: Node, path: KeyPath) -> None:
        """Nobody sees this module's `LoadReport`, so what it says about dtypes becomes a warning."""
        report = self.module(module, node, path, Matching())
        self._aliases.add_module(module, node, path)
        if report.cast:
            lines = [f"{name}: saved {saved}, live {live}" for name, (saved, live) in report.cast.items()]
            message = f"{path_text(path)} was saved in other dtypes, and is cast:{bullet_lines(lines, 3)}"
            self.plan.warnings.append(StateWarning(message))

    def _warn_of_dropped_keys(self, live: dict[Any, Any], stored: dict[str, Node], path: KeyPath) -> None:
        kept = live_spellings(stored, live)
        unsaved = [key for key in live if isinstance(key, str) and key not in kept]
        if unsaved:
            self.plan.warnings.append(
                StateWarning(
                    f"{path_text(path)} was saved without {choices(unsaved, 6)}, and so loses them. "
                    "If the script has gained them since, set them after the resume, as with setdefault."
                )
            )

    def _tensor(self, live: torch.Tensor, node: Node, path: KeyPath, in_place: bool) -> Any:
        same_shape = not torch.nn.parameter.is_lazy(live) and stored_shape(node) == local_shape(live)
        if in_place and (isinstance(live, torch.nn.Parameter) or (live.requires_grad and live.is_leaf)):
            # An optimizer may hold this very tensor, so it must not be replaced.
            if not same_shape:
                raise self._shape_mismatch(live, node, path)
            self._fill(live, node, path)
            return live
        if is_subclass_node(node):
            return live if in_place and bind_subclass(self.plan, node, live) else new_subclass(self.plan, node, live)
        if not (isinstance(node, Array) and is_tensor_node(node)) or node.grad:
            return self.plan.decoder.value(node)
        if _is_placeholder(live) and not same_shape:
            return self.plan.decoder.tensor(node, self.plan.decoder.live_device(node.device) or live.device)
        may_fill = same_shape and not live.requires_grad and (not node.transposed or suits_saved_layout(node, live))
        if in_place and may_fill and self._read_in_place(node, live, path):
            self.plan.names.add_tensor("/".join(path), live)
            return live
        return self.plan.new_like(node, live)

    def _fill(self, live: Any, node: Node, path: KeyPath) -> None:
        self.plan.names.add_tensor("/".join(path), live)
        fill_live(self.plan, node, live, path)
        self._aliases.add_memory(live, node, path)
        if self.plan.resuming and getattr(live, "requires_grad", False):
            self.plan.later(functools.partial(zero_gradient, live))

    def _read_in_place(self, array: Array, live: torch.Tensor | np.ndarray, path: KeyPath) -> bool:
        """Try to have an array read into a tensor or NumPy array that could also be replaced."""
        ties = self.plan.decoder.ties
        if array.tie is not None and array.tie in ties and self.plan.bound_to(live) is None:
            # Two names were one tensor at the save, but the fresh object has two. The first one replaces this one.
            return False
        if not self.plan.bind(array, live):
            return False
        self._aliases.add_possible_view(live, array, path)
        if array.tie is not None:
            ties.setdefault(array.tie, live)
        return True

    def _shape_mismatch(self, live: Any, node: Node, path: KeyPath) -> Exception:
        shape = stored_shape(node)
        saved = "as no tensor" if shape is None else shape
        lines = [f"saved {saved}, live {tuple(live.shape)}"]
        return self.plan.mismatch(path, lines, "Make the live tensor as it was saved.")


def _is_placeholder(live: torch.Tensor) -> bool:
    """An attribute that begins as `torch.empty(0)` stays on the host when its module moves, so ignore its device."""
    return is_dense(live) and live.is_cpu and not live.numel()


def _has_usual_state_dict(module: torch.nn.Module) -> bool:
    return type(module).state_dict is torch.nn.Module.state_dict or has_text_keys(module.state_dict())


def _are_both_devices(live: Any, node: Node, path: KeyPath) -> bool:
    """Whether the live and the saved value both name a device. The live one is then kept: each start chooses anew.

    A string counts as a device only if it is stored under a name with "device" in it.
    """
    saved = node.text if isinstance(node, Text) and node.kind == "torch.device" else node
    if not (isinstance(saved, str) and isinstance(live, (str, torch.device))):
        return False
    if isinstance(live, torch.device) and isinstance(node, Text):
        return True
    name = path[-1] if path else ""
    return "device" in name.lower() and all(_DEVICE.fullmatch(str(value)) for value in (live, saved))


def _holds_attributes(node: Node, helper: Any) -> bool:
    if isinstance(node, State):
        return node.kind == "attributes"
    return isinstance(node, Entries) and stores_fields(node, helper)


def _dtype_or_class(value: Any) -> object:
    return getattr(value, "dtype", type(value).__name__)
