"""`Bundle`: several networks that belong together."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from tensorkeep.errors import CheckpointError, NotFoundError, StateWarning, warn
from tensorkeep.format.tree import KeyPath, Node, State, fields, narrowed, walk
from tensorkeep.messages import choices
from tensorkeep.sources.checkpoint import Source, target_of
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.removal import read_source
from tensorkeep.state import graph
from tensorkeep.state.kinds.attributes import plan_bundle
from tensorkeep.state.kinds.kind import has_settable_fields, is_helper, kind_of
from tensorkeep.state.restore.decoder import LiveDecoder, device_of
from tensorkeep.state.restore.plan import LOADING
from tensorkeep.state.restore.walk import Context, Restore
from tensorkeep.state.save import save
from tensorkeep.state.wrappers.attributes import Attributes, BundleBase, set_attribute
from tensorkeep.storage.locations import Location
from tensorkeep.values.arguments import listed
from tensorkeep.values.config import Config
from tensorkeep.values.settings import is_left_out

Self = TypeVar("Self", bound="Bundle")


class Bundle(BundleBase):
    """A base class for networks, optimizers and tensors that are built from one config and saved together.

    Its members are the attributes that are or hold modules, optimizers, tensors or other trackable objects. Plain
    numbers are not members: track `Attributes(bundle)` to keep those too.

    Args:
        config: Anything that `Config` takes. It is passed to `build`, and stays available as `.config`.

    Example:
        class Gan(tensorkeep.Bundle):
            def build(self, config):
                self.generator = nn.Linear(config.latent, 2)
                self.optimizer = torch.optim.Adam(self.generator.parameters())

        Gan({"latent": 8}).save("gan.safetensors")
        gan = Gan.from_checkpoint("gan.safetensors").eval()
    """

    def __init__(self, config: Any = None) -> None:
        self.config = Config(config)
        self.build(self.config)

    def build(self, config: Config) -> None:
        """Create the members as attributes. Every subclass defines this, and the constructor calls it.

        Args:
            config: The bundle's settings.

        Example:
            def build(self, config):
                self.generator = nn.Linear(config.latent, 2)
        """
        raise NotImplementedError(f"{type(self).__name__} needs a build(self, config) that creates its networks.")

    def members(self) -> dict[str, Any]:
        """The attributes that are saved, moved and loaded, by name. Override this to leave one out.

        Example:
            def members(self):
                return {name: value for name, value in super().members().items() if name != "teacher"}
        """
        return {name: value for name, value in graph.contents(self) if _holds_state(value, self)}

    def to(self: Self, device: Any) -> Self:
        """Move the modules, the tensors and the optimizers' state to a device. Returns the bundle.

        Args:
            device: A `torch.device`, or its name.

        Example:
            gan = Gan({"latent": 8}).to("cuda")
        """
        _move_to_device(self, device)
        return self

    def train(self: Self, mode: bool = True) -> Self:
        """Set the mode of every module in the bundle. Returns the bundle.

        Args:
            mode: True for training, and False for evaluation.

        Example:
            gan.train()
        """
        for held in _state_holders(self.members(), self):
            if isinstance(held, torch.nn.Module):
                held.train(mode)
        return self

    def eval(self: Self) -> Self:
        """Put every module in the bundle into evaluation mode. Returns the bundle.

        Example:
            samples = gan.eval().generator(noise)
        """
        return self.train(False)

    def save(self, path: Location, *, only: str | Iterable[str] | None = None) -> None:
        """Save the config and the members to one safetensors file.

        Args:
            path: The file. Missing folders are made.
            only: The member or members to save. None saves all.

        Example:
            gan.save("generator.safetensors", only="generator")
        """
        state = self if only is None else Attributes(self, only=self._member_names(only))
        save(state, path, config=self.config)

    @classmethod
    def from_checkpoint(
        cls: type[Self],
        source: Source,
        *,
        part: str | None = None,
        config: Any = None,
        only: str | Iterable[str] | None = None,
        device: Any = "cpu",
    ) -> Self:
        """Build a bundle from its stored config, and load its members.

        Args:
            source: A file, or a checkpoint of a run, such as "runs/gan@best".
            part: Where the bundle is, if the checkpoint holds several.
            config: Settings that override the stored ones. Nested groups are merged. Secrets, and what OmegaConf took
                from the environment, are not stored, so give here any that `build` needs.
            only: The member or members to load. The others stay as `build` made them.
            device: Where the bundle is moved before it is loaded.

        Example:
            gan = Gan.from_checkpoint("gan.safetensors", only="generator", device="cuda")
        """

        def read(opened: Opened) -> Self:
            path, node = opened.part(part) if part else _find_bundle(opened)
            bundle = cls(_config_to_build_from(opened, node, config, cls)).to(device)
            names = None if only is None else bundle._member_names(only)
            restore = Restore(opened.contents, LOADING)
            with restore.plan.decoder.placing_on(device_of(bundle)):
                plan_bundle(restore, bundle, node, Context(path), names)
            restore.finish().carry_out()
            return bundle

        return read_source(target_of(source), read)

    def _member_names(self, only: str | Iterable[str]) -> list[str]:
        names = listed(only)
        members = self.members()
        unknown = [name for name in names if name not in members]
        if unknown:
            raise NotFoundError(f"{type(self).__name__} has no member {choices(unknown)}. It has: {choices(members)}.")
        return names


def _find_bundle(opened: Opened) -> tuple[KeyPath, Node]:
    """The outermost bundle in a checkpoint. If it has none, the whole checkpoint is taken for the bundle's state."""
    found = [(path, node) for path, node in walk(opened.tree) if isinstance(node, State) and node.config is not None]
    if not found:
        return (), opened.tree
    least_depth = min(len(path) for path, _ in found)
    outermost = [(path, node) for path, node in found if len(path) == least_depth]
    if len(outermost) > 1:
        names = ["/".join(path) for path, _ in outermost]
        raise CheckpointError(f"{opened.source} holds several bundles. Pass part=, one of {choices(names)}.")
    return outermost[0]


def _config_to_build_from(opened: Opened, node: Node, given: Any, cls: type) -> Config:
    """The bundle's stored config, or else the checkpoint's, with the given settings on top."""
    stored = node.config if isinstance(node, State) and node.config else opened.about_node("config")
    if stored is None and given is None:
        raise NotFoundError(f"{opened.source} holds no config to build a {cls.__name__} from. Pass config=.")
    overrides = Config(given)
    # A setting that is replaced is not decoded, so the user can override one whose class is no longer available.
    needed = [(name,) for name in fields(stored) if name not in overrides or isinstance(overrides[name], Config)]
    config = Config(LiveDecoder(opened.contents).load(narrowed(stored, needed)))
    _override(config, overrides)
    _warn_of_left_out_settings(config, opened.source)
    return config


def _override(config: Config, overrides: Config) -> None:
    """Groups of settings are merged, and any other setting is replaced."""
    for name, value in vars(overrides).items():
        if isinstance(value, Config) and isinstance(vars(config).get(name), Config):
            _override(config[name], value)
        else:
            config[name] = value


def _warn_of_left_out_settings(config: Config, source: str) -> None:
    """A config is stored without its secrets and its large arrays, which `build` may need."""
    search = graph.Search(lambda value: isinstance(value, (Config, dict, list, tuple)), ignored=graph.LEAVES - {str})
    names = [
        ".".join(map(str, path))
        for value, path, _ in graph.walk([config], search)
        if isinstance(value, str) and is_left_out(value)
    ]
    if names:
        warn(
            StateWarning(f"{source} does not hold the setting {choices(names)}. If build needs it, pass it in config=.")
        )


# Finding the members, and moving them to a device

_CONTAINERS = (dict, list, tuple, collections.deque, BundleBase, Attributes)
_ALWAYS_STATE = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)
_DATA_SOURCES = (DataLoader, Dataset, Sampler)


def _may_hold_state(value: Any) -> bool:
    """Whether to look inside an object. A live object looks after what it holds, and a data set's tensors are data."""
    if isinstance(value, _CONTAINERS):
        return True
    if isinstance(value, (torch.Tensor, *_DATA_SOURCES)) or kind_of(value):
        return False
    is_dataclass_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass_instance or has_settable_fields(value) or is_helper(value)


# Containers add no depth, so a value's depth is the number of helper objects around it.
_STATE_SEARCH = graph.Search(_may_hold_state, max_depth=3, transparent=_CONTAINERS, once=True)


def _state_holders(root: Any, bundle: BundleBase) -> Iterator[Any]:
    """The live objects and tensors in `root`, without following any reference back to the bundle that holds it.

    Inside a helper object only networks, optimizers and tensors count. Otherwise a simulated environment would become
    a member merely because it has a random generator.
    """
    for value, _, depth in graph.walk([root], _STATE_SEARCH, avoid=[bundle]):
        if isinstance(value, _ALWAYS_STATE) or (depth == 0 and kind_of(value)):
            yield value


def _holds_state(value: Any, bundle: BundleBase) -> bool:
    return next(_state_holders(value, bundle), None) is not None


def _move_to_device(bundle: BundleBase, device: Any) -> None:
    holders = list(_state_holders(bundle.members(), bundle))
    replacements = _move_modules([held for held in holders if isinstance(held, torch.nn.Module)], device)
    _TensorMover(device, replacements).move(bundle)
    for held in holders:
        if isinstance(held, torch.optim.Optimizer):
            _move_optimizer(held, replacements)


def _move_modules(modules: list[torch.nn.Module], device: Any) -> dict[int, Any]:
    """Returns the parameter that now stands for each old one, by the old one's id. Often they are the same object."""
    before = [parameter for module in modules for parameter in module.parameters()]
    after = [parameter for module in modules for parameter in module.to(device).parameters()]
    return {id(old): new for old, new in zip(before, after, strict=True)}


class _TensorMover:
    """Moves the tensors that containers and helper objects hold.

    This does not use `graph.walk`, because an object can be updated only after everything in it has been moved.
    """

    def __init__(self, device: Any, replacements: dict[int, Any]) -> None:
        self._device = device
        self._replacements = replacements
        """The object that replaces each moved tensor or rebuilt tuple, by the id of the original."""
        self._seen: dict[int, Any] = {}
        """The objects met so far, by id. Holding them keeps a new object from taking one of their ids."""

    def move(self, value: Any) -> Any:
        """Returns what should replace the value, which is the value itself unless it is a tensor or a tuple."""
        if type(value) in graph.LEAVES:
            return value
        if id(value) in self._replacements or id(value) in self._seen:
            return self._replacements.get(id(value), value)
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            self._replacements[id(value)] = _tensor_on(self._device, value)
        elif isinstance(value, BundleBase):
            self._move_contents(value, value.members())
        elif _may_hold_state(value):
            self._move_contents(value, dict(graph.contents(value)))
        return self._replacements.get(id(value), value)

    def _move_contents(self, owner: Any, before: dict[Any, Any]) -> None:
        after = {key: self.move(item) for key, item in before.items()}
        changed = {key: item for key, item in after.items() if item is not before[key]}
        if not changed:
            return
        if isinstance(owner, tuple):
            rebuild = getattr(owner, "_make", type(owner))  # Named tuples have `_make`.
            self._replacements[id(owner)] = rebuild(after.values())
            return
        for key, item in changed.items():
            if isinstance(owner, (dict, list, collections.deque)):
                owner[key] = item
            elif isinstance(owner, Attributes):
                set_attribute(owner.obj, key, item)
            else:
                set_attribute(owner, key, item)


def _tensor_on(device: Any, tensor: torch.Tensor) -> torch.Tensor:
    # Inside a module, torch moves a parameter in place where it can, so that references to it stay valid.
    carrier = torch.nn.Module()
    carrier.held = tensor if isinstance(tensor, torch.nn.Parameter) else torch.nn.Buffer(tensor.detach())
    moved = carrier.to(device).held
    assert isinstance(moved, torch.Tensor)
    if moved.device == tensor.device:
        return tensor
    return moved.requires_grad_(tensor.requires_grad)


def _move_optimizer(optimizer: torch.optim.Optimizer, replacements: dict[int, Any]) -> None:
    for group in optimizer.param_groups:
        step_is_on_device = group.get("capturable") or group.get("fused")
        for position, old in enumerate(group["params"]):
            new = replacements.get(id(old), old)
            group["params"][position] = new
            if old not in optimizer.state:
                continue
            state = optimizer.state.pop(old)
            optimizer.state[new] = state
            for name, value in state.items():
                if name != "step" or step_is_on_device:
                    state[name] = _TensorMover(new.device, {}).move(value)
