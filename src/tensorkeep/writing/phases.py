"""The phases of a save that touch the run's files. Each takes values and returns one; `Writer` calls them in order."""

import contextlib
import enum
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec

from tensorkeep.blocks.hashing import HashedArray, HashedDraft
from tensorkeep.blocks.parallel import IO_THREADS, in_parallel
from tensorkeep.blocks.payload import threads_for
from tensorkeep.blocks.write import BlockRange, total_bytes, write_compressed_file, write_data_file, write_model_file
from tensorkeep.catalog.commit import Committer, PendingSave, discard
from tensorkeep.errors import CheckpointError
from tensorkeep.format.index import (
    Block,
    DataFile,
    Root,
    Table,
    features_of,
    join_tables,
    pack_rows,
    pack_starts,
    renumber_files,
    with_bases,
)
from tensorkeep.format.names import DATA
from tensorkeep.format.record import IndexFile, Part, Record
from tensorkeep.format.seal import UNION, hexdigest
from tensorkeep.format.tree import Node, fields, loaded_size
from tensorkeep.storage.failures import write_error
from tensorkeep.storage.interface import Storage, size_if_present
from tensorkeep.writing.assign import Assignment
from tensorkeep.writing.holdings import part_hashes
from tensorkeep.writing.team import Team

FILES_AT_ONCE = IO_THREADS // 2
_FILES_PER_BATCH = 100


class Start(msgspec.Struct, frozen=True):
    pending: PendingSave
    leader_parts: dict[str, bytes]
    """A hash of the tree of each of rank 0's parts, with which the other ranks compare their own."""
    is_on_device: bool
    """Whether any rank's draft has bytes that are not on the host."""


class Contribution(msgspec.Struct, frozen=True):
    """One rank's work, as rank 0 is told of it. File ids are positions in this rank's own `files`."""

    table: Table
    files: list[DataFile]
    needs: dict[str, set[int]]
    """For each part, the ids of the files that hold the blocks which this rank placed for it."""
    finite: bool
    features: frozenset[str]


@contextlib.contextmanager
def saving_to(storage: Storage, needed: int = 0, uncommitted: PendingSave | None = None) -> Iterator[None]:
    """Say what an error of the operating system means for a save that writes `needed` bytes."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        if uncommitted:  # Its files go first, so that the error gives the free space without them.
            discard(storage, uncommitted)
        raise write_error(error, storage, storage.location, needed) from error


def begin(committer: Committer, tree: Node, offers: list[tuple[int, bool]]) -> Start:
    """Rank 0 takes the next number, if all ranks are saving the same step. Each offers that, and `is_on_device`."""
    steps, are_on_device = zip(*offers, strict=True)
    if len(set(steps)) > 1:
        raise CheckpointError(
            f"The ranks are saving different steps, {sorted(set(steps))}. Every rank must make every save."
        )
    with saving_to(committer.storage):
        pending = committer.begin()
    return Start(pending, part_hashes(tree) if len(steps) > 1 else {}, any(are_on_device))


class Batch(enum.IntEnum):
    """The sets of files that a rank may write in one save. Each has numbers of its own."""

    USUAL = 0
    OFF_DEVICE = 1
    DELTAS = 2
    CHAIN_STARTS = 3


def data_file_name(pending: PendingSave, team: Team, batch: Batch, number: int) -> str:
    return f"{pending.stem}-{(batch * team.size + team.rank) * _FILES_PER_BATCH + number:03d}.safetensors"


@contextlib.contextmanager
def writing_files(storage: Storage, pending: PendingSave, rank: int, files: list[list[BlockRange]]) -> Iterator[None]:
    with saving_to(storage, sum(map(total_bytes, files)), pending):
        if rank > 0 and not storage.remote and storage.stat(DATA) is None:
            storage.prepare([DATA])  # Rank 0 finds out later whether this is the same folder as its own.
        yield
        if rank > 0 and files:  # Rank 0 syncs the folder once it has added the index.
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

    with writing_files(storage, pending, team.rank, files):
        if after_awaited:
            awaited = [at for at, in_file in enumerate(payloads) if any(payload.is_awaited for payload in in_file)]
            in_parallel(write, awaited, threads)
            after_awaited()
        in_parallel(write, [number for number in range(len(files)) if number not in written], threads)
    return [written[number] for number in range(len(files))]


def contribute(
    draft: HashedDraft, assignment: Assignment, blocks: dict[bytes, Block], placed: dict[HashedArray, list[Block]]
) -> Contribution:
    """Each rank makes its block table. An array that is not `placed` takes its blocks from wherever they lie."""
    rows: list[Block] = []
    file_ids: dict[DataFile, int] = {}
    needs: dict[str, set[int]] = defaultdict(set)

    def needed_by(part: str, item: HashedArray) -> list[Block]:
        own = placed.get(item) or [blocks[block_hash] for block_hash in item.hashes]
        for block in with_bases(own):
            needs[part].add(file_ids.setdefault(block.file, len(file_ids)))
        return own

    for position in assignment.owned:
        rows += needed_by(draft.arrays[position].path[0], draft.arrays[position])
    for position, part in assignment.also_for:
        needed_by(part, draft.arrays[position])
    rows = with_bases(rows)
    table = Table(assignment.trees, pack_starts(assignment.starts), pack_rows(rows, file_ids))
    return Contribution(table, list(file_ids), dict(needs), draft.finite, features_of(rows))


def part_sizes(draft: HashedDraft) -> dict[str, int]:
    """What each part loads to. Arrays that are tied within a part count once."""
    sizes = dict.fromkeys(fields(draft.tree), 0)
    for part, _, nbytes in {(item.path[0], item.payload, item.array.nbytes) for item in draft.arrays}:
        sizes[part] += nbytes
    return sizes


def finish(
    storage: Storage,
    pending: PendingSave,
    summary: Record,
    root: Root | None,
    sizes: dict[str, int],
    contributions: list[Contribution],
) -> Record:
    """Rank 0 joins the tables into the index, and completes the record. Nothing is committed yet."""
    assert root is not None
    file_ids: dict[DataFile, int] = {}
    tables = []
    needs: dict[str, set[int]] = defaultdict(set)
    for contribution in contributions:
        new_ids = [file_ids.setdefault(file, len(file_ids)) for file in contribution.files]
        tables.append(contribution.table._replace(rows=renumber_files(contribution.table.rows, new_ids)))
        for part, own_ids in contribution.needs.items():
            needs[part].update(new_ids[own_id] for own_id in own_ids)
    with saving_to(storage, _new_bytes(pending, file_ids), pending):
        _require_shared_disk(storage, pending, contributions)
        index = _write_index(storage, pending, root, tables)
        storage.sync(DATA)
    features = {feature for contribution in contributions for feature in contribution.features}
    if root.union:
        features.add(UNION)
        sizes = sizes | {part: loaded_size(node) for part, node in fields(root.union.tree).items()}
    return msgspec.structs.replace(
        summary,
        requires=sorted(features),
        ranks=len(contributions),
        finite=summary.finite and all(contribution.finite for contribution in contributions),
        index=index,
        files=list(file_ids),
        parts={part: Part(nbytes, sorted(needs[part])) for part, nbytes in sizes.items()},
    )


def commit(committer: Committer, pending: PendingSave, record: Record) -> Record:
    """Rank 0 creates the record, and with it the checkpoint."""
    with saving_to(committer.storage, _new_bytes(pending, record.files)):
        return committer.commit(pending, record)


def _new_bytes(pending: PendingSave, files: Iterable[DataFile]) -> int:
    return sum(file.size for file in files if pending.wrote(file.name))


def _require_shared_disk(storage: Storage, pending: PendingSave, contributions: list[Contribution]) -> None:
    for rank, contribution in enumerate(contributions[1:], 1):
        new = [file for file in contribution.files if pending.wrote(file.name)]
        if new and size_if_present(storage, f"{DATA}/{new[0].name}") is None:
            raise CheckpointError(
                f"Rank 0 cannot see the files that rank {rank} wrote to {storage.location}: the ranks do "
                "not share a disk. Use a shared folder or an object store."
            )


def _write_index(storage: Storage, pending: PendingSave, root: Root, tables: Sequence[Table]) -> IndexFile:
    extents, chunks = join_tables(tables)
    text = msgspec.json.encode(msgspec.structs.replace(root, tables=extents))
    name = f"{pending.stem}.index"
    storage.write(f"{DATA}/{name}", lambda: [*chunks, text])
    root_offset = sum(map(len, chunks))
    return IndexFile(name, root_offset + len(text), root_offset, hexdigest(text))
