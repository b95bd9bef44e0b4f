"""`Bundle`: several networks that belong together."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from tensorkeep.errors import CheckpointError, NotFoundError, StateWarning, warn
from tensorkeep.format.tree import KeyPath, Node, State, fields, narrowed, walk
from tensorkeep.messages import choices
from tensorkeep.sources.checkpoint import Source, target_of
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.removal import read_source
from tensorkeep.state import graph
from tensorkeep.state.attributes import Attributes, BundleBase
from tensorkeep.state.files import save
from tensorkeep.state.live_decoder import LiveDecoder
from tensorkeep.state.members import holds_state, move_to_device, state_holders
from tensorkeep.state.placement import device_of
from tensorkeep.state.plan import Plan
from tensorkeep.state.restore import Restore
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
        return {name: value for name, value in graph.contents(self) if holds_state(value, self)}

    def to(self: Self, device: Any) -> Self:
        """Move the modules, the tensors and the optimizers' state to a device. Returns the bundle.

        Args:
            device: A `torch.device`, or its name.

        Example:
            gan = Gan({"latent": 8}).to("cuda")
        """
        move_to_device(self, device)
        return self

    def train(self: Self, mode: bool = True) -> Self:
        """Set the mode of every module in the bundle. Returns the bundle.

        Args:
            mode: True for training, and False for evaluation.

        Example:
            gan.train()
        """
        for held in state_holders(self.members(), self):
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
