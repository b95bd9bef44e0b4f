"""`Bundle`: several networks that belong together."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from tensorkeep.errors import CheckpointError, NotFoundError, StateWarning, choices, warn
from tensorkeep.format.tree import Node, Path, State, fields, narrowed, walk
from tensorkeep.sources.checkpoint import Source, target_of
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.resolve import read_source
from tensorkeep.state import graph
from tensorkeep.state.attributes import Attributes, BundleBase
from tensorkeep.state.files import save
from tensorkeep.state.live_decoder import LiveDecoder
from tensorkeep.state.members import holds_state, move_to_device, state_holders
from tensorkeep.state.placement import device_of
from tensorkeep.state.plan import Plan
from tensorkeep.state.restore import Restore
from tensorkeep.storage.locations import Location
from tensorkeep.values.config import Config
from tensorkeep.values.keys import listed
from tensorkeep.values.settings import is_left_out

Self = TypeVar("Self", bound="Bundle")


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
        return {name: value for name, value in graph.contents(self) if holds_state(value, self)}

    def to(self: Self, device: Any) -> Self:
        """Move the modules, the tensors and the optimizers' state."""
        move_to_device(self, device)
        return self

    def train(self: Self, mode: bool = True) -> Self:
        for held in state_holders(self.members(), self):
            if isinstance(held, torch.nn.Module):
                held.train(mode)
        return self

    def eval(self: Self) -> Self:
        return self.train(False)

    def save(self, path: Location, *, only: str | Iterable[str] | None = None) -> None:
        """Save the config, and all members or those named, to one file."""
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
        """Build from the stored config, with the settings of `config` on top, and load all members or those named."""

        def read(opened: Opened) -> Self:
            path, node = opened.part(part) if part else _find_bundle(opened)
            bundle = cls(_config_to_build_from(opened, node, config, cls)).to(device)
            names = None if only is None else bundle._member_names(only)
            restore = Restore(Plan(opened.contents, resuming=False))
            with restore.plan.decoder.placing_on(device_of(bundle)):
                restore.attributes.bundle(bundle, node, path, names)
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


def _find_bundle(opened: Opened) -> tuple[Path, Node]:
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
