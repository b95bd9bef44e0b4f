"""The reserved part for what a framework's own objects hold, by holder and name. Each rank has its own."""

from typing import Any

import torch

from tensorkeep.format.record import HELD_PART
from tensorkeep.format.tree import fields
from tensorkeep.resuming.choice import open_for_rank
from tensorkeep.sources.checkpoint import Checkpoint
from tensorkeep.sources.stored import InRun
from tensorkeep.state.capture import rehearse
from tensorkeep.state.kinds.kind import libraries
from tensorkeep.state.restore.plan import LOADING
from tensorkeep.state.restore.walk import Context, Restore
from tensorkeep.team.team import Team
from tensorkeep.tensors.fingerprints import local_sum, samples


class HeldPart:
    """As this rank saved it, or else as rank 0 did."""

    def __init__(self, checkpoint: Checkpoint, team: Team) -> None:
        opened = checkpoint._opened
        assert isinstance(opened, InRun)
        self._opened = open_for_rank(opened.storage, opened.entry, team)
        self._nodes = {holder: fields(node) for holder, node in fields(self._opened.reserved(HELD_PART)).items()}

    def names(self, holder: str) -> list[str]:
        return list(self._nodes.get(holder, ()))

    def restored(self, holder: str, name: str, live: Any = None) -> Any:
        """What should take the place of `live`, which is `live` itself if it could be filled."""
        restore, target = Restore(self._opened.contents, LOADING), storable(live)
        value = restore.value(target, self._nodes[holder][name], Context((HELD_PART, holder, name)))
        restore.finish().carry_out()
        return live if value is target else value


def storable(value: Any) -> Any:
    """A network as one that has its true weights, where a library keeps those elsewhere. Any other value as it is."""
    for library in libraries():
        value = library.target_of_load(value)
    return value


def obstacles_to_storing(value: Any) -> list[str]:
    rehearsal = rehearse(value)
    return [*rehearsal.refusals, *rehearsal.stand_ins]


def mark_of(weights: torch.Tensor | torch.nn.Module) -> object:
    """It changes when this rank's values do, even through `.data`. A network is too large to read, and is sampled."""
    if isinstance(weights, torch.Tensor):
        return weights.shape, local_sum(weights)
    return samples(storable(weights).state_dict())
