"""Plan the restore of an object that is stored by its attributes: an `Attributes`, a `Bundle` or a helper."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from tensorkeep.errors import StateWarning
from tensorkeep.format.tree import Entries, KeyPath, Node, State, fields, path_text, unwrap
from tensorkeep.state import attributes
from tensorkeep.state.aliases import AliasCheck
from tensorkeep.state.attributes import Attributes, BundleBase
from tensorkeep.state.containers import require_saved, set_attribute
from tensorkeep.state.held import Holder, held_objects_to_store
from tensorkeep.state.kinds import is_code, is_plain_helper
from tensorkeep.state.plan import CHECK_THE_NAME, Plan
from tensorkeep.values.settings import config_change, config_node


class AttributeRestore:
    def __init__(self, plan: Plan, restore_value: Callable[[Any, Node, KeyPath], Any], aliases: AliasCheck) -> None:
        """`restore_value` is `Restore.value`, which is called for each attribute."""
        self._plan, self._restore_value, self._aliases = plan, restore_value, aliases
        self.holders: list[tuple[KeyPath, Any]] = []
        """The modules and optimizers met so far in the object that is being restored. `Restore` adds to it."""

    def bundle(self, live: BundleBase, node: Node, path: KeyPath, only: list[str] | None = None) -> None:
        """Every member, or every one in `only`, must have been saved. Attributes that were not saved are left alone."""
        stored = fields(node)
        wanted = only or list(live.members())
        lacking = [name for name in wanted if name not in stored]
        if lacking:
            present = [name for name in live.members() if name in stored]
            lines = [f"{name} is live, not saved" for name in lacking]
            raise self._plan.mismatch(path, lines, f"Load the others with from_checkpoint(only={present!r}).")
        if isinstance(node, State):
            if self._plan.resuming:
                self._plan.warnings += config_change(node.config, config_node(live.config), self._plan.contents.place)
            if not only:  # The saved bundle may have had members that a fresh one lacks until it has trained.
                wanted = [name for name in stored if not _is_held(name, vars(live))]
        with self._with_held_objects(Attributes(live, only=only or live.members()), stored, path):
            for name in wanted:
                self._attribute(live, name, vars(live), stored[name], path)

    def restore(self, selection: Attributes, node: Node, path: KeyPath) -> None:
        if not isinstance(unwrap(node), Entries):
            raise self._plan.mismatch(path, ["the saved value has no attributes"], CHECK_THE_NAME)
        self._aliases.add_object(selection.obj, "attributes", node, path)
        current = attributes.selected(selection)
        stored = fields(node)
        require_saved(self._plan, current, stored, path, "Leave it out with Attributes(exclude=...) for this resume.")
        unsaved = [name for name, value in current.items() if name not in stored and not is_code(value)]
        if unsaved:
            message = f"{path_text(path)} was saved without {unsaved}, which keep their live values."
            self._plan.warnings.append(StateWarning(message))
        with self._with_held_objects(selection, stored, path):
            for name, child in stored.items():
                if _is_held(name, current) or not attributes.is_selected(selection, name):
                    continue
                live = current.get(name)
                if is_plain_helper(live) and isinstance(child, State):
                    self.restore(attributes.nested_selection(selection, name, live), child, (*path, name))
                else:
                    self._attribute(selection.obj, name, current, child, path)

    @contextlib.contextmanager
    def _with_held_objects(self, selection: Attributes, stored: dict[str, Node], path: KeyPath) -> Iterator[None]:
        """After the block, restore the live objects that its modules and optimizers hold. See `held.py`."""
        outer, self.holders = self.holders, []
        yield
        holders: list[Holder] = [(where[len(path) :], holder) for where, holder in self.holders]
        held = held_objects_to_store(selection, holders)
        for name, live in held.items():
            if attributes.excludes(selection, name) or live is selection.obj:
                continue
            if name in stored:
                self._restore_value(live, stored[name], (*path, name))
            else:
                message = f"{path_text(path)} was saved without {name}, which keeps its live state."
                self._plan.warnings.append(StateWarning(message))
        holder_prefixes = tuple(".".join(map(str, where)) + "." for where, _ in holders)
        for name in stored.keys() - held.keys():
            if name.startswith(holder_prefixes) and not attributes.excludes(selection, name):
                message = f"{path_text(path)} has no {name} now, so that is not restored. Create it first."
                self._plan.warnings.append(StateWarning(message))
        self.holders = outer

    def _attribute(self, owner: Any, name: str, current: dict[str, Any], node: Node, path: KeyPath) -> None:
        live = current.get(name)
        value = self._restore_value(live, node, (*path, name))
        if value is not live or name not in current:
            self._plan.later(functools.partial(set_attribute, owner, name, value))


def _is_held(name: str, current: dict[str, Any]) -> bool:
    """Whether a stored name is no attribute, but that of a held object, such as `policy.optimizer`."""
    return "." in name and name not in current
