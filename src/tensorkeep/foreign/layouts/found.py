"""What a layout's reader finds."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tensorkeep.catalog.metrics import checked_metrics
from tensorkeep.errors import CheckpointError
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.lazy import Composite, Lazy, loaded

_T = TypeVar("_T")


class Piece(NamedTuple):
    """One file of a checkpoint."""

    part: str | None
    """The part that the file holds. It is None if the file holds the whole checkpoint, or a dict of several parts."""
    read: Callable[[], Any]

    @classmethod
    def of_file(cls, part: str | None, folder: Folder, name: str) -> "Piece":
        return cls(part, functools.partial(folder.read, name))

    @classmethod
    def of_value(cls, part: str | None, value: Any) -> "Piece":
        """Make a piece from a file that has been read already."""
        return cls(part, lambda: value)


@dataclass
class Found:
    """One checkpoint in another tool's file or folder."""

    place: str
    pieces: list[Piece]
    """An import needs the first piece, and can do without the others."""
    time: float
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    pin: str | None = None
    config: Callable[[], Any] = lambda: None
    provenance: Any = None
    log: dict[int, dict[str, float]] = field(default_factory=dict)
    """The values logged up to this checkpoint, by step. Only layouts that store them in each checkpoint fill it."""

    def value(self, problems: list[str] | None = None) -> Any:
        """Read the pieces and put them together.

        If `problems` is given, any unreadable piece but the first is noted there and left out.
        """
        if len(self.pieces) == 1 and self.pieces[0].part is None:
            return self.pieces[0].read()
        parts: dict[str, Any] = {}
        for piece in self.pieces:
            try:
                parts.update({piece.part: piece.read()} if piece.part else piece.read())
            except CheckpointError as error:
                if problems is None or piece is self.pieces[0]:
                    raise
                problems.append(str(error))
        return parts


@dataclass
class Layout:
    """Everything that was found in another tool's file or folder."""

    checkpoints: list[Found] = field(default_factory=list)
    """The oldest comes first."""
    curves: dict[str, dict[int, float]] = field(default_factory=dict)
    """For each metric, its value at each step."""
    problems: list[str] = field(default_factory=list)
    """A message for each thing that is damaged or could not be read."""
    ignored: list[str] = field(default_factory=list)
    """Files that are no part of the layout."""

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.curves.setdefault(name, {})[step] = value

    def metrics_at(self, step: int) -> dict[str, float]:
        return {name: values[step] for name, values in self.curves.items() if step in values}

    def attempt(self, read: Callable[..., _T], *arguments: Any) -> _T | None:
        """Call `read`. If it fails, note the problem and return None."""
        try:
            return read(*arguments)
        except CheckpointError as error:
            self.problems.append(str(error))
            return None


def is_state_dict(value: Any) -> bool:
    """A dict counts as a state dict if more than half of its values are tensors."""
    if not isinstance(value, dict):
        return False
    tensors = sum(isinstance(item, (Lazy, Composite)) for item in value.values())
    return 2 * tensors > len(value)


def numbers_in(values: Any, place: str) -> dict[str, float]:
    """Return the entries of a dict that are single numbers."""
    if not isinstance(values, dict):
        return {}
    numbers: dict[str, float] = {}
    for name, value in values.items():
        numbers |= _as_metric(str(name), value, place)
    return numbers


def as_number(name: str, value: Any, place: str) -> float | None:
    """Return the value if it is a single number, which may be held in a tensor. `name` is for messages."""
    return _as_metric(name, value, place).get(name)


def _as_metric(name: str, value: Any, place: str) -> dict[str, float]:
    if isinstance(value, Lazy) and len(value.data) > 8:  # It is too large to be one number, so it is not read.
        return {}
    try:
        return checked_metrics({name: loaded(value, place)})
    except TypeError:
        return {}
