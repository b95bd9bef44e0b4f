"""A copy of the last save's blocks, which spares reading them back to take the next save's differences."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tensorkeep.blocks.hashing import HashedArray
from tensorkeep.blocks.parallel import CORES, in_parallel
from tensorkeep.blocks.payload import threads_for
from tensorkeep.format.index import BLOCK_SIZE
from tensorkeep.format.seal import digest
from tensorkeep.format.tree import KeyPath

if TYPE_CHECKING:
    import numpy as np


class _Kept(NamedTuple):
    data: "np.ndarray"
    hashes: list[bytes]
    """Of the blocks as they are in `data`."""


class KeptBases:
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
