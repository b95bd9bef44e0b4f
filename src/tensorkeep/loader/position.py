"""A loader's position in its data, and what each way of making passes must provide."""

import inspect
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch


@dataclass
class Position:
    seed: int
    epoch: int = 0
    batches: int = 0
    """How many batches have been taken in this epoch. Those that workers have fetched ahead do not count."""
    detail: dict[str, Any] = field(default_factory=dict)
    """Whatever else this kind of pass needs in order to continue. It is empty until the epoch begins."""


class Passes(Protocol):
    def remaining(self, position: Position) -> Generator[Any, None, None]:
        """Yield the rest of the epoch, and keep `position.detail` up to date with each batch."""

    def detail(self, position: Position) -> dict[str, Any]:
        """The detail to save with this position."""

    def adopt(self, position: Position) -> None:
        """Take up a saved position, adapting it if the loader has changed."""


def anew_if_empty(batches: Iterator[Any], begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """Data that goes on from its state at the end of the last epoch may only finish that one, and give no batch."""
    for first in batches:
        yield first
        yield from batches
        return
    yield from begin()


def rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return 0


def rank_count() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    return 1


def is_stateful(value: object) -> bool:
    """False if `state_dict` needs arguments. litdata's and Mosaic's data sets want counts that their loaders keep."""
    if not hasattr(value, "state_dict") or not hasattr(value, "load_state_dict"):
        return False
    try:
        inspect.signature(value.state_dict).bind()
    except TypeError:
        return False
    except ValueError:  # A compiled method may have no signature.
        pass
    return True
