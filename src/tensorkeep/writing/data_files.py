"""Name, write and sync the new data files of one rank."""

import contextlib
import enum
import itertools
from collections.abc import Callable, Iterator

from tensorkeep.blocks.parallel import IO_THREADS, in_parallel
from tensorkeep.blocks.payload import threads_for
from tensorkeep.blocks.write import BlockRange, total_bytes, write_compressed_file, write_data_file, write_model_file
from tensorkeep.catalog.commit import PendingSave
from tensorkeep.format.index import Block
from tensorkeep.format.names import DATA
from tensorkeep.storage.interface import Storage
from tensorkeep.team.team import Team
from tensorkeep.writing.failures import saving_to

FILES_AT_ONCE = IO_THREADS // 2
_FILES_PER_BATCH = 100


class Batch(enum.IntEnum):
    """The sets of files that a rank may write in one save. Each has numbers of its own."""

    USUAL = 0
    OFF_DEVICE = 1
    DELTAS = 2
    CHAIN_STARTS = 3


def data_file_name(pending: PendingSave, team: Team, batch: Batch, number: int) -> str:
    first = (batch * team.size + team.rank) * _FILES_PER_BATCH
    return f"{pending.stem}-{first + number:03d}.safetensors"


@contextlib.contextmanager
def writing_files(storage: Storage, pending: PendingSave, rank: int, *, count: int, nbytes: int = 0) -> Iterator[None]:
    """Surrounds the writing of `count` files, which take `nbytes` if that is known. It makes their names durable."""
    with saving_to(storage, nbytes, pending):
        if rank > 0 and not storage.remote and storage.stat(DATA) is None:
            storage.prepare([DATA])  # Rank 0 finds out later whether this is the same folder as its own.
        yield
        if rank > 0 and count:  # Rank 0 syncs the folder once it has added the index.
            storage.sync(DATA)


def write_files(
    storage: Storage,
    pending: PendingSave,
    team: Team,
    model_files: list[list[BlockRange]],
    other_files: list[list[BlockRange]],
    *,
    compress: bool,
    after_awaited: Callable[[], None] | None = None,
    batch: Batch = Batch.USUAL,
) -> list[list[Block]]:
    """Each rank writes and syncs its new data files. Returns the blocks of each, beginning with the model's.

    The files that the training waits for are written first, and `after_awaited` is called between them and the rest.
    """
    files = model_files + other_files
    write_other = write_compressed_file if compress else write_data_file
    payloads = [[blocks.source.payload for blocks in file] for file in files]
    threads = threads_for(itertools.chain(*payloads), FILES_AT_ONCE)
    written: dict[int, list[Block]] = {}

    def write(number: int) -> None:
        write_file = write_model_file if number < len(model_files) else write_other
        written[number] = write_file(storage, DATA, data_file_name(pending, team, batch, number), files[number])

    with writing_files(storage, pending, team.rank, count=len(files), nbytes=sum(map(total_bytes, files))):
        if after_awaited:
            awaited = [at for at, in_file in enumerate(payloads) if any(payload.is_awaited for payload in in_file)]
            in_parallel(write, awaited, threads)
            after_awaited()
        in_parallel(write, [number for number in range(len(files)) if number not in written], threads)
    return [written[number] for number in range(len(files))]
