"""Walk a live object and its stored state together, and plan the restore of whatever is met."""

import functools
from typing import Any

import numpy as np
import torch

from tensorkeep.blocks.tree import Array, Entries, Items, Node, Path, State, fields, path_text, stored_shape, unwrap
from tensorkeep.errors import bullet_lines, choices
from tensorkeep.state import attributes, generators
from tensorkeep.state.attributes import Attributes, BundleBase
from tensorkeep.state.containers import Containers, require_saved, set_attribute, stores_fields
from tensorkeep.state.keys import Matching
from tensorkeep.state.kinds import classes_in, is_code, is_helper, kind_of
from tensorkeep.state.modules import plan_module
from tensorkeep.state.optimizers import is_ordinary, plan_optimizer
from tensorkeep.state.plan import Plan, is_tensor_node
from tensorkeep.state.report import LoadReport
from tensorkeep.state.schedulers import check_scheduler
from tensorkeep.state.sharing import Sharing
from tensorkeep.state.tensors import fill_live
from tensorkeep.values.settings import config_change, config_node


class Restore:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._optimizers: list[tuple[Any, Node, Path]] = []
        self._containers = Containers(plan, self.slot)
        self._sharing = Sharing(plan)

    def into(self, live: Any, node: Node, path: Path) -> None:
        """For an object that nobody can replace: a tracked part, or the target of a load."""
        self.plan.decoder.live_classes.update(classes_in(live))
        if isinstance(live, (torch.Tensor, np.ndarray)) and stored_shape(node) != tuple(live.shape):
            raise self._shape_mismatch(live, node, path)
        if type(live) is dict and isinstance(unwrap(node), Entries):
            self._note_dropped_keys(live, fields(node), path)
        if isinstance(live, torch.Tensor):
            self._fill(live, node, path)
        elif (value := self.slot(live, node, path)) is not live:
            if not (isinstance(live, np.ndarray) and isinstance(value, np.ndarray) and value.dtype == live.dtype):
                saved = getattr(value, "dtype", type(value).__name__)
                lines = [f"saved {saved}, live {getattr(live, 'dtype', type(live).__name__)}"]
                raise self.plan.mismatch(path, lines, "Make the live object as it was saved.")
            self.plan.later(functools.partial(np.copyto, live, value))

    def module(self, live: torch.nn.Module, node: Node, path: Path, matching: Matching) -> LoadReport:
        return plan_module(self.plan, live, node, path, matching, self.merge)

    def bundle(self, live: BundleBase, node: Node, path: Path, only: list[str] | None = None) -> None:
        """Every member must be there, and the bundle's other attributes are none of the checkpoint's business."""
        stored = fields(node)
        if lacking := [name for name in only or live.members() if name not in stored]:
            remedy = (
                f"Load the others with from_checkpoint(only={[name for name in live.members() if name in stored]!r})."
            )
            raise self.plan.mismatch(path, [f"{name} is live, not saved" for name in lacking], remedy)
        if self.plan.resuming and isinstance(node, State):
            self.plan.warnings += config_change(node.config, config_node(live.config), self.plan.contents.place)
        current = vars(live)
        for name in only or (stored if isinstance(node, State) else live.members()):
            self._attribute(live, name, current, stored[name], path)

    def finish(self) -> Plan:
        """Optimizers wait until every parameter has its name."""
        while self._optimizers:
            plan_optimizer(self.plan, *self._optimizers.pop(0), self.merge)
        self._sharing.check_memory()
        self.plan.read_new()
        return self.plan

    def merge(self, live: Any, node: Node, path: Path) -> Any:
        """Inside a state dict, only its `load_state_dict` may change the object, so containers and tensors are new."""
        self.plan.decoder.live_classes.update(classes_in(live))
        return self.slot(live, node, path, in_place=False)

    def slot(self, live: Any, node: Node, path: Path, *, in_place: bool = True) -> Any:
        """What should stand where `live` does: itself, if it is restored in place."""
        if (
            isinstance(node, Entries)
            and node.kind == "reference"
            and (callable(live) or kind_of(live) or is_helper(live))
        ):
            return live
        kind = None if isinstance(node, Entries) and node.kind == "custom" else kind_of(live)
        if node is None and not in_place:
            return None
        if kind or (is_helper(live) and _holds_attributes(node, live)):
            self._live_object(live, kind, node, path)
            return live
        if isinstance(node, State) and node.kind == "generator" and live is None:
            return generators.new_generator(self.plan, node)
        if isinstance(node, State) and isinstance(live, dict):
            node = unwrap(node)
        if isinstance(live, torch.Tensor) and stored_shape(node) is not None:
            return self._tensor(live, node, path, in_place)
        if isinstance(live, np.ndarray) and isinstance(node, Array) and node.kind == "ndarray" and in_place:
            bound = self._is_first(node, live) and self.plan.bind(node, live)
            return self._shared(node, live, path) if bound else self.plan.decoder.value(node)
        if isinstance(node, (Entries, Items)) and live is not None:
            return self._containers.restore(live, node, path, in_place)
        return self.plan.decoder.value(node)

    def _live_object(self, live: Any, kind: str | None, node: Node, path: Path) -> None:
        if isinstance(node, State) and kind in ("module", "generator") and node.kind != kind:
            raise self.plan.mismatch(
                path, [f"saved {node.kind} state, live {type(live).__name__}"], "Check the part's name."
            )
        if kind not in ("attributes", None):
            self._sharing.add_object(live, "state", node, path)
        if kind == "module":
            report = self.module(live, node, path, Matching())
            self._sharing.add_module(live, node, path)
            if report.cast:
                lines = (f"{name}: saved {saved}, live {now}" for name, (saved, now) in report.cast.items())
                self.plan.warnings.append(
                    UserWarning(f"{path_text(path)} was saved in other dtypes, and is cast:{bullet_lines(lines, 3)}")
                )
        elif kind == "optimizer" and is_ordinary(node):
            self._optimizers.append((live, node, path))
        elif kind == "generator":
            generators.plan_generator(self.plan, live, node, path)
        elif isinstance(live, BundleBase):
            self.bundle(live, node, path)
        elif kind in ("attributes", None):
            self._attributes(live if kind else Attributes(live), node, path)
        else:
            if kind == "optimizer" and fields(node).keys() != live.state_dict().keys():
                raise self.plan.mismatch(
                    path, ["the saved value is not this optimizer's state"], "Check the part's name."
                )
            state = self.merge(live.state_dict(), unwrap(node), path)
            if isinstance(live, torch.optim.lr_scheduler.LRScheduler):
                check_scheduler(self.plan, live, state, path)
            self.plan.later(functools.partial(_load_state, live, state))

    def _note_dropped_keys(self, live: dict[Any, Any], stored: dict[str, Node], path: Path) -> None:
        if new := [key for key in live if isinstance(key, str) and key not in stored]:
            remedy = "If the script has gained them since, set them after the resume, as with setdefault."
            message = f"{path_text(path)} was saved without {choices(new, 6)}, and so loses them. {remedy}"
            self.plan.warnings.append(UserWarning(message))

    def _attributes(self, selection: Attributes, node: Node, path: Path) -> None:
        if not isinstance(unwrap(node), Entries):
            raise self.plan.mismatch(path, ["the saved value has no attributes"], "Check the part's name.")
        self._sharing.add_object(selection.obj, "attributes", node, path)
        current, stored = attributes.selected(selection), fields(node)
        require_saved(self.plan, current, stored, path, "Leave it out with Attributes(exclude=...) for this resume.")
        if new := [name for name, value in current.items() if name not in stored and not is_code(value)]:
            self.plan.warnings.append(
                UserWarning(f"{path_text(path)} was saved without {new}, which keep their live values.")
            )
        for name, child in stored.items():
            if not attributes.is_selected(selection, name):
                continue
            live = current.get(name)
            if is_helper(live) and not kind_of(live) and isinstance(child, State):
                self._attributes(attributes.nested_selection(selection, name, live), child, (*path, name))
            else:
                self._attribute(selection.obj, name, current, child, path)

    def _attribute(self, owner: Any, name: str, current: dict[str, Any], node: Node, path: Path) -> None:
        live = current.get(name)
        if (value := self.slot(live, node, (*path, name))) is not live or name not in current:
            self.plan.later(functools.partial(set_attribute, owner, name, value))

    def _tensor(self, live: torch.Tensor, node: Node, path: Path, in_place: bool) -> Any:
        fits = not torch.nn.parameter.is_lazy(live) and stored_shape(node) == tuple(live.shape)
        if in_place and ((live.requires_grad and live.is_leaf) or isinstance(live, torch.nn.Parameter)):
            # An optimizer may hold this very tensor.
            if not fits:
                raise self._shape_mismatch(live, node, path)
            self._fill(live, node, path)
            return live
        if not (isinstance(node, Array) and is_tensor_node(node)) or node.grad:
            return self.plan.decoder.value(node)
        if in_place and fits and not live.requires_grad and self._is_first(node, live) and self.plan.bind(node, live):
            self.plan.names.add_tensor("/".join(path), live)
            return self._shared(node, live, path)
        return self.plan.new_like(node, live)

    def _fill(self, live: torch.Tensor, node: Node, path: Path) -> None:
        self.plan.names.add_tensor("/".join(path), live)
        fill_live(self.plan, node, live, path)
        self._sharing.add_memory(live, node, path)
        if self.plan.resuming and live.is_leaf:
            self.plan.later(functools.partial(setattr, live, "grad", None))

    def _is_first(self, array: Array, live: Any) -> bool:
        """Two names that were one tensor become one again, even if the fresh object has two."""
        return array.tie is None or array.tie not in self.plan.decoder.ties or self.plan.bound_to(live) is not None

    def _shared(self, array: Array, live: Any, path: Path) -> Any:
        self._sharing.add_replaceable(live, array, path)
        if array.tie is not None:
            self.plan.decoder.ties.setdefault(array.tie, live)
        return live

    def _shape_mismatch(self, live: Any, node: Node, path: Path) -> Exception:
        saved = stored_shape(node)
        lines = [f"saved {'as no tensor' if saved is None else saved}, live {tuple(live.shape)}"]
        return self.plan.mismatch(path, lines, "Make the live tensor as it was saved.")


def _holds_attributes(node: Node, helper: Any) -> bool:
    if isinstance(node, State):
        return node.kind == "attributes"
    return isinstance(node, Entries) and stores_fields(node, helper)


def _load_state(live: Any, state: Any) -> None:
    live.load_state_dict(state)
    if isinstance(live, torch.amp.GradScaler) and live.is_enabled():
        live._per_optimizer_states.clear()  # it may have been between `unscale_` and `update`
