"""Find the runs of a hyperparameter sweep, and read each so that one failure does not stop the rest."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from tensorkeep.blocks.parallel import IO_THREADS, in_parallel
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.lost import find_losses
from tensorkeep.errors import CheckpointError, NotFoundError
from tensorkeep.format.activity import JOB_FOLDER
from tensorkeep.format.names import DATA, DATA_NAME, FOLDERS, NOTE_NAME, NOTES, POSSIBLE_SUFFIXES, RECORD_NAME, RECORDS
from tensorkeep.format.pointer import RUN_NAME
from tensorkeep.sources.nearest import with_nearest_paths
from tensorkeep.sources.runs import open_run, read_catalog, run_locations
from tensorkeep.storage.interface import Storage
from tensorkeep.storage.locations import open_storage, stat_of

Result = TypeVar("Result")

_MAX_DEPTH = 8
_NAMES_IN_A_RUN = {RECORDS: RECORD_NAME, NOTES: NOTE_NAME, DATA: DATA_NAME}
_FILE_SUFFIXES = (*POSSIBLE_SUFFIXES, ".distcp", ".json", ".jsonl", ".txt", ".log", ".parquet", ".tar", ".jpg", ".png")


@dataclass(frozen=True)
class Problem:
    run: str
    cause: str


@dataclass
class FoundRuns:
    runs: dict[str, str] = field(default_factory=dict)
    """The folder of each run, by the name that it is shown under."""
    problems: list[Problem] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """The locations that were named, and hold no run."""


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


def gather_runs(locations: Sequence[str]) -> FoundRuns:
    """The runs that the user's arguments stand for. A shell's `*` also names other things, which are passed over."""
    names: dict[str, str] = {}
    problems, without_runs = [], []
    for location in locations:
        found = find_runs(location)
        named = [folder for folder in run_locations(location) if folder in found.runs.values()]
        if named:  # A run that is named stands for itself, without those inside it.
            found = FoundRuns({location: named[0]})
        if not found.runs and not stat_of(location):
            _require_run(location)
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
            return [read(name, catalog)], damage
        except (CheckpointError, OSError) as error:
            return [], [str(error)]

    names = list(found.runs)
    results, problems = [], list(found.problems)
    for name, (result, causes) in zip(names, in_parallel(attempt, names, _threads(names)), strict=True):
        results += result
        problems += [Problem(name, cause) for cause in causes]
    return results, problems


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
    if JOB_FOLDER in names:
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
