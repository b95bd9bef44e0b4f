"""What the engine does around the writing of a checkpoint: find a base, thin, add late metrics, and heal."""

import contextlib
import logging
from collections import defaultdict, deque
from functools import partial

from tensorkeep.blocks.damage import Damage
from tensorkeep.blocks.payload import Draft
from tensorkeep.catalog import annotate
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.select import current_line
from tensorkeep.catalog.stored import source_name
from tensorkeep.errors import CheckpointError, NotFoundError, bullet_lines, choices, command_line
from tensorkeep.format.names import DATA
from tensorkeep.format.record import Policy, Record, is_reserved
from tensorkeep.format.tree import dict_node, fields
from tensorkeep.sources.checkpoint import Checkpoint, Source, target_of
from tensorkeep.sources.resolve import read_source
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.failures import DiskFullError
from tensorkeep.storage.interface import Storage
from tensorkeep.storage.locations import open_storage
from tensorkeep.transfer.repair.files import mend_files
from tensorkeep.writing.borrow import Base
from tensorkeep.writing.team import Team, agree, from_leader

logger = logging.getLogger("tensorkeep")

LateMetrics = deque[tuple[int, dict[str, float]]]
"""Steps that were saved already, with the values logged for them since. One thread adds, and another takes."""


def find_base(team: Team, source: Source, place: str) -> Base | None:
    """A base only saves room, so a save goes on without one that cannot be used. Collective."""
    found = from_leader(team, partial(_locate_base, source, place))
    if found is None:
        return None
    location, record = found
    return Base(open_storage(location), record)


def base_for_branch(source: Checkpoint, storage: Storage) -> Base | None:
    opened = source._opened
    if not isinstance(opened, InRun) or opened.storage.remote or storage.remote:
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


def thinned(team: Team, draft: Draft, policy: Policy) -> Draft | None:
    """The draft with only the parts in `thin_to`, or None if that would leave nothing out. Collective."""
    if not policy.thin_to:
        return None
    parts = fields(draft.tree)
    kept = {name: node for name, node in parts.items() if name in policy.thin_to or is_reserved(name)}
    return Draft(dict_node(kept), draft.payloads) if agree(team, len(kept) < len(parts), any) else None


def only_some_fitted(error: DiskFullError, storage: Storage, saved: Record) -> DiskFullError:
    return DiskFullError(
        f"{error} Only {choices(saved.policy.thin_to or ())} fitted, and is saved as "
        f"{source_name(storage, saved.number)}, which cannot be resumed."
    )


def note_late_metrics(catalog: Catalog, latest: Record | None, late: LateMetrics) -> dict[int, dict[str, float]]:
    """Empty `late` into notes on the checkpoints that lead to `latest`. Returns what was noted, by step.

    After a failure, `late` still has all its values.
    """
    count = len(late)
    by_step: dict[int, dict[str, float]] = defaultdict(dict)
    for position in range(count):
        step, values = late[position]
        by_step[step].update(values)
    line = current_line(catalog.refresh().entries_up_to(latest)) if by_step else []
    entries = {entry.record.step: entry for entry in line}
    noted = {}
    for step, values in by_step.items():
        if step in entries and not values.items() <= entries[step].metrics.items():
            with contextlib.suppress(NotFoundError):  # It was removed just now. The curves still have the values.
                annotate.add_metrics(catalog, entries[step].number, values)
                noted[step] = values
    for _ in range(count):
        late.popleft()
    return noted


def heal(storage: Storage, saved: Record, damage: list[Damage]) -> None:
    """A save has written anew what it found damaged. From those bytes, mend the older checkpoints too."""
    names = {found.file.removeprefix(f"{DATA}/") for found in damage}
    try:
        mended = mend_files(Catalog(storage), [], only=names)
    except (CheckpointError, OSError) as error:
        outcome = f"The older checkpoints could not be mended: {error}"
    else:
        outcome = f"Files of older checkpoints that were mended from it: {len(mended)} of {len(names)}."
        outcome += "".join(f" {file.describe_links()}" for file in mended if file.other_links)
    logger.warning(
        "%s has damage on its disk:%s\n%s has that data anew. %s `%s` checks everything.",
        storage.location,
        bullet_lines(found.description for found in damage),
        source_name(storage, saved.number),
        outcome,
        command_line("verify", storage.identity),
    )
