"""Find where each tensor of a run began to grow, or stopped being finite."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorkeep.blocks.contents import Progress
from tensorkeep.blocks.reader import BlockContents
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.lost import record_damage
from tensorkeep.catalog.select import current_line
from tensorkeep.catalog.stored import source_name
from tensorkeep.errors import DamagedError, NotFoundError
from tensorkeep.format.notes import Entry
from tensorkeep.format.optimizer_state import taken_apart
from tensorkeep.format.record import Record
from tensorkeep.format.seal import digest
from tensorkeep.format.tree import Array, KeyPath, Node, Row, arrays, is_optimizer, walk
from tensorkeep.sources.parts import require_part
from tensorkeep.sources.removal import GoneError, read_unless_gone
from tensorkeep.sources.stored import InRun
from tensorkeep.tools.statistics import Magnitude, can_be_nan, magnitude_of, named_arrays


class _Limits(NamedTuple):
    """Multiples of a tensor's ordinary size. Growth counts once it reaches `certain`, and is dated from `onset`."""

    onset: float
    certain: float


_WEIGHT_LIMITS = _Limits(onset=1.5, certain=5)
_OPTIMIZER_LIMITS = _Limits(onset=30, certain=300)
"""Moments follow the gradients, or their squares, and those swing widely in a sound training."""


@dataclass(frozen=True)
class Point:
    """A tensor in one checkpoint. The norm is that of its finite values."""

    number: int
    step: int
    norm: float
    nan: int
    infinite: int


@dataclass(frozen=True)
class Onset:
    tensor: str
    parameter: str | None
    """The parameter whose optimizer state this is, if that is known."""
    is_optimizer_state: bool
    step: int
    """The earlier of the steps of `grew` and `not_finite`."""
    before: Point | None
    """The last checkpoint in which it was seen to be ordinary."""
    grew: Point | None
    not_finite: Point | None
    peak: float
    """Its largest norm."""


@dataclass(frozen=True)
class Line:
    """Checkpoints that descend from each other."""

    numbers: list[int]
    steps: list[int]
    left_behind: bool
    tensors: list[Onset]
    """The earliest first."""
    first: list[str]
    """The layers that may have gone first. There are several if the checkpoints are too sparse to tell."""
    never_finite: list[str]
    """Masks and the like, which do not count."""
    unhealthy: list[int]
    """The numbers of the checkpoints that were marked so when they were saved."""


@dataclass
class Divergence:
    run: str
    lines: list[Line] = field(default_factory=list)
    damaged: dict[str, str] = field(default_factory=dict)
    """The cause for each checkpoint that could not be read in full."""
    removed: list[str] = field(default_factory=list)
    """The checkpoints that went while they were being read."""


class _Tensor(NamedTuple):
    """What a tensor is. One that changes its shape begins anew."""

    name: str
    shape: tuple[int, ...]
    peers: KeyPath
    """Shared by tensors of a comparable size: those of a part, or one sort of an optimizer's state."""
    is_optimizer_state: bool
    parameter: str | None

    @property
    def root_count(self) -> float:
        return math.sqrt(math.prod(self.shape))


def find_divergence(catalog: Catalog, progress: Progress, part: str | None = None) -> Divergence:
    """`progress` is told of each checkpoint of `lines_of` the run."""
    storage, lines = catalog.storage, lines_of(catalog.entries())
    found = Divergence(storage.location)
    found.damaged = {source_name(storage, number): cause for number, cause in record_damage(catalog).items()}
    reader = _Reader(found, part)
    points = {}
    # The oldest comes first, since a live job will remove it first.
    for entry in sorted({entry for line in lines for entry in line}, key=lambda entry: entry.order):
        points[entry] = reader.read(InRun(storage, entry))
        progress(1)
    if reader.missing_part and not reader.has_found_part:
        raise reader.missing_part
    for line in lines:
        if read := {entry: points[entry] for entry in line if points[entry]}:
            found.lines.append(_judge_line(read, left_behind=line is not lines[-1]))
    return found


def lines_of(entries: Sequence[Entry]) -> list[list[Entry]]:
    """The current line, last, and each line that was left behind with an unhealthy checkpoint."""
    current = set(current_line(entries))
    lines: list[list[Entry]] = []
    for end in reversed(entries):
        if (end in current or not end.record.finite) and not any(end in line for line in lines):
            lines.append([entry for entry in entries if end.record.descends_from(entry.record)])
    return lines[::-1]


# Reading


class _Reader:
    """Measures the tensors of checkpoints, the same bytes only once, and notes in `found` what it cannot read."""

    def __init__(self, found: Divergence, part: str | None) -> None:
        self._found, self._part = found, part
        self._known: dict[Hashable, Magnitude | None] = {}
        self.has_found_part = False
        self.missing_part: NotFoundError | None = None

    def read(self, opened: InRun) -> dict[_Tensor, Point]:
        points: dict[_Tensor, Point] = {}
        try:
            read_unless_gone(opened, functools.partial(self._read_into, points))
        except GoneError:
            self._found.removed.append(opened.source)
        except DamagedError as error:
            self._found.damaged[opened.source] = str(error)
        return points

    def _read_into(self, points: dict[_Tensor, Point], opened: InRun) -> None:
        """Damage is raised at the end, so that it costs only the tensors that it has hit."""
        identify = functools.cache(functools.partial(_identity, opened.contents))
        damage = None
        for tensor, array in _tensors_in(opened, self._wanted(opened)).items():
            try:
                key = (identify(array.stack), array.at) if isinstance(array, Row) else identify(array)
                if key not in self._known:
                    self._known[key] = magnitude_of(opened.contents, array)
            except DamagedError as error:
                if not damage and opened.is_gone():
                    raise
                damage = damage or error
                continue
            if magnitude := self._known[key]:
                points[tensor] = Point(opened.entry.number, opened.entry.record.step, *magnitude)
        if damage:
            raise damage

    def _wanted(self, opened: InRun) -> Node:
        if not self._part:
            return opened.tree
        tree = opened.tree_to(self._part)
        try:
            wanted = require_part(tree, self._part, opened.source).tree
        except NotFoundError as error:  # Thinning may have taken it from this checkpoint alone.
            self.missing_part = error
            return None
        self.has_found_part = True
        return wanted


def _identity(contents: BlockContents, array: Array) -> Hashable:
    """Equal for arrays with the same blocks, also if they are sharded."""
    index = contents.index
    shards = index.shards(array)
    hashes = b"".join(block.hash for shard in shards for block in index.shard_blocks(array, shard))
    return array.dtype, array.shape, digest(repr([(shard.box, shard.start) for shard in shards]).encode() + hashes)


def _tensors_in(opened: InRun, wanted: Node) -> dict[_Tensor, Array]:
    """Those that can diverge. Tied ones go by their first name."""
    optimizers = {path: node for path, node in walk(opened.tree) if is_optimizer(node)}
    parameters = {
        array: parameter.description[0]
        for state in filter(None, map(taken_apart, optimizers.values()))
        for parameter in state.parameters.values()
        for array in arrays(parameter.state)
    }
    tree = opened.unpacked(wanted)
    paths, ties, tensors = arrays(tree), set(), {}
    for name, array in named_arrays(tree).items():
        if not can_be_nan(array) or (array.tie or array) in ties:
            continue
        ties.add(array.tie or array)
        path = paths[array]
        optimizer = next((start for start in optimizers if path[: len(start)] == start), None)
        peers = path[:1] if optimizer is None else (*optimizer, path[-1])
        tensors[_Tensor(name, array.shape, peers, optimizer is not None, parameters.get(array))] = array
    return tensors


# Judging


def _judge_line(checkpoints: dict[Entry, dict[_Tensor, Point]], *, left_behind: bool) -> Line:
    courses: dict[_Tensor, list[Point]] = defaultdict(list)
    for points in checkpoints.values():
        for tensor, point in points.items():
            courses[tensor].append(point)
    records = {entry.number: entry.record for entry in checkpoints}
    usual = _usual_sizes(courses)
    onsets, never_finite = [], []
    for tensor, course in courses.items():
        floors = [usual.get((tensor.peers, point.number), 0.0) * tensor.root_count for point in course]
        onset = _onset(tensor, course, floors, records[course[0].number])
        if onset:
            onsets.append(onset)
        elif all(point.nan or point.infinite for point in course):
            never_finite.append(tensor.name)
    onsets.sort(key=_rank)
    return Line(
        numbers=[entry.number for entry in checkpoints],
        steps=[entry.record.step for entry in checkpoints],
        left_behind=left_behind,
        tensors=onsets,
        first=_first_layers(onsets),
        never_finite=never_finite,
        unhealthy=[number for number, record in records.items() if not record.finite],
    )


def _usual_sizes(courses: dict[_Tensor, list[Point]]) -> dict[tuple[KeyPath, int], float]:
    """For each group of peers and each checkpoint, the root mean square up to which a tensor is only catching up.

    Among weights it is that of a fairly large matrix that trains, since many begin at zero. Among moments it is the
    largest, since behind a layer that begins at zero all gradients do.
    """
    sizes = defaultdict(list)
    for tensor, course in courses.items():
        if len(tensor.shape) > 1 and len({point.norm for point in course}) > 1:
            for point in course:
                sizes[tensor.peers, point.number, tensor.is_optimizer_state].append(point.norm / tensor.root_count)
    return {
        (peers, number): max(values) if are_moments else sorted(values)[len(values) * 2 // 3]
        for (peers, number, are_moments), values in sizes.items()
    }


def _onset(tensor: _Tensor, course: list[Point], floors: list[float], first_record: Record) -> Onset | None:
    broke = 0 if _arrived_broken(tensor.name, course[0], first_record) else _where_not_finite(course)
    limits = _OPTIMIZER_LIMITS if tensor.is_optimizer_state else _WEIGHT_LIMITS
    grew = _where_growth_began(_excesses(course[:broke], floors), limits, ends_badly=broke is not None)
    began = broke if grew is None else grew
    if began is None:
        return None
    return Onset(
        tensor=tensor.name,
        parameter=tensor.parameter,
        is_optimizer_state=tensor.is_optimizer_state,
        step=course[began].step,
        before=course[began - 1] if began else None,
        grew=None if grew is None else course[grew],
        not_finite=None if broke is None else course[broke],
        peak=max(point.norm for point in course),
    )


def _arrived_broken(name: str, point: Point, record: Record) -> bool:
    """Whether values that are not finite in the first checkpoint that has the tensor are a fault, and not a mask."""
    if record.finite or not (point.nan or point.infinite):
        return False
    if record.unhealthy and name in record.unhealthy.names:
        return True
    return point.nan > 0 and name not in (record.non_finite_from_start or ())


def _where_not_finite(course: list[Point]) -> int | None:
    for position in range(1, len(course)):
        before, point = course[position - 1], course[position]
        if (point.nan and not before.nan) or (point.infinite and not (before.infinite or before.nan)):
            return position
    return None


def _excesses(course: list[Point], floors: list[float]) -> list[float]:
    """Each norm over the most that ordinary growth could have made of the earlier ones.

    It is ordinary to return to an earlier size, to catch up with one's peers (`floors`), and to grow in proportion to
    the steps since the tensor was zero, as a counter, a sum or a bias does.
    """
    excesses = []
    born, peak, pace = 0, 0.0, math.inf
    for point, floor in zip(course, floors, strict=False):
        excesses.append(point.norm / (pace * max(point.step - born, 1)))
        if not (peak or point.norm):
            born, pace = point.step, math.inf
        peak = max(peak, point.norm)
        if size := max(peak, floor):
            pace = min(pace, size / (point.step - born)) if point.step > born else math.inf
    return excesses


def _where_growth_began(excesses: list[float], limits: _Limits, *, ends_badly: bool) -> int | None:
    """The start of the first stretch of growth that gets far, or that leads up to values which are not finite."""
    began = None
    for position, excess in enumerate(excesses):
        if excess < limits.onset:
            began = None
        elif began is None:
            began = position
        if excess >= limits.certain:
            return began
    return began if ends_badly else None


def _rank(onset: Onset) -> tuple[int, bool, float]:
    """Within one checkpoint, weights come before optimizer state, and what has gone furthest comes first."""
    before = onset.before.norm if onset.before else 0.0
    factor = onset.grew.norm / before if onset.grew and before else math.inf
    return onset.step, onset.is_optimizer_state, -factor


def _first_layers(onsets: list[Onset]) -> list[str]:
    """The layers that went wrong by the earliest bad checkpoint, or that were not seen there and may have."""

    def may_be_first(onset: Onset) -> bool:
        earliest = onsets[0]
        if not onset.is_optimizer_state:
            return onset.step == earliest.step or onset.before is None or onset.before.step < earliest.step
        # One weight that grows raises the gradients of all, so moments that grow with it say nothing.
        return onset.step == earliest.step and (earliest.is_optimizer_state or onset.grew is None)

    return list(dict.fromkeys(_layer(onset.parameter or onset.tensor) for onset in onsets if may_be_first(onset)))


def _layer(name: str) -> str:
    part, slash, key = name.rpartition("/")
    return part + slash + (key.rpartition(".")[0] or key)
