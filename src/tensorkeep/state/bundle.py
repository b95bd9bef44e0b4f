"""`Bundle`: several networks that belong together."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from tensorkeep.blocks.tree import State, fields, narrowed, walk
from tensorkeep.errors import CheckpointError, NotFoundError, choices, warn
from tensorkeep.sources.checkpoint import Source, target_of
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.resolve import read_source
from tensorkeep.state.attributes import Attributes, BundleBase, selected
from tensorkeep.state.containers import set_attribute
from tensorkeep.state.files import save
from tensorkeep.state.kinds import has_fields, is_helper, kind_of
from tensorkeep.state.plan import LiveDecoder, Plan
from tensorkeep.state.restore import Restore
from tensorkeep.storage.locations import Location
from tensorkeep.values.classes import attributes_of
from tensorkeep.values.config import Config
from tensorkeep.values.keys import listed
from tensorkeep.values.secrets import REDACTED

Self = TypeVar("Self", bound="Bundle")

_STATE = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)
_NO_STATE = (torch.Tensor, DataLoader, Dataset, Sampler)
_LEAVES = frozenset({type(None), bool, int, float, str, bytes})
_MOST_HELPERS = 3


class Bundle(BundleBase):
    """A base class for networks, optimizers and tensors that are built from one config and saved together.

        class Gan(tensorkeep.Bundle):
            def build(self, config):
                self.generator = nn.Linear(config.latent, 2)
                self.optimizer = torch.optim.Adam(self.generator.parameters())

        tensorkeep.save(Gan({"latent": 8}), "gan.safetensors")
        gan = Gan.from_checkpoint("gan.safetensors").eval()

    Its members are the attributes that are or hold modules, optimizers, tensors or other trackable objects, in
    containers or in helper objects. Plain numbers are not members: track `Attributes(bundle)` to keep those too.
    """

    def __init__(self, config: Any = None) -> None:
        self.config = Config(config)
        self.build(self.config)

    def build(self, config: Config) -> None:
        """Create the members, as attributes."""
        raise NotImplementedError(f"{type(self).__name__} needs a build(self, config) that creates its networks.")

    def members(self) -> dict[str, Any]:
        """Override this to leave one out."""
        candidates = _contents(self) or {}
        return {name: value for name, value in candidates.items() if any(True for _ in _held(value, {id(self)}))}

    def to(self: Self, device: Any) -> Self:
        """Move the modules, the tensors and the optimizers' state."""
        everything = list(_held(self.members(), {id(self)}))
        modules = [held for held in everything if isinstance(held, torch.nn.Module)]
        before = [parameter for module in modules for parameter in module.parameters()]
        after = [parameter for module in modules for parameter in module.to(device).parameters()]
        moved: dict[int, torch.Tensor] = dict(zip(map(id, before), after, strict=True))
        _move_tensors(self, device, moved, {})
        for optimizer in everything:
            if isinstance(optimizer, torch.optim.Optimizer):
                _move_optimizer(optimizer, moved)
        return self

    def train(self: Self, mode: bool = True) -> Self:
        for held in _held(self.members(), {id(self)}):
            if isinstance(held, torch.nn.Module):
                held.train(mode)
        return self

    def eval(self: Self) -> Self:
        return self.train(False)

    def save(self, path: Location, *, only: str | Iterable[str] | None = None) -> None:
        """Save the config, and all members or those named, to one file."""
        save(self if only is None else Attributes(self, only=self._named(only)), path, config=self.config)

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
        """Build from the stored config, with the settings of `config` on top, and load all members or those named."""

        def read(opened: Opened) -> Self:
            path, node = opened.part(part) if part else _find_bundle(opened)
            stored = node.config if isinstance(node, State) and node.config else opened.about_node("config")
            if stored is None and config is None:
                raise NotFoundError(f"{opened.source} holds no config to build a {cls.__name__} from. Pass config=.")
            overrides = Config(config)
            kept = narrowed(
                stored, [(name,) for name in fields(stored) if name not in overrides or _is_group(overrides[name])]
            )
            settings = _overridden(Config(LiveDecoder(opened.contents).load(kept)), overrides)
            _warn_of_gaps(settings, opened.source)
            bundle = cls(settings).to(device)
            restore = Restore(Plan(opened.contents, resuming=False))
            restore.bundle(bundle, node, path, None if only is None else bundle._named(only))
            restore.finish().carry_out()
            return bundle

        return read_source(target_of(source), read)

    def _named(self, only: str | Iterable[str]) -> list[str]:
        names = listed(only)
        if unknown := [name for name in names if name not in self.members()]:
            raise NotFoundError(
                f"{type(self).__name__} has no member {choices(unknown)}. It has: {choices(self.members())}."
            )
        return names


def _find_bundle(opened: Opened) -> tuple[tuple[str, ...], Any]:
    found = [(path, node) for path, node in walk(opened.tree) if isinstance(node, State) and node.config is not None]
    outermost = [(path, node) for path, node in found if len(path) == min(len(other) for other, _ in found)]
    if len(outermost) > 1:
        raise CheckpointError(
            f"{opened.source} holds several bundles. Pass part=, one of {choices('/'.join(p) for p, _ in outermost)}."
        )
    return outermost[0] if outermost else ((), opened.tree)


def _is_group(value: Any) -> bool:
    return isinstance(value, Config)


def _overridden(stored: Config, overrides: Config) -> Config:
    for name, value in vars(overrides).items():
        stored[name] = (
            _overridden(stored[name], value) if _is_group(value) and _is_group(vars(stored).get(name)) else value
        )
    return stored


def _warn_of_gaps(config: Config, source: str) -> None:
    """A config is stored without its secrets and its large arrays."""
    if gaps := list(_gaps(config, "")):
        message = f"{source} does not hold the setting {choices(gaps)}. If build needs it, pass it in config=."
        warn(message)


def _gaps(value: Any, name: str) -> Iterator[str]:
    if isinstance(value, str) and (REDACTED in value or value.startswith("<array of shape")):
        yield name
    elif isinstance(value, (Config, dict, list, tuple)):
        for key, item in (_contents(value) or {}).items():
            yield from _gaps(item, f"{name}.{key}" if name else key)


def _contents(value: Any) -> dict[Any, Any] | None:
    """What an object holds, if it is one to look into. A data set's tensors are no state."""
    if isinstance(value, Bundle):
        return {name: item for name, item in vars(value).items() if name != "config"}
    if isinstance(value, Attributes):
        return selected(value)
    if isinstance(value, dict):
        return value
    if isinstance(value, (list, tuple, collections.deque)):
        return dict(enumerate(value))
    if isinstance(value, _NO_STATE) or kind_of(value):
        return None
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return attributes_of(value) if is_record or has_fields(value) or is_helper(value) else None


def _held(value: Any, seen: set[int], helpers: int = 0) -> Iterator[Any]:
    """Inside helper objects only networks, optimizers and tensors count: an environment has a generator too."""
    if type(value) in _LEAVES or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, _STATE) or (not helpers and kind_of(value)):
        yield value
    helpers += not isinstance(value, (dict, list, tuple, collections.deque, Bundle, Attributes))
    for item in (_contents(value) or {}).values() if helpers <= _MOST_HELPERS else ():
        yield from _held(item, seen, helpers)


def _move_tensors(value: Any, device: Any, moved: dict[int, Any], seen: dict[int, Any]) -> Any:
    if isinstance(value, torch.Tensor):
        if id(value) not in moved:
            carrier = torch.nn.Module()  # moves a parameter as torch would, in place where it can
            carrier.held = value if isinstance(value, torch.nn.Parameter) else torch.nn.Buffer(value.detach())
            result: Any = carrier.to(device).held
            moved[id(value)] = value if result.device == value.device else result.requires_grad_(value.requires_grad)
            seen[id(value)] = value  # keeps its id from reuse
        return moved[id(value)]
    if type(value) in _LEAVES or id(value) in seen:
        return moved.get(id(value), value)
    seen[id(value)] = value
    before = (value.members() if isinstance(value, Bundle) else _contents(value)) or {}
    after = {key: _move_tensors(item, device, moved, seen) for key, item in before.items()}
    changed: dict[Any, Any] = {key: item for key, item in after.items() if item is not before[key]}
    if changed and isinstance(value, tuple):
        moved[id(value)] = getattr(value, "_make", type(value))(after.values())
        return moved[id(value)]
    for key, item in changed.items():
        if isinstance(value, (dict, list, collections.deque)):
            value[key] = item
        else:
            set_attribute(value.obj if isinstance(value, Attributes) else value, key, item)
    return value


def _move_optimizer(optimizer: torch.optim.Optimizer, moved: dict[int, torch.Tensor]) -> None:
    for group in optimizer.param_groups:
        counts_on_device = group.get("capturable") or group.get("fused")
        for position, old in enumerate(group["params"]):
            new = group["params"][position] = moved.get(id(old), old)
            if old in optimizer.state:
                state = optimizer.state[new] = optimizer.state.pop(old)
                for name, value in state.items():
                    if name != "step" or counts_on_device:
                        state[name] = _move_tensors(value, new.device, {}, {})
