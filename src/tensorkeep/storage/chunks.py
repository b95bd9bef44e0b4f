"""Tell a small file from a large one, when only its chunks are given."""

import itertools
from collections.abc import Iterable, Iterator

from tensorkeep.storage.interface import Chunk


def joined_if_small(chunks: Iterable[Chunk], limit: int) -> bytes | Iterator[Chunk]:
    """All the bytes if there are at most `limit`. Otherwise all the chunks, of which only the first have been read."""
    rest = iter(chunks)
    first = []
    size = 0
    for chunk in rest:
        first.append(chunk)
        size += len(chunk)
        if size > limit:
            return itertools.chain(first, rest)
    return b"".join(first)
