"""A folder of `torch.distributed.checkpoint`. Lightning keeps all but the model and the optimizers in a file beside."""

import functools

from tensorkeep.errors import CheckpointError
from tensorkeep.foreign.distributed import METADATA_FILE, read_distributed
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.layouts.found import Found, Piece, entries_of, is_state_dict, unreadable
from tensorkeep.foreign.layouts.lightning import describe_lightning
from tensorkeep.foreign.open_file import FileValue

_LIGHTNINGS_FILE = "meta.pt"


def read_distributed_folder(folder: Folder) -> Found:
    piece = Piece(None, functools.partial(read_distributed, folder))
    found = Found(folder.label, [piece], folder.modified(METADATA_FILE))
    if not folder.is_file(_LIGHTNINGS_FILE):
        return found
    try:
        rest = folder.read(_LIGHTNINGS_FILE)
    except CheckpointError as error:
        found.left_out.append(unreadable(error))
        return found
    found.pieces = [Piece(None, functools.partial(_read_with_rest, folder, rest))]
    describe_lightning(found, entries_of(rest.value))
    return found


def _read_with_rest(folder: Folder, rest: FileValue) -> FileValue:
    read = read_distributed(folder)
    if is_state_dict(read.value):  # Lightning never saves a bare one, so the other file is not Lightning's.
        return read
    added = {key: value for key, value in entries_of(rest.value).items() if key not in read.value}
    return FileValue(read.value | added, [*read.files, *rest.files])
