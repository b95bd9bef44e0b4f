"""Find the runs of a sweep, read each so that one failure does not stop the rest, and find their best checkpoint."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from tensorkeep.blocks.parallel import IO_THREADS, in_parallel
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.lost import find_losses
from tensorkeep.catalog.select import parse_best, ranked, require_all_scores
from tensorkeep.errors import CheckpointError, DamagedError, NotFoundError
from tensorkeep.format.activity import JOB_FOLDER
from tensorkeep.format.names import DATA, DATA_NAME, FOLDERS, NOTE_NAME, NOTES, POSSIBLE_SUFFIXES, RECORD_NAME, RECORDS
from tensorkeep.format.pointer import RUN_NAME
from tensorkeep.format.tree import fields
from tensorkeep.messages import bullet_lines, choices
from tensorkeep.sources.nearest import with_nearest_paths
from tensorkeep.sources.runs import open_run, read_catalog, run_locations
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.interface import Storage
from tensorkeep.storage.locations import open_storage, stat_of

Result = TypeVar("Result")

_MAX_DEPTH = 8
_TRAINERS_BEST = "best_step:max"
"""What the Transformers integration stores as `best`. It finds a run's best checkpoint, but ranks no others."""
_NAMES_IN_A_RUN = {RECORDS: RECORD_NAME, NOTES: NOTE_NAME, DATA: DATA_NAME}
_FILE_SUFFIXES = (*POSSIBLE_SUFFIXES, ".distcp", ".json", ".jsonl", ".txt", ".log", ".parquet", ".tar", ".jpg", ".png")


@dataclass(frozen=True)
class Problem:
    run: str
    cause: str

    def __str__(self) -> str:
        return f"{self.run}: {self.cause}"


@dataclass
class FoundRuns:
    runs: dict[str, str] = field(default_factory=dict)
    """The folder of each run, by the name that it is shown under."""
    problems: list[Problem] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """The locations that were named, and hold no run."""

    def run_at(self, location: str) -> str | None:
        """The folder of the run that the location itself stands for, if that is one of these."""
        return next((folder for folder in run_locations(location) if folder in self.runs.values()), None)


class _Visit(NamedTuple):
    is_run: bool
    subfolders: list[str]
    problem: Problem | None = None


def find_runs(location: str) -> FoundRuns:
    """The runs at or below a location. Each level of folders is listed at once, for the sake of object stores."""
    stat = stat_of(location)
    if stat is None or not stat.is_folder:
        return FoundRuns()
    folders, problems, level = [], [], [location]
    for _ in range(_MAX_DEPTH + 1):
        visits = in_parallel(_visit, level, _threads(level))
        folders += [folder for folder, visit in zip(level, visits, strict=True) if visit.is_run]
        problems += [visit.problem for visit in visits if visit.problem]
        level = [subfolder for visit in visits for subfolder in visit.subfolders]
    # A link such as `latest` gives way to the name of the run that it leads to.
    links_last = sorted(folders, key=lambda folder: os.path.islink(_shown_name(folder, folders)))
    distinct = _distinct(links_last)
    return FoundRuns(
        {_shown_name(folder, folders): folder for folder in sorted(distinct, key=_natural_order)}, problems
    )


def runs_in(location: str) -> FoundRuns:
    """The runs that a location stands for, which must exist. A run stands for itself, without those inside it."""
    found = find_runs(location)
    if folder := found.run_at(location):
        return FoundRuns({location: folder})
    if not found.runs and not stat_of(location):
        _require_run(location)
    return found


def gather_runs(locations: Sequence[str]) -> FoundRuns:
    """The runs that the user's arguments stand for. A shell's `*` also names other things, which are passed over."""
    names: dict[str, str] = {}
    problems, without_runs = [], []
    for location in locations:
        found = runs_in(location)
        if not found.runs and not found.problems:
            without_runs.append(location)
        names |= {folder: name for name, folder in found.runs.items()}
        problems += found.problems
    if not names and not problems:
        _require_run(locations[0])
    return FoundRuns({names[folder]: folder for folder in _distinct(list(names))}, problems, without_runs)


def read_runs(found: FoundRuns, read: Callable[[str, Catalog], Result]) -> tuple[list[Result], list[Problem]]:
    """Call `read` with the name and the catalog of each run. Returns its results, and all that went wrong."""

    def attempt(name: str) -> tuple[list[Result], list[str]]:
        try:
            catalog = read_catalog(open_storage(found.runs[name]))
            damage = [f"#{number} is damaged: {cause}" for number, cause in find_losses(catalog).causes().items()]
            return [_read_beside_prunes(catalog, partial(read, name))], damage
        except (CheckpointError, OSError) as error:
            return [], [str(error)]

    names = list(found.runs)
    results, problems = [], list(found.problems)
    for name, (result, causes) in zip(names, in_parallel(attempt, names, _threads(names)), strict=True):
        results += result
        problems += [Problem(name, cause) for cause in causes]
    return results, problems


def _read_beside_prunes(catalog: Catalog, read: Callable[[Catalog], Result]) -> Result:
    """A checkpoint that is removed while it is read looks damaged. The run is then read again."""
    while True:
        numbers = {entry.number for entry in catalog.entries()}
        try:
            return read(catalog)
        except DamagedError:
            if numbers.isdisjoint(catalog.refresh().removed):
                raise


def ranking_rule(catalog: Catalog) -> str | None:
    """The run's `best=`, such as "val_loss:min". For a Trainer's run, its `metric_for_best_model` in that form."""
    best, latest = catalog.policy().best, catalog.latest()
    if best != _TRAINERS_BEST:
        return best
    arguments = fields(InRun(catalog.storage, latest).about_node("config")) if latest else {}
    metric = arguments.get("metric_for_best_model")
    if not (metric and isinstance(metric, str)):
        return None
    return f"eval_{metric.removeprefix('eval_')}:{'max' if arguments.get('greater_is_better') else 'min'}"


def best_in_sweep(folder: str, found: FoundRuns) -> InRun:
    """What `FOLDER@best` means. Of two runs with equal scores, the one that is listed first wins."""
    runs, problems = read_runs(found, lambda name, catalog: (name, catalog, ranking_rule(catalog)))
    read = {name for name, _, _ in runs}
    if doubts := [problem for problem in problems if problem.run not in read]:
        causes = bullet_lines(map(str, doubts))
        raise DamagedError(f"The best checkpoint of {folder} is unknown. Mend these runs, or name one run:{causes}")
    rules = {rule: name for name, _, rule in reversed(runs) if rule}
    if len(rules) > 1:
        examples = bullet_lines(f"{rule}, as {name} does" for rule, name in rules.items())
        raise CheckpointError(
            f"{folder} has no one best checkpoint, since its runs rank in different ways. Name one run, or a folder "
            f"whose runs agree. They rank by:{examples}"
        )
    rule = next(iter(rules), None)
    winners = []
    for _, catalog, _ in runs:
        require_all_scores(catalog)
        winners += [InRun(catalog.storage, entry) for entry in ranked(catalog.entries(), rule)[:1]]
    if not (rule and winners):
        cause = f"no healthy one has a score for {rule!r}" if rule else "no run in it was saved with Run(best=...)"
        metrics = dict.fromkeys(name for _, catalog, _ in runs for entry in catalog.entries() for name in entry.metrics)
        raise NotFoundError(f"{folder} has no best checkpoint: {cause}. Its metrics: {choices(metrics)}.")
    metric, sign = parse_best(rule)
    return min(winners, key=lambda opened: sign * opened.metrics[metric])


def _natural_order(name: str) -> list[str | int]:
    """A key by which `trial-2` comes before `trial-10`."""
    pieces = re.split("([0-9]{1,18})", name)
    return [int(piece) if position % 2 else piece for position, piece in enumerate(pieces)]


def _visit(folder: str) -> _Visit:
    storage = open_storage(folder)
    try:
        if (path := storage.local_path("")) is None:
            # A listing does not tell files from folders, and each name that is tried costs a request.
            names = [name for name in storage.names("") if not name.endswith(_FILE_SUFFIXES)]
        else:
            with os.scandir(path) as entries:
                names = [entry.name for entry in entries if _is_worth_entering(entry)]
        is_run = _is_run(storage, names)
    except FileNotFoundError:  # It has been deleted meanwhile.
        return _Visit(False, [])
    except OSError as error:
        return _Visit(False, [], Problem(folder, f"Could not look inside: {error}"))
    inside = [name for name in names if not name.startswith(".") and not (is_run and name in FOLDERS)]
    return _Visit(is_run, [os.path.join(folder, name) for name in inside])


def _is_run(storage: Storage, names: list[str]) -> bool:
    """Others have folders called `checkpoints` and `data` too, so a file inside must be named as ours are."""
    if JOB_FOLDER in names:  # It may have no checkpoint yet.
        return True
    if RECORDS not in names and NOTES not in names:
        return False
    for folder in FOLDERS:
        if folder in names and any(map(_NAMES_IN_A_RUN[folder].fullmatch, storage.names(folder))):
            return True
    return False


def _is_worth_entering(entry: os.DirEntry[str]) -> bool:
    """A link is followed only to a run, since others lead to data sets, or in circles."""
    if entry.is_symlink() and entry.name not in FOLDERS:
        return any(os.path.isdir(os.path.join(entry, inner, RECORDS)) for inner in ("", RUN_NAME))
    return entry.is_dir()


def _shown_name(folder: str, all_runs: Sequence[str]) -> str:
    """A framework's local output folder stands for the run in it, unless it is a run itself."""
    parent, name = os.path.split(folder)
    return parent if name == RUN_NAME and parent and "://" not in parent and parent not in all_runs else folder


def _distinct(folders: Sequence[str]) -> list[str]:
    """Of several spellings of one place, the first."""
    by_identity: dict[str, str] = {}
    for folder in folders:
        by_identity.setdefault(open_storage(folder).identity, folder)
    return list(by_identity.values())


def _threads(locations: Sequence[str]) -> int:
    return IO_THREADS if any("://" in location for location in locations) else 1


def _require_run(location: str) -> None:
    """Unless this is a run, raise the error that says why not."""
    try:
        open_run(location)
    except NotFoundError as error:
        raise with_nearest_paths(error, location) from None
