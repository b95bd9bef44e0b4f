"""Where a loader is."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch


@dataclass
class Position:
    seed: int
    epoch: int = 0
    batches: int = 0
    """Handed to the training in this epoch; what workers have fetched ahead does not count."""
    detail: dict[str, Any] = field(default_factory=dict)
    """What this kind of pass needs to go on. It is empty until the epoch begins."""


class Passes(Protocol):
    def remaining(self, position: Position) -> Generator[Any, None, None]:
        """The rest of the epoch. Keeps `position.detail` up to date with each batch that it yields."""

    def detail(self, position: Position) -> dict[str, Any]:
        """What to save."""

    def adopt(self, position: Position) -> None:
        """Take up a saved position, adapting it if the loader has changed."""


def rank() -> int:
    return (
        torch.distributed.get_rank() if torch.distributed.is_available() and torch.distributed.is_initialized() else 0
    )


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
