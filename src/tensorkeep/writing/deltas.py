"""Store changed blocks as their differences from the same blocks in the save before."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from tensorkeep.blocks.hashing import HashedArray
from tensorkeep.blocks.parallel import CORES, in_parallel
from tensorkeep.blocks.payload import Draft, threads_for
from tensorkeep.blocks.write import Encoded, compress_block, element_width, write_encoded_file
from tensorkeep.catalog.commit import PendingSave
from tensorkeep.catalog.stored import run_fetcher
from tensorkeep.format.index import BLOCK_SIZE, DELTA, MAX_LINKS, Block
from tensorkeep.format.names import DATA
from tensorkeep.format.record import Chain, Record
from tensorkeep.format.seal import DELTAS
from tensorkeep.format.tree import arrays, fields
from tensorkeep.storage.failures import delete_if_possible
from tensorkeep.storage.interface import Storage
from tensorkeep.writing.borrow import StoredBlocks
from tensorkeep.writing.data_files import Batch, data_file_name, write_files, writing_files
from tensorkeep.writing.kept_bases import KeptBases
from tensorkeep.writing.placement import plan_files
from tensorkeep.writing.team import Team

_CHAIN_BYTES = 2
"""A chain ends once its deltas take so many times the block's own size."""
_CLEARLY_SMALLER = 0.75
_SURELY_SMALLER = 0.25
"""A delta within this share of its chain's first block is taken without compressing the block to compare."""
_AT_ONCE = 16


class Candidate(NamedTuple):
    """A changed block, and the block that was in its place."""

    item: HashedArray
    number: int
    base: Block

    @property
    def hash(self) -> bytes:
        return self.item.hashes[self.number]


def taking_deltas(draft: Draft, parts: Collection[str]) -> Draft:
    nodes = [node for part, node in fields(draft.tree).items() if part in parts]
    payloads = {draft.payloads[array] for node in nodes for array in arrays(node)}
    return draft.replacing({payload: msgspec.structs.replace(payload, takes_deltas=True) for payload in payloads})


def may_go_on(lender: Record | None) -> bool:
    """All chains end together, so that the checkpoints before and after share no delta."""
    return lender is not None and (lender.chain is None or lender.chain.length < MAX_LINKS)


def without_chains(stored: StoredBlocks) -> StoredBlocks:
    """What a save may borrow if it is to have no delta."""
    in_full = {block_hash: block for block_hash, block in stored.by_hash.items() if block.base is None}
    return msgspec.structs.replace(stored, by_hash=in_full, by_path={})


def chain_of(record: Record, lender: Record | None, pending: PendingSave) -> Chain:
    if lender is None or not record.uses(DELTAS):
        return Chain(pending.id, 0)
    return Chain(lender.chain_start, lender.chain.length + 1 if lender.chain else 1)


def find_candidates(items: Sequence[HashedArray], stored: StoredBlocks) -> list[Candidate]:
    candidates: dict[bytes, Candidate] = {}
    for item in items:
        for number, (block_hash, base) in enumerate(zip(item.hashes, stored.by_path.get(item.path, ()), strict=False)):
            size, deltas = min(BLOCK_SIZE, len(item.payload.data) - number * BLOCK_SIZE), base.chain()[1:]
            has_room = len(deltas) < MAX_LINKS and sum(link.length for link in deltas) < _CHAIN_BYTES * size
            if has_room and block_hash not in stored.by_hash:
                candidates.setdefault(block_hash, Candidate(item, number, base))
    return list(candidates.values())


def write_delta_parts(
    storage: Storage,
    pending: PendingSave,
    team: Team,
    items: Sequence[HashedArray],
    candidates: Sequence[Candidate],
    bases: "Bases",
    placed: Collection[bytes],
) -> list[Block]:
    """Write the blocks of `items` that are not `placed`: a file of deltas for each part, and the rest compressed."""
    by_part: dict[str, list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        by_part[candidate.item.path[0]].append(candidate)
    blocks: list[Block] = []
    with writing_files(storage, pending, team.rank, count=len(by_part)):
        for number, in_part in enumerate(by_part.values()):
            blocks += _write_file(storage, data_file_name(pending, team, Batch.DELTAS, number), in_part, bases)
    # Blocks that gain nothing from a delta are kept apart. Otherwise a chain's first file would soon be half unwanted.
    chain_starts = {h for item in items for h in item.hashes} - {c.hash for c in candidates}
    files = plan_files(items, [*placed, *(block.hash for block in blocks)], chain_starts)
    written = write_files(storage, pending, team, [], files, compress=True, batch=Batch.CHAIN_STARTS)
    return blocks + [block for in_file in written for block in in_file]


class Bases:
    """The bytes of the candidates' bases: from memory, or else from the checkpoint that has them."""

    def __init__(self, kept: KeptBases, lender: Storage, borrowed: Mapping[Block, Block]) -> None:
        self._kept, self._fetcher = kept, run_fetcher(lender, unreadable_is_damage=True)
        self.borrowed = borrowed
        """What each base is called in this run."""

    def read(self, candidates: Sequence[Candidate]) -> dict[Block, memoryview]:
        """One that is damaged is left out."""
        found: dict[Block, memoryview] = {}
        for item, number, base in candidates:
            data = self._kept.find(item.path, number, base.hash)
            if data is not None:
                found[base] = data
        unread = {candidate.base for candidate in candidates} - found.keys()
        self._fetcher.fetch((base, partial(found.__setitem__, base)) for base in unread)
        return found


def _write_file(storage: Storage, name: str, candidates: Sequence[Candidate], bases: Bases) -> list[Block]:
    threads = threads_for((candidate.item.payload for candidate in candidates), min(CORES, 8))

    def smaller_deltas() -> Iterator[Encoded]:
        for first in range(0, len(candidates), _AT_ONCE):
            batch = candidates[first : first + _AT_ONCE]
            deltas = in_parallel(partial(_delta_if_smaller, bases.read(batch)), batch, threads)
            for candidate, delta in zip(batch, deltas, strict=True):
                if delta is not None:
                    yield candidate.hash, DELTA, [delta]

    written = write_encoded_file(storage, DATA, name, smaller_deltas)
    if not written:
        delete_if_possible(storage, f"{DATA}/{name}")
    base_of = {candidate.hash: bases.borrowed[candidate.base] for candidate in candidates}
    return [msgspec.structs.replace(block, base=base_of[block.hash]) for block in written]


def _delta_if_smaller(bases: Mapping[Block, memoryview], candidate: Candidate) -> bytes | None:
    from tensorkeep.format.delta import encode  # Imported late, since it brings in NumPy and zstd.

    item, number, base = candidate
    found = None
    # One window, after which a change to live memory raises.
    for block in item.windows(number * BLOCK_SIZE, min((number + 1) * BLOCK_SIZE, len(item.payload.data))):
        if base not in bases or len(bases[base]) != len(block):
            return None
        delta = encode(block, bases[base], element_width(item.array))
        is_surely_smaller = len(delta) <= _SURELY_SMALLER * base.chain()[0].length
        if is_surely_smaller or len(delta) <= _CLEARLY_SMALLER * sum(map(len, compress_block(item.array, block)[1])):
            found = delta
    return found
