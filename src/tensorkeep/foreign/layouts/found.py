"""What a layout's reader finds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorkeep.catalog.metrics import checked_metrics
from tensorkeep.errors import CheckpointError
from tensorkeep.foreign.lazy import Composite, Lazy, loaded


class Piece(NamedTuple):
    """A file of a checkpoint."""

    part: str | None
    """None if its value is the whole checkpoint's, or a dict of parts."""
    read: Callable[[], Any]


@dataclass
class Found:
    place: str
    pieces: list[Piece]
    """An import needs the first, and can do without the others."""
    time: float
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    pin: str | None = None
    config: Callable[[], Any] = lambda: None
    provenance: Any = None
    log: dict[int, dict[str, float]] = field(default_factory=dict)
    """By step: the curves up to here, where each checkpoint has its own."""

    def value(self, problems: list[str] | None = None) -> Any:
        """With `problems`, a further piece that cannot be read is noted there and left out."""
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
    checkpoints: list[Found] = field(default_factory=list)
    """Oldest first."""
    curves: dict[str, dict[int, float]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """Damage, and what else could not be read."""
    ignored: list[str] = field(default_factory=list)
    """Files that are no part of the layout."""

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.curves.setdefault(name, {})[step] = value

    def metrics_at(self, step: int) -> dict[str, float]:
        return {name: values[step] for name, values in self.curves.items() if step in values}

    def attempt(self, read: Callable[[], Any]) -> Any:
        try:
            return read()
        except CheckpointError as error:
            self.problems.append(str(error))
            return None


def is_state_dict(value: Any) -> bool:
    tensors = sum(isinstance(item, (Lazy, Composite)) for item in value.values()) if isinstance(value, dict) else 0
    return tensors > 0 and 2 * tensors > len(value)


def numbers_in(values: Any, place: str) -> dict[str, float]:
    """The entries that are one number each, also as a tensor."""
    numbers: dict[str, float] = {}
    for name, value in values.items() if isinstance(values, dict) else ():
        if not isinstance(value, Lazy) or len(value.data) <= 8:
            try:
                numbers |= checked_metrics({str(name): loaded(value, place)})
            except TypeError:
                continue
    return numbers
