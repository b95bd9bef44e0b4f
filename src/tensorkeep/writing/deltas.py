"""Store changed blocks as their differences from the same blocks in the save before."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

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
from tensorkeep.format.seal import DELTAS, digest
from tensorkeep.format.tree import KeyPath, arrays, fields
from tensorkeep.storage.failures import delete_if_possible
from tensorkeep.storage.interface import Storage
from tensorkeep.writing.borrow import StoredBlocks
from tensorkeep.writing.data_files import Batch, Destination, plan_files

if TYPE_CHECKING:
    import numpy as np
_CHAIN_BYTES = 2
"""A chain ends once its deltas take so many times the block's own size."""
_CLEARLY_SMALLER = 0.75
"""A delta is taken if its size is at most this share of the compressed block's."""
_SURELY_SMALLER = 0.25
"""A delta within this share of its chain's first block is taken without compressing the block to compare."""
_AT_ONCE = 16


class _Kept(NamedTuple):
    data: "np.ndarray"
    hashes: list[bytes]
    """Of the blocks as they are in `data`."""


class KeptBases:
    """A copy of the last save's blocks, so that the next need not read them back to take its differences."""

    def __init__(self) -> None:
        self._arrays: dict[KeyPath, _Kept] = {}

    @property
    def nbytes(self) -> int:
        return sum(len(kept.data) for kept in self._arrays.values())

    def find(self, path: KeyPath, number: int, block_hash: bytes) -> memoryview | None:
        """The bytes of that block of the array, if they are kept and have this hash."""
        kept = self._arrays.get(path)
        if kept is None or kept.hashes[number : number + 1] != [block_hash]:
            return None
        return kept.data.data[number * BLOCK_SIZE : (number + 1) * BLOCK_SIZE]

    def keep(self, items: Sequence[HashedArray], room: int) -> None:
        """Hold as many of these as fit, and nothing else. Only the blocks that have changed are copied."""
        import numpy as np

        chosen: dict[KeyPath, HashedArray] = {}
        first_of_payload = {item.payload: item for item in reversed(items)}  # Tied arrays are kept once.
        for item in first_of_payload.values():
            if len(item.payload.data) <= room and not item.payload.is_awaited:
                chosen[item.path] = item
                room -= len(item.payload.data)
        sizes = {path: len(item.payload.data) for path, item in chosen.items()}
        self._arrays = {path: kept for path, kept in self._arrays.items() if len(kept.data) == sizes.get(path)}
        for path in chosen.keys() - self._arrays.keys():
            self._arrays[path] = _Kept(np.empty(sizes[path], np.uint8), [b""] * len(chosen[path].hashes))
        threads = threads_for((item.payload for item in items), min(CORES, 4))
        in_parallel(self._copy_changes, list(chosen.values()), threads)

    def release(self) -> None:
        self._arrays = {}

    def _copy_changes(self, item: HashedArray) -> None:
        kept = self._arrays[item.path]
        for number, block_hash in enumerate(item.hashes):
            if kept.hashes[number] != block_hash:
                start = number * BLOCK_SIZE
                span = slice(start, start + item.block_size(number))
                kept.hashes[number] = b""  # If the copy fails halfway, no hash may vouch for it.
                kept.data[span] = item.payload.data[span]
                # Live memory may have changed since it was hashed.
                kept.hashes[number] = block_hash if item.payload.private else digest(kept.data[span].data)


class ChangedBlock(NamedTuple):
    """A changed block, and the block that was in its place."""

    item: HashedArray
    number: int
    base: Block

    @property
    def hash(self) -> bytes:
        return self.item.hashes[self.number]


class BaseReader:
    """Gets the bytes of the changed blocks' bases: from memory, or else from the checkpoint that has them."""

    def __init__(self, kept: KeptBases, storage: Storage, borrowed: Mapping[Block, Block]) -> None:
        self._kept, self._fetcher = kept, run_fetcher(storage, unreadable_is_damage=True)
        self.borrowed = borrowed
        """What each base is called in this run."""

    def read(self, changed: Sequence[ChangedBlock]) -> dict[Block, memoryview]:
        """A base that is damaged is left out, so that the block is written in full."""
        found: dict[Block, memoryview] = {}
        for item, number, base in changed:
            data = self._kept.find(item.path, number, base.hash)
            if data is not None:
                found[base] = data
        unread = {change.base for change in changed} - found.keys()
        self._fetcher.fetch((base, partial(found.__setitem__, base)) for base in unread)
        return found


def mark_delta_parts(draft: Draft, parts: Collection[str]) -> Draft:
    """The same draft, with `takes_deltas` set for the payloads in these parts."""
    nodes = [node for part, node in fields(draft.tree).items() if part in parts]
    payloads = {draft.payloads[array] for node in nodes for array in arrays(node)}
    return draft.replacing({payload: msgspec.structs.replace(payload, takes_deltas=True) for payload in payloads})


def may_extend_chains(earlier: Record | None) -> bool:
    """Whether a save that borrows from `earlier` may have deltas.

    The chains of all blocks end at the same save, so that the checkpoints before and after it share no delta.
    """
    return earlier is not None and (earlier.chain is None or earlier.chain.length < MAX_LINKS)


def without_chains(stored: StoredBlocks) -> StoredBlocks:
    """What a save may borrow if it is to have no delta."""
    in_full = {block_hash: block for block_hash, block in stored.by_hash.items() if block.base is None}
    return msgspec.structs.replace(stored, by_hash=in_full, by_path={})


def chain_of(record: Record, earlier: Record | None, pending: PendingSave) -> Chain:
    """A save with deltas lengthens the chain of the checkpoint that it borrows from. Any other starts a new one."""
    if earlier is None or not record.uses(DELTAS):
        return Chain(pending.id, 0)
    return Chain(earlier.chain_start, earlier.chain.length + 1 if earlier.chain else 1)


def find_changed_blocks(items: Sequence[HashedArray], stored: StoredBlocks) -> list[ChangedBlock]:
    """The blocks that are not stored yet, and whose predecessor's chain has room for another delta."""
    changed: dict[bytes, ChangedBlock] = {}
    for item in items:
        bases = stored.by_path.get(item.path, ())
        for number, (block_hash, base) in enumerate(zip(item.hashes, bases, strict=False)):
            if block_hash not in stored.by_hash and _has_room(base, item.block_size(number)):
                changed.setdefault(block_hash, ChangedBlock(item, number, base))
    return list(changed.values())


def _has_room(base: Block, block_size: int) -> bool:
    deltas = base.chain()[1:]
    return len(deltas) < MAX_LINKS and sum(link.length for link in deltas) < _CHAIN_BYTES * block_size


def write_delta_parts(
    destination: Destination,
    items: Sequence[HashedArray],
    changed: Sequence[ChangedBlock],
    bases: BaseReader,
    placed: Collection[bytes],
) -> list[Block]:
    """Write the blocks of `items` that are not `placed`: a file of deltas for each part, and the rest compressed."""
    by_part: dict[str, list[ChangedBlock]] = defaultdict(list)
    for change in changed:
        by_part[change.item.path[0]].append(change)
    blocks: list[Block] = []
    with destination.writing(count=len(by_part)):
        for number, in_part in enumerate(by_part.values()):
            name = destination.file_name(Batch.DELTAS, number)
            blocks += _write_deltas(destination.storage, name, in_part, bases)
    # A block that gained nothing from a delta will probably be replaced at the next save too. It is kept apart from
    # the blocks that start chains, whose file could not be borrowed any more once half of it was unneeded.
    chain_starts = {block_hash for item in items for block_hash in item.hashes}
    chain_starts -= {change.hash for change in changed}
    files = plan_files(items, [*placed, *(block.hash for block in blocks)], chain_starts)
    written = destination.write_files(files, Batch.CHAIN_STARTS, compress=True)
    return blocks + [block for in_file in written for block in in_file]


def _write_deltas(storage: Storage, name: str, changed: Sequence[ChangedBlock], bases: BaseReader) -> list[Block]:
    threads = threads_for((change.item.payload for change in changed), min(CORES, 8))

    def smaller_deltas() -> Iterator[Encoded]:
        for first in range(0, len(changed), _AT_ONCE):
            batch = changed[first : first + _AT_ONCE]
            deltas = in_parallel(partial(_delta_if_smaller, bases.read(batch)), batch, threads)
            for change, delta in zip(batch, deltas, strict=True):
                if delta is not None:
                    yield change.hash, DELTA, [delta]

    written = write_encoded_file(storage, DATA, name, smaller_deltas)
    if not written:
        delete_if_possible(storage, f"{DATA}/{name}")
    base_of = {change.hash: bases.borrowed[change.base] for change in changed}
    return [msgspec.structs.replace(block, base=base_of[block.hash]) for block in written]


def _delta_if_smaller(bases: Mapping[Block, memoryview], change: ChangedBlock) -> bytes | None:
    from tensorkeep.format.delta import encode  # Imported late, since it brings in NumPy and zstd.

    item, number, base = change
    found = None
    start = number * BLOCK_SIZE
    # There is only one window. The loop must still run to its end, where `windows` checks that it has not changed.
    for block in item.windows(start, start + item.block_size(number)):
        if base not in bases or len(bases[base]) != len(block):
            return None
        delta = encode(block, bases[base], element_width(item.array))
        if _is_smaller(delta, change, block):
            found = delta
    return found


def _is_smaller(delta: bytes, change: ChangedBlock, block: memoryview) -> bool:
    if len(delta) <= _SURELY_SMALLER * change.base.chain()[0].length:
        return True
    _, compressed = compress_block(change.item.array, block)
    return len(delta) <= _CLEARLY_SMALLER * sum(map(len, compressed))
