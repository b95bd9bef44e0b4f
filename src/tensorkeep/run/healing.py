"""Mend older checkpoints after a save has found damage in the blocks that it wanted to borrow."""

import logging
from collections.abc import Sequence

from tensorkeep.blocks.damage import Damage
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.stored import source_name
from tensorkeep.errors import CheckpointError
from tensorkeep.format.names import DATA
from tensorkeep.format.record import Record
from tensorkeep.messages import bullet_lines, command_line
from tensorkeep.storage.interface import Storage
from tensorkeep.transfer.repair.files import mend_files

logger = logging.getLogger("tensorkeep")


def heal(storage: Storage, saved: Record, damage: list[Damage], copies: Sequence[Catalog] = ()) -> None:
    """A save has written anew what it found damaged. From those bytes, mend the older checkpoints too."""
    names = {found.file.removeprefix(f"{DATA}/") for found in damage}
    try:
        mended = mend_files(Catalog(storage), copies, only=names)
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
