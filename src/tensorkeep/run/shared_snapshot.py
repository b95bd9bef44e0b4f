"""Let several saves of one step use one snapshot, as when a framework saves a step under two names."""

from tensorkeep.blocks.parallel import CORES, in_parallel
from tensorkeep.blocks.payload import Draft, Payload, are_equal, threads_for
from tensorkeep.format.index import BLOCK_SIZE
from tensorkeep.format.tree import Path, arrays
from tensorkeep.tensors.snapshot import SnapshotBuffer, frozen_as


class SharedSnapshot:
    """The bytes of a snapshot, by path. They are valid until the buffer that holds them is used again."""

    def __init__(self, frozen: Draft) -> None:
        self._by_path = _by_path(frozen)
        self._nbytes = _size(frozen)
        """What has been copied so far."""

    def extend(self, draft: Draft) -> Draft | None:
        """Freeze a draft by copying only what differs. Returns None if that would take more than one snapshot's room.

        The bytes are compared, since a callback may have changed weights in a way that leaves no other trace.
        """
        candidates = {
            payload: self._by_path[path].data for path, payload in _by_path(draft).items() if path in self._by_path
        }
        threads = threads_for(candidates, min(CORES, 8))
        verdicts = in_parallel(lambda pair: are_equal(pair[0].data, pair[1]), list(candidates.items()), threads)
        shared = {
            payload: frozen_as(payload, data)
            for (payload, data), is_equal in zip(candidates.items(), verdicts, strict=True)
            if is_equal
        }
        size = _size(draft)
        differing = size - sum(len(payload.data) for payload in shared)
        if differing and self._nbytes + differing > size + BLOCK_SIZE:
            return None
        frozen = SnapshotBuffer().freeze(draft.replacing(shared))
        self._by_path |= _by_path(frozen)
        self._nbytes += differing
        return frozen


def _by_path(draft: Draft) -> dict[Path, Payload]:
    return {path: draft.payloads[array] for array, path in arrays(draft.tree).items()}


def _size(draft: Draft) -> int:
    return sum(len(payload.data) for payload in set(draft.payloads.values()))
