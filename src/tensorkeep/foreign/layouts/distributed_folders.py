"""A folder of `torch.distributed.checkpoint`.

Lightning puts only the model and the optimizers into the shards, and the rest into a file of its own in the folder.
"""

import functools

from tensorkeep.errors import CheckpointError
from tensorkeep.foreign.distributed import METADATA_FILE, read_distributed
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.layouts.found import Found, Piece, describe_unreadable, entries_of, is_state_dict
from tensorkeep.foreign.layouts.lightning import describe_lightning
from tensorkeep.foreign.open_file import FileValue

_LIGHTNING_FILE = "meta.pt"


def read_distributed_folder(folder: Folder) -> Found:
    piece = Piece(None, functools.partial(read_distributed, folder))
    found = Found(folder.label, [piece], folder.modified(METADATA_FILE))
    if not folder.is_file(_LIGHTNING_FILE):
        return found
    try:
        meta = folder.read(_LIGHTNING_FILE)
    except CheckpointError as error:
        found.left_out.append(describe_unreadable(error))
        return found
    found.pieces = [Piece(None, functools.partial(_read_with_meta, folder, meta))]
    describe_lightning(found, entries_of(meta.value))
    return found


def _read_with_meta(folder: Folder, meta: FileValue) -> FileValue:
    read = read_distributed(folder)
    if is_state_dict(read.value):  # Lightning never saves a bare one, so the other file is not Lightning's.
        return read
    added = {key: value for key, value in entries_of(meta.value).items() if key not in read.value}
    return FileValue(read.value | added, [*read.files, *meta.files])
