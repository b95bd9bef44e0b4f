"""Make a save's index: each rank contributes its block table, and rank 0 joins them and completes the record."""

import socket
from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec

from tensorkeep.blocks.hashing import HashedArray, HashedDraft
from tensorkeep.blocks.health import Findings, summarize
from tensorkeep.catalog.commit import PendingSave
from tensorkeep.format.activity import Cost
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
from tensorkeep.format.record import Dissent, IndexFile, Part, Record
from tensorkeep.format.seal import LINES, UNION, hexdigest
from tensorkeep.format.tree import fields, loaded_size
from tensorkeep.storage.interface import Storage
from tensorkeep.team.assign import Assignment
from tensorkeep.team.replicas import dissent_of
from tensorkeep.writing.data_files import saving_to
from tensorkeep.writing.stopwatch import Stopwatch

_MOST_DISSENTS = 8


class Contribution(msgspec.Struct, frozen=True):
    """One rank's work, as rank 0 is told of it. File ids are positions in this rank's own `files`."""

    table: Table
    files: list[DataFile]
    needs: dict[str, set[int]]
    """For each part, the ids of the files that hold the blocks which this rank placed for it."""
    health: Findings
    dissent: list[Dissent]
    features: frozenset[str]
    host: str
    own_work: float
    elapsed: float


def contribute(
    draft: HashedDraft,
    assignment: Assignment,
    by_hash: dict[bytes, Block],
    in_file_groups: dict[HashedArray, list[Block]],
    health: Findings,
    rank: int,
    watch: Stopwatch,
) -> Contribution:
    """Each rank makes its block table. An array that lies in a group's file must refer to its blocks there."""
    rows: list[Block] = []
    file_ids: dict[DataFile, int] = {}
    needs: dict[str, set[int]] = defaultdict(set)

    def blocks_of(item: HashedArray) -> list[Block]:
        return in_file_groups.get(item) or [by_hash[block_hash] for block_hash in item.hashes]

    def add_needs(part: str, blocks: list[Block]) -> None:
        for block in with_bases(blocks):
            needs[part].add(file_ids.setdefault(block.file, len(file_ids)))

    for position in assignment.owned:
        item = draft.arrays[position]
        blocks = blocks_of(item)
        add_needs(item.path[0], blocks)
        rows += blocks
    for position, part in assignment.also_for:
        add_needs(part, blocks_of(draft.arrays[position]))
    rows = with_bases(rows)
    table = Table(assignment.trees, pack_starts(assignment.starts), pack_rows(rows, file_ids))
    dissent = dissent_of(rank, draft, assignment.vote)
    return Contribution(
        table,
        list(file_ids),
        dict(needs),
        health,
        dissent,
        features_of(rows),
        socket.gethostname(),
        watch.own_work,
        watch.elapsed,
    )


def part_sizes(draft: HashedDraft) -> dict[str, int]:
    """What each part loads to. Arrays that are tied within a part count once."""
    sizes = dict.fromkeys(fields(draft.tree), 0)
    distinct = {(item.path[0], item.payload, item.array.nbytes) for item in draft.arrays}
    for part, _, nbytes in distinct:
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
    with saving_to(storage, new_bytes(pending, file_ids), pending):
        index = _write_index(storage, pending, root, tables)
        storage.sync(DATA)
    features = {feature for contribution in contributions for feature in contribution.features}
    if root.union:
        features.add(UNION)
        sizes = sizes | {part: loaded_size(node) for part, node in fields(root.union.tree).items()}
    if summary.index is None:  # A copy has the health and the cost of its source.
        summary = _with_cost(_with_health(summary, contributions), contributions)
    return msgspec.structs.replace(
        summary,
        requires=sorted(features | {LINES} if summary.since else features),
        ranks=len(contributions),
        index=index,
        files=list(file_ids),
        parts={part: Part(nbytes, sorted(needs[part])) for part, nbytes in sizes.items()},
    )


def _with_health(summary: Record, contributions: list[Contribution]) -> Record:
    ranks = [contribution.health for contribution in contributions]
    dissent = [item for contribution in contributions for item in contribution.dissent]
    unhealthy = summarize([path for findings in ranks for path in findings.unhealthy])
    from_start: dict[str, list[str]] = {}
    for findings in ranks:
        for name, held in findings.from_start.items():
            from_start[name] = sorted(held.union(from_start.get(name, ())))
    return msgspec.structs.replace(
        summary,
        finite=not unhealthy,
        unhealthy=unhealthy,
        non_finite_from_start=from_start,
        dissent=dissent[:_MOST_DISSENTS],
    )


def _with_cost(summary: Record, contributions: list[Contribution]) -> Record:
    if summary.cost is None:
        return summary
    rank = max(range(len(contributions)), key=lambda rank: contributions[rank].own_work)
    seconds = round(max(contribution.elapsed for contribution in contributions), 4)
    return msgspec.structs.replace(summary, cost=Cost(summary.cost.waited, seconds, rank, contributions[rank].host))


def new_bytes(pending: PendingSave, files: Iterable[DataFile]) -> int:
    return sum(file.size for file in files if pending.wrote(file.name))


def _write_index(storage: Storage, pending: PendingSave, root: Root, tables: Sequence[Table]) -> IndexFile:
    extents, chunks = join_tables(tables)
    text = msgspec.json.encode(msgspec.structs.replace(root, tables=extents))
    name = f"{pending.stem}.index"
    storage.write(f"{DATA}/{name}", lambda: [*chunks, text])
    root_offset = sum(map(len, chunks))
    return IndexFile(name, root_offset + len(text), root_offset, hexdigest(text))
