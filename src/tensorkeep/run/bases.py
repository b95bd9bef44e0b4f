"""Find the base of a new run: the checkpoint of another run whose files the first save shares."""

import logging
from functools import partial

from tensorkeep.errors import CheckpointError
from tensorkeep.format.record import Record
from tensorkeep.sources.checkpoint import Checkpoint, Source, target_of
from tensorkeep.sources.removal import read_source
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.interface import Storage
from tensorkeep.storage.locations import open_storage
from tensorkeep.team.team import Team, from_leader
from tensorkeep.writing.borrow import Base

logger = logging.getLogger("tensorkeep")


def find_base(team: Team, source: Source, place: str) -> Base | None:
    """A base only saves room, so a save goes on without one that cannot be used. Collective."""
    found = from_leader(team, partial(_locate_base, source, place))
    if found is None:
        return None
    location, record = found
    return Base(open_storage(location), record)


def base_for_branch(source: Checkpoint, storage: Storage) -> Base | None:
    """A branch shares the files of its source if both runs are in folders."""
    opened = source._opened
    if not isinstance(opened, InRun) or not (opened.storage.traits.has_hard_links and storage.traits.has_hard_links):
        return None
    return Base(opened.storage, opened.entry.record, was_asked_for=False)


def _locate_base(source: Source, place: str) -> tuple[str, Record] | None:
    try:
        opened = read_source(target_of(source), lambda opened: opened)
    except CheckpointError as error:
        cause = str(error)
    else:
        if isinstance(opened, InRun):
            return opened.storage.identity, opened.entry.record
        cause = f"{opened.source} is not in a run. `tensorkeep import` makes one of it"
    logger.warning("%s is saved without its base: %s", place, cause)
    return None
