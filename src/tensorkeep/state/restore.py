"""Walk a live object and its stored state together, and plan the restore of whatever is met."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tensorkeep.errors import StateWarning, bullet_lines, choices
from tensorkeep.format.tree import (
    Array,
    Entries,
    Items,
    Node,
    Path,
    State,
    Text,
    fields,
    is_subclass_node,
    path_text,
    stored_shape,
    unwrap,
)
from tensorkeep.state import attributes, generators
from tensorkeep.state.aliases import AliasCheck
from tensorkeep.state.attributes import Attributes, BundleBase
from tensorkeep.state.containers import ContainerRestore, require_saved, set_attribute, stores_fields
from tensorkeep.state.held import Holder, taken_along
from tensorkeep.state.in_place import keeping_identities
from tensorkeep.state.keys import Matching, live_spellings
from tensorkeep.state.kinds import Kind, classes_in, is_code, is_helper, is_plain_helper, kind_of
from tensorkeep.state.metrics import plan_running_state
from tensorkeep.state.modules import plan_module
from tensorkeep.state.optimizers import finish_resume, is_standard_state, plan_optimizer
from tensorkeep.state.plan import (
    MODULES,
    THE_REST,
    Plan,
    is_custom,
    is_reference,
    is_tensor_node,
    lies_alike,
    zero_gradient,
)
from tensorkeep.state.report import LoadReport
from tensorkeep.state.schedulers import check_scheduler
from tensorkeep.state.subclasses import bind_subclass, local_shape, new_subclass
from tensorkeep.state.tensors import fill_live
from tensorkeep.state.wrappers import has_text_keys
from tensorkeep.tensors import private_torch
from tensorkeep.values.settings import config_change, config_node

_CHECK_THE_NAME = "Check the part's name."
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu|xla|hpu|npu)(:\d+)?")


class Restore:
    """Fills in a `Plan`. Call `into`, `module` or `bundle` for each target, and then `finish`."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._optimizers: list[tuple[Any, Node, Path]] = []
        self._containers = ContainerRestore(plan, self.value)
        self._aliases = AliasCheck(plan)
        self._holders: list[tuple[Path, Any]] = []
        """The modules and optimizers met so far in the innermost object that is restored by its attributes."""

    def into(self, live: Any, node: Node, path: Path) -> None:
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

    def module(self, live: torch.nn.Module, node: Node, path: Path, matching: Matching) -> LoadReport:
        node = plan_running_state(self.plan, live, node, path)
        return plan_module(self.plan, live, node, path, matching, self.merge)

    def bundle(self, live: BundleBase, node: Node, path: Path, only: list[str] | None = None) -> None:
        """Every member, or every one in `only`, must have been saved. Attributes that were not saved are left alone."""
        stored = fields(node)
        wanted = only or list(live.members())
        lacking = [name for name in wanted if name not in stored]
        if lacking:
            present = [name for name in live.members() if name in stored]
            lines = [f"{name} is live, not saved" for name in lacking]
            raise self.plan.mismatch(path, lines, f"Load the others with from_checkpoint(only={present!r}).")
        if isinstance(node, State):
            if self.plan.resuming:
                self.plan.warnings += config_change(node.config, config_node(live.config), self.plan.contents.place)
            if not only:  # The saved bundle may have had members that a fresh one lacks until it has trained.
                wanted = [name for name in stored if not _is_held(name, vars(live))]
        with self._taking_along(Attributes(live, only=only or live.members()), stored, path):
            for name in wanted:
                self._attribute(live, name, vars(live), stored[name], path)

    def finish(self) -> Plan:
        """Complete the plan. Optimizers are planned only now, when the names of all parameters are known."""
        while self._optimizers:
            optimizer, node, path = self._optimizers.pop(0)
            plan_optimizer(self.plan, optimizer, node, path, self.merge)
        self.plan.put_parameters_in_keys()
        self._aliases.check_memory()
        self.plan.read_new()
        return self.plan

    def merge(self, live: Any, node: Node, path: Path) -> Any:
        """Restore a value in a state dict. Only `load_state_dict` may change it, so containers and tensors are new."""
        self.plan.decoder.known_classes.update(classes_in(live))
        return self.value(live, node, path, in_place=False)

    def value(self, live: Any, node: Node, path: Path, *, in_place: bool = True) -> Any:
        """Returns what should take the place of `live`, which is `live` itself if it is restored in place."""
        if is_reference(node) and (callable(live) or kind_of(live) or is_helper(live)):
            return live
        if node is None and not in_place:
            return None
        if _are_devices(live, node, path):
            return live
        kind = None if is_custom(node) else kind_of(live)
        if kind or (is_helper(live) and _holds_attributes(node, live)):
            self._live_object(live, kind, node, path)
            return live
        if isinstance(node, State) and isinstance(live, dict):
            node = unwrap(node)
        if isinstance(live, torch.Tensor) and stored_shape(node) is not None:
            return self._tensor(live, node, path, in_place)
        if isinstance(live, np.ndarray) and isinstance(node, Array) and node.kind == "ndarray":
            if in_place and self._read_in_place(node, live, path):
                return live
        elif isinstance(node, (Entries, Items)) and live is not None:
            return self._containers.restore(live, node, path, in_place)
        return self.plan.decoder.value(node)

    def _live_object(self, live: Any, kind: Kind | None, node: Node, path: Path) -> None:
        """`kind` is None for a helper object."""
        if isinstance(node, State) and kind in ("module", "generator") and node.kind != kind:
            raise self.plan.mismatch(path, [f"saved {node.kind} state, live {type(live).__name__}"], _CHECK_THE_NAME)
        if kind not in ("attributes", None):
            self._aliases.add_object(live, "state", node, path)
        if kind in ("module", "optimizer"):
            self._holders.append((path, live))
        if kind == "module" and _has_usual_state(live):
            self._tracked_module(live, node, path)
        elif kind == "optimizer" and is_standard_state(node):
            self._optimizers.append((live, node, path))
        elif kind == "generator":
            self._generator(live, node, path)
        elif isinstance(live, BundleBase):
            self.bundle(live, node, path)
        elif kind == "attributes":
            self._attributes(live, node, path)
        elif kind is None:
            self._attributes(Attributes(live), node, path)
        else:
            self._state_dict(live, kind, node, path)

    def _tracked_module(self, module: torch.nn.Module, node: Node, path: Path) -> None:
        """Nobody sees this module's `LoadReport`, so what it says about dtypes becomes a warning."""
        report = self.module(module, node, path, Matching())
        self._aliases.add_module(module, node, path)
        if report.cast:
            lines = [f"{name}: saved {saved}, live {live}" for name, (saved, live) in report.cast.items()]
            message = f"{path_text(path)} was saved in other dtypes, and is cast:{bullet_lines(lines, 3)}"
            self.plan.warnings.append(StateWarning(message))

    def _generator(self, live: Any, node: Node, path: Path) -> None:
        state = self.plan.decoder.load(unwrap(node))
        try:
            generators.set_state(generators.blank_like(live), state)
        except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
            lines = [f"the saved state is another generator's ({error})"]
            raise self.plan.mismatch(path, lines, "Use the sort that was saved.") from None
        self.plan.later(functools.partial(generators.set_state, live, state))

    def _state_dict(self, live: Any, kind: Kind, node: Node, path: Path) -> None:
        """Restore any other object through its own `load_state_dict`."""
        current = live.state_dict()
        if kind == "optimizer" and not _may_be_state_of(live, current, node):
            raise self.plan.mismatch(path, ["the saved value is not this optimizer's state"], _CHECK_THE_NAME)
        state = self.merge(current, unwrap(node), path)
        check_scheduler(self.plan, live, node, state, path)
        self.plan.later(
            functools.partial(self._load_state_dict, live, state), MODULES if kind == "module" else THE_REST
        )
        if isinstance(live, torch.amp.GradScaler):
            self.plan.later(functools.partial(self._reset_scaler, live, path))

    def _load_state_dict(self, live: Any, state: Any) -> None:
        with keeping_identities(live):
            live.load_state_dict(state)
        if self.plan.resuming and isinstance(live, torch.optim.Optimizer):
            finish_resume(live)

    def _reset_scaler(self, scaler: torch.amp.GradScaler, path: Path) -> None:
        """The live scaler may be between `unscale_` and `update`, which `load_state_dict` does not undo."""
        if not scaler.is_enabled():
            return
        try:
            private_torch.forget_unfinished_step(scaler)
        except private_torch.MissingFromTorch as error:
            message = f"{error} If {path_text(path)} was in the middle of a step, it may refuse the next one."
            self.plan.warnings.append(StateWarning(message))

    def _warn_of_dropped_keys(self, live: dict[Any, Any], stored: dict[str, Node], path: Path) -> None:
        kept = live_spellings(stored, live)
        unsaved = [key for key in live if isinstance(key, str) and key not in kept]
        if unsaved:
            self.plan.warnings.append(
                StateWarning(
                    f"{path_text(path)} was saved without {choices(unsaved, 6)}, and so loses them. "
                    "If the script has gained them since, set them after the resume, as with setdefault."
                )
            )

    def _attributes(self, selection: Attributes, node: Node, path: Path) -> None:
        if not isinstance(unwrap(node), Entries):
            raise self.plan.mismatch(path, ["the saved value has no attributes"], _CHECK_THE_NAME)
        self._aliases.add_object(selection.obj, "attributes", node, path)
        current = attributes.selected(selection)
        stored = fields(node)
        require_saved(self.plan, current, stored, path, "Leave it out with Attributes(exclude=...) for this resume.")
        unsaved = [name for name, value in current.items() if name not in stored and not is_code(value)]
        if unsaved:
            message = f"{path_text(path)} was saved without {unsaved}, which keep their live values."
            self.plan.warnings.append(StateWarning(message))
        with self._taking_along(selection, stored, path):
            for name, child in stored.items():
                if _is_held(name, current) or not attributes.is_selected(selection, name):
                    continue
                live = current.get(name)
                if is_plain_helper(live) and isinstance(child, State):
                    self._attributes(attributes.nested_selection(selection, name, live), child, (*path, name))
                else:
                    self._attribute(selection.obj, name, current, child, path)

    @contextlib.contextmanager
    def _taking_along(self, selection: Attributes, stored: dict[str, Node], path: Path) -> Iterator[None]:
        """Afterwards, restore what is held by the modules and optimizers that have been restored in this block."""
        outer, self._holders = self._holders, []
        yield
        holders: list[Holder] = [(where[len(path) :], holder) for where, holder in self._holders]
        held = taken_along(selection, holders)
        for name, live in held.items():
            if attributes.excludes(selection, name) or live is selection.obj:
                continue
            if name in stored:
                self.value(live, stored[name], (*path, name))
            else:
                message = f"{path_text(path)} was saved without {name}, which keeps its live state."
                self.plan.warnings.append(StateWarning(message))
        restored = tuple(".".join(map(str, where)) + "." for where, _ in holders)
        for name in stored.keys() - held.keys():
            if name.startswith(restored) and not attributes.excludes(selection, name):
                message = f"{path_text(path)} has no {name} now, so that is not restored. Create it first."
                self.plan.warnings.append(StateWarning(message))
        self._holders = outer

    def _attribute(self, owner: Any, name: str, current: dict[str, Any], node: Node, path: Path) -> None:
        live = current.get(name)
        value = self.value(live, node, (*path, name))
        if value is not live or name not in current:
            self.plan.later(functools.partial(set_attribute, owner, name, value))

    def _tensor(self, live: torch.Tensor, node: Node, path: Path, in_place: bool) -> Any:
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
        may_fill = same_shape and not live.requires_grad and (not node.transposed or lies_alike(node, live))
        if in_place and may_fill and self._read_in_place(node, live, path):
            self.plan.names.add_tensor("/".join(path), live)
            return live
        return self.plan.new_like(node, live)

    def _fill(self, live: torch.Tensor, node: Node, path: Path) -> None:
        self.plan.names.add_tensor("/".join(path), live)
        fill_live(self.plan, node, live, path)
        self._aliases.add_memory(live, node, path)
        if self.plan.resuming:
            self.plan.later(functools.partial(zero_gradient, live))

    def _read_in_place(self, array: Array, live: torch.Tensor | np.ndarray, path: Path) -> bool:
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

    def _shape_mismatch(self, live: Any, node: Node, path: Path) -> Exception:
        shape = stored_shape(node)
        saved = "as no tensor" if shape is None else shape
        lines = [f"saved {saved}, live {tuple(live.shape)}"]
        return self.plan.mismatch(path, lines, "Make the live tensor as it was saved.")


def _has_usual_state(module: torch.nn.Module) -> bool:
    return type(module).state_dict is torch.nn.Module.state_dict or has_text_keys(module.state_dict())


def _may_be_state_of(optimizer: Any, current: Any, node: Node) -> bool:
    """An optimizer's own state dict may have gained keys since it was made."""
    saved_class = (node.settings or {}).get("class") if isinstance(node, State) else None
    return saved_class == type(optimizer).__name__ or fields(node).keys() == current.keys()


def _is_held(name: str, current: dict[str, Any]) -> bool:
    return "." in name and name not in current


def _are_devices(live: Any, node: Node, path: Path) -> bool:
    """Which device to use is for each start to decide. A string counts as one only under a name that says so."""
    saved = node.text if isinstance(node, Text) and node.kind == "torch.device" else node
    if not (isinstance(saved, str) and isinstance(live, (str, torch.device))):
        return False
    if isinstance(live, torch.device) and isinstance(node, Text):
        return True
    return "device" in "".join(path[-1:]).lower() and all(_DEVICE.fullmatch(str(name)) for name in (live, saved))


def _holds_attributes(node: Node, helper: Any) -> bool:
    if isinstance(node, State):
        return node.kind == "attributes"
    return isinstance(node, Entries) and stores_fields(node, helper)


def _dtype_or_class(value: Any) -> object:
    return getattr(value, "dtype", type(value).__name__)
