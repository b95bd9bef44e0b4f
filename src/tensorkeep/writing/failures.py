"""What an error of the operating system means for a save."""

import contextlib
from collections.abc import Iterator

from tensorkeep.catalog.commit import PendingSave, discard
from tensorkeep.errors import CheckpointError
from tensorkeep.storage.failures import write_error
from tensorkeep.storage.interface import Storage


@contextlib.contextmanager
def saving_to(storage: Storage, needed: int = 0, uncommitted: PendingSave | None = None) -> Iterator[None]:
    """Turn an `OSError` into a `CheckpointError` that explains it, for a save that writes `needed` bytes."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        if uncommitted:  # Its files go first, so that the error gives the free space without them.
            discard(storage, uncommitted)
        raise write_error(error, storage, storage.location, needed) from error
