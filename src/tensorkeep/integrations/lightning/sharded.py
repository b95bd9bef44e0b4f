"""Take the state of sharded modules and optimizers, and put it back, with each rank touching only its own shards."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

from tensorkeep import Checkpoint, load_into

Live = torch.nn.Module | torch.optim.Optimizer


class InPlace:
    """An object whose tensors are plain or `DTensor`s, as under FSDP2 and tensor parallelism."""

    def __init__(self, live: Live, *, strict: bool) -> None:
        self._live, self._strict = live, strict

    def state(self) -> dict[str, Any]:
        """Collective."""
        return self._live.state_dict()

    def begin_restore(self) -> None:
        """Collective."""

    def read(self, checkpoint: Checkpoint, part: str | None) -> None:
        """This needs no other rank, so one that meets damage leaves none waiting."""
        is_lenient = isinstance(self._live, torch.nn.Module) and not self._strict
        load_into(self._live, checkpoint, part=part, strict=not is_lenient)

    def finish_restore(self) -> None:
        """Collective."""


class UnderFsdp1(InPlace):
    """FSDP1 flattens parameters, and gives their shards only through state dicts that all ranks make together."""

    def __init__(self, live: Live, model: torch.nn.Module, *, strict: bool) -> None:
        super().__init__(live, strict=strict)
        self._model = model
        self._filled: dict[str, Any] = {}

    def state(self) -> dict[str, Any]:
        with self._sharded():
            if isinstance(self._live, torch.optim.Optimizer):
                return FullyShardedDataParallel.optim_state_dict(self._model, self._live)
            return self._live.state_dict()

    def begin_restore(self) -> None:
        if isinstance(self._live, torch.optim.Optimizer):  # A new one has no state to fill, and this gives it some.
            self._filled = get_optimizer_state_dict(self._model, self._live)
        else:
            self._filled = dict(self.state())

    def read(self, checkpoint: Checkpoint, part: str | None) -> None:
        load_into(self._filled, checkpoint, part=part)

    def finish_restore(self) -> None:
        live = self._live
        with self._sharded():
            if isinstance(live, torch.optim.Optimizer):
                live.load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(self._model, live, self._filled))
            else:
                live.load_state_dict(self._filled, strict=self._strict)

    def _sharded(self) -> contextlib.AbstractContextManager[Any]:
        return FullyShardedDataParallel.state_dict_type(self._model, StateDictType.SHARDED_STATE_DICT)


def shards_of(live: Live, models: Iterable[torch.nn.Module], *, strict: bool = True) -> InPlace:
    """An optimizer's module must be among `models`."""
    if isinstance(live, torch.nn.Module):
        owners = [live]
    else:
        optimized = {parameter for group in live.param_groups for parameter in group["params"]}
        owners = [model for model in models if not optimized.isdisjoint(model.parameters())]
    for owner in owners:
        if any(isinstance(module, FullyShardedDataParallel) for module in owner.modules()):
            return UnderFsdp1(live, owner, strict=strict)
    return InPlace(live, strict=strict)
