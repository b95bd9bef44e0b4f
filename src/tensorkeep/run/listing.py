"""Read what a run holds, for the engine's clients. Nothing here writes, or needs another rank."""

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.select import find_best, find_latest
from tensorkeep.format.notes import Entry
from tensorkeep.run.state import EngineState
from tensorkeep.saving.journal import Journal
from tensorkeep.sources.checkpoint import Checkpoint
from tensorkeep.sources.history import Curves, History, add_late_metrics, run_curves
from tensorkeep.sources.runs import read_catalog
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.interface import Storage


def checkpoint_of(storage: Storage, entry: Entry) -> Checkpoint:
    return Checkpoint._of(InRun(storage, entry))


def checkpoints(storage: Storage) -> list[Checkpoint]:
    return [checkpoint_of(storage, entry) for entry in read_catalog(storage).entries()]


def best_checkpoint(storage: Storage, best: str | None) -> Checkpoint | None:
    """The best by `best`, or else by the metric that the run has stored."""
    entry = find_best(read_catalog(storage), best)
    return checkpoint_of(storage, entry) if entry else None


def latest_checkpoint(storage: Storage) -> Checkpoint | None:
    entry = find_latest(read_catalog(storage))
    return checkpoint_of(storage, entry) if entry else None


def latest_so_far(storage: Storage) -> Checkpoint | None:
    """This does not wait for saves in flight."""
    latest = Catalog(storage).refresh().latest()
    return checkpoint_of(storage, latest) if latest else None


def curves(storage: Storage, state: EngineState, journal: Journal) -> Curves:
    """The journal's curves, after whatever the run has stored that the journal lacks."""
    history = History()
    if not state.is_attached:
        history.extend(run_curves(read_catalog(storage)))
    elif state.parent:
        add_late_metrics(history, Catalog(storage).refresh(), state.parent)
    history.extend(journal.curves())
    return history.curves()
