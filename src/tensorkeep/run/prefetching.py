"""Tell the tracked loaders of resumes and where steps end, and warn of a prefetcher that one was not told about."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from tensorkeep.errors import UsageWarning, warn
from tensorkeep.loader.backlog import Backlog
from tensorkeep.loader.epochs import EpochStart
from tensorkeep.state import graph
from tensorkeep.state.kinds import generators
from tensorkeep.state.script import bookmark_schedules, schedulers_in
from tensorkeep.state.wrappers.attributes import Attributes, BundleBase
from tensorkeep.values.classes import is_plain_class

_STEPS_COMPARED = 4
_Held = TypeVar("_Held")


class _Step(NamedTuple):
    length: int
    """By how much the step's number went up."""
    batches: int


class LoaderWatch:
    def __init__(self) -> None:
        self._backlogs: dict[Backlog, str] | None = None
        """Each loader's backlog, with the loader's path. Searching the parts at every step would be too slow."""
        self._first_steps: dict[Backlog, list[_Step]] | None = None
        """For the loaders that were tracked at the Run's first step, until enough steps have been compared."""

    def forget_loaders(self) -> None:
        self._backlogs = None

    def before_save(self, parts: Mapping[str, Any], step: int, *, is_scored: bool) -> None:
        self._backlogs = backlogs_in(parts)
        for backlog in self._backlogs:
            backlog.reach(step, is_end=False, is_scored=is_scored)

    def before_end(self, parts: Mapping[str, Any], step: int, previous: int) -> None:
        """The save that the end of a step may make lies between this and `after_end`."""
        if self._backlogs is None:
            self._backlogs = backlogs_in(parts)
        if self._first_steps is None:
            self._first_steps = {backlog: [] for backlog in self._backlogs}
        for backlog, path in self._backlogs.items():
            backlog.reach(step, is_end=True)
            steps = self._first_steps.get(backlog)
            if steps is not None and len(steps) < _STEPS_COMPARED:
                # A whole pass before the first step, as for statistics, is no sign of a prefetcher.
                batches = backlog.taken if steps else backlog.taken_in_pass
                steps.append(_Step(step - previous, batches))
                _warn_of_surplus(path, steps, backlog.size)

    def after_end(self) -> None:
        for backlog in self._backlogs or ():
            backlog.end_step()


def prepare_repeated_epochs(parts: Mapping[str, Any]) -> None:
    """Call this after a resume. See `EpochStart`."""
    # A loader must not come to hold the parts. In a cycle, its workers would live on until a collection stalls on them.
    schedulers = schedulers_in(parts.values())

    def bookmark() -> Callable[[], None]:
        random_state, rewind_schedules = generators.global_state(), bookmark_schedules(schedulers)

        def go_back() -> None:
            rewind_schedules()
            generators.set_global_state(random_state)

        return go_back

    for start in _held_by_loaders(parts, EpochStart):
        start.bookmark = bookmark


def _warn_of_surplus(path: str, steps: list[_Step], prefetched: int) -> None:
    """A prefetcher fills its queue in the first step, which therefore takes more batches than the later ones."""
    first, *later = steps
    if len(steps) < _STEPS_COMPARED or first.length > min(step.length for step in later):
        return
    counts = [step.batches for step in later]
    usual = max(counts)  # A step at the end of an epoch may take fewer.
    surplus = first.batches - usual
    if usual and counts.count(usual) > 1 and surplus > prefetched:
        warn(
            UsageWarning(
                f"The first step took {first.batches} batches from {path}, and later steps take {usual}. If a "
                "prefetcher holds batches that are not trained on yet, every resume skips them. Pass "
                f"prefetched={surplus} to ResumableLoader."
            )
        )


def _may_hold_loaders(value: Any) -> bool:
    if isinstance(value, (dict, Attributes, BundleBase, *graph.COLLECTIONS)):
        return True
    if isinstance(value, (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, DataLoader, Dataset)):
        return False
    return is_plain_class(type(value))


_LOADER_SEARCH = graph.Search(_may_hold_loaders, max_depth=7, max_items=64, max_values=1000, once=True)


def backlogs_in(parts: Mapping[str, Any]) -> dict[Backlog, str]:
    return _held_by_loaders(parts, Backlog)


def _held_by_loaders(parts: Mapping[str, Any], cls: type[_Held]) -> dict[_Held, str]:
    """Each with the path of its loader."""
    return {
        value: "/".join(map(str, path[:-1]))
        for value, path, _ in graph.walk([dict(parts)], _LOADER_SEARCH)
        if isinstance(value, cls)
    }
