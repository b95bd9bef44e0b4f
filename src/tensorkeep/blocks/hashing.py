"""Hash a draft's blocks, and look for NaN and infinity while each is still in the processor's cache."""

from collections.abc import Iterable, Iterator, Set

import msgspec

from tensorkeep.blocks.parallel import CORES, in_batches, in_parallel
from tensorkeep.blocks.payload import WINDOW, Draft, Payload, Watch, blocks_in, neighbours, threads_for, windows
from tensorkeep.errors import CheckpointError
from tensorkeep.format.index import BLOCK_SIZE, block_count, table_order
from tensorkeep.format.model_folder import FileGroup, file_group_of
from tensorkeep.format.seal import digest
from tensorkeep.format.tree import Array, KeyPath, Node, arrays, path_text

_SMALL = 1 << 16
"""A payload up to this size is hashed in the calling thread, since threads would only fight over the interpreter."""

_INFINITY = {"float16": (2, 0x7C00), "bfloat16": (2, 0x7F80), "float32": (4, 0x7F80 << 16), "float64": (8, 0x7FF << 52)}
_INFINITY |= {"complex64": _INFINITY["float32"], "complex128": _INFINITY["float64"]}
"""For each dtype, the bytes of one number and the bits of infinity."""

FiniteBlock = tuple[bytes, str, Watch]
"""The hash of a block that was found to be finite, with the dtype that it was read as and what was looked for."""


class HashedArray(msgspec.Struct, frozen=True, eq=False, gc=False):
    array: Array
    path: KeyPath
    payload: Payload
    hashes: list[bytes]

    @property
    def file_group(self) -> FileGroup | None:
        return file_group_of(self.path)

    def block_size(self, number: int) -> int:
        return min(BLOCK_SIZE, len(self.payload.data) - number * BLOCK_SIZE)

    def windows(self, start: int, stop: int) -> Iterator[memoryview]:
        """The bytes to write.

        Live memory is hashed again after it has been written, since a change would leave a file that cannot be read.
        """
        payload = self.payload
        for at in range(start, stop, WINDOW):
            window = payload.data[at : min(at + WINDOW, stop)]
            yield window
            if not payload.private:
                self._require_unchanged(window, at)

    def _require_unchanged(self, window: memoryview, start: int) -> None:
        for number, block in enumerate(blocks_in([window]), start // BLOCK_SIZE):
            if digest(block) != self.hashes[number]:
                raise CheckpointError(
                    f"{path_text(self.path)} changed while it was being saved, so nothing was saved. Pause the thread "
                    "or process that writes to it, or use a Run's background save, which takes a copy first."
                )


class HashedDraft(msgspec.Struct, frozen=True):
    tree: Node
    arrays: list[HashedArray]
    """In the order of the block table."""
    finite: bool
    finite_blocks: Set[FiniteBlock]


_Window = tuple[Payload, int, list[bytes]]
"""A payload, where a window of it starts, and the list that takes the payload's hashes."""


class Hasher:
    """Hashes blocks from several threads, and notes whether any holds NaN or infinity."""

    def __init__(self, known_finite: Set[FiniteBlock] | None) -> None:
        """No block in `known_finite` is searched again. If that is None, no block is searched, and all pass."""
        self._known_finite = known_finite
        self.finite = True
        self.finite_blocks: set[FiniteBlock] = set()

    def hash_all(self, payloads: Iterable[Payload]) -> dict[Payload, list[bytes]]:
        hashes: dict[Payload, list[bytes]] = {}
        small: list[Payload] = []
        waiting: list[_Window] = []
        for payload in dict.fromkeys(payloads):
            size = len(payload.data)
            if payload.known_hashes is not None:
                hashes[payload] = payload.known_hashes
            elif 0 < size <= _SMALL:
                small.append(payload)
            else:
                hashes[payload] = [b""] * block_count(size)
                waiting += [(payload, start, hashes[payload]) for start in range(0, size, WINDOW)]
        # Short windows are put together, so that each task is worth a thread's while.
        batches = list(in_batches(waiting, _window_size, WINDOW))
        in_parallel(self._hash_windows, batches, threads_for(hashes, min(CORES, 8)))
        for group, data in neighbours(small):
            if len(group) == 1:
                hashes[group[0]] = [self.hash_block(group[0], data[:])]
                continue
            if self._must_search(group[0]):  # One search serves all the neighbours.
                self.finite = all(_is_finite(group[0], window) for window in windows(data))
            hashes.update((payload, [digest(payload.data[:])]) for payload in group)
        return hashes

    def _hash_windows(self, batch: list[_Window]) -> None:
        for payload, start, hashes in batch:
            window = payload.data[start : start + WINDOW]
            for number, block in enumerate(blocks_in([window]), start // BLOCK_SIZE):
                hashes[number] = self.hash_block(payload, block)

    def hash_block(self, payload: Payload, block: memoryview) -> bytes:
        block_hash = digest(block)
        if self._must_search(payload):
            key = block_hash, payload.dtype, payload.watch
            if key in (self._known_finite or ()) or _is_finite(payload, block):
                self.finite_blocks.add(key)
            else:
                self.finite = False
        return block_hash

    def _must_search(self, payload: Payload) -> bool:
        return bool(payload.watch) and self._known_finite is not None and self.finite and payload.dtype in _INFINITY


def hash_draft(draft: Draft, hasher: Hasher | None = None) -> HashedDraft:
    """Without a `hasher`, nothing is searched for NaN or infinity."""
    paths, payloads = arrays(draft.tree), draft.payloads
    hasher = hasher or Hasher(None)
    hashes = hasher.hash_all([payloads[array] for array in paths])
    hashed = [
        HashedArray(array, paths[array], payloads[array], hashes[payloads[array]]) for array in table_order(paths)
    ]
    return HashedDraft(draft.tree, hashed, hasher.finite, hasher.finite_blocks)


def _window_size(window: _Window) -> int:
    payload, start, _ = window
    return min(len(payload.data) - start, WINDOW)


def _is_finite(payload: Payload, block: memoryview) -> bool:
    import numpy as np

    width, infinity = _INFINITY[payload.dtype]
    # For few numbers a call of NumPy costs more than a look at the top byte of each exponent.
    if len(block) <= 1 << 14 and payload.dtype != "float16":
        top = block.tobytes()[width - 1 :: width]
        if 0x7F not in top and 0xFF not in top:
            return True
    limit = infinity + 1 if payload.watch == "nan" else infinity
    # Read as signed integers, the largest is the positive number of greatest magnitude; as unsigned, the negative one.
    positive, negative = (int(np.frombuffer(block, f"{kind}{width}").max()) for kind in "iu")
    return positive < limit and negative < limit + (1 << (8 * width - 1))
