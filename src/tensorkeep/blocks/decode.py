"""From stored bytes to a block's own, checked against its hash.

A block is decoded from its links: a block that is stored in full, and then any deltas that lead from there to it.
The codecs are imported late, since they bring in NumPy and zstd.
"""

import bisect
from collections.abc import Mapping, Sequence

from tensorkeep.blocks.spans import Target
from tensorkeep.format.index import PLANES, RAW, Block
from tensorkeep.format.seal import digest

Stored = Mapping[Block, memoryview]
"""The bytes of some blocks as they lie in their files."""


def deliver(links: Sequence[Block], stored: Stored, target: Target) -> bool:
    """Give the last link's bytes to the target. Returns False if they are damaged.

    If the first link is a delta, the target is memory that holds its base.
    """
    data = decoded(links, stored, target if isinstance(target, memoryview) else None)
    if data is not None and callable(target):
        target(data)
    return data is not None


def decoded(links: Sequence[Block], stored: Stored, memory: memoryview | None = None) -> memoryview | None:
    """The last link's bytes, in `memory` if that is given, or None if they do not match its hash.

    Damage in any link would carry over into the last, so that one hash vouches for them all.
    """
    if links[0].base is None:
        memory = _decoded_in_full(links[0], stored[links[0]], memory, will_change=len(links) > 1)
    if memory is None:
        return None
    if links[-1].base:
        from tensorkeep.format import delta

        if not all(delta.apply(stored[link], memory) for link in links if link.base):
            return None
    return memory if digest(memory) == links[-1].hash else None


def first_damaged(chain: Sequence[Block], stored: Stored) -> int:
    """The position of the first link that spoils a chain which is known to be damaged."""

    def is_spoiled_at(position: int) -> bool:
        return decoded(chain[: position + 1], stored) is None

    return bisect.bisect_left(range(len(chain) - 1), True, key=is_spoiled_at)


def _decoded_in_full(
    block: Block, stored: memoryview, memory: memoryview | None, *, will_change: bool
) -> memoryview | None:
    if block.codec == PLANES:
        from tensorkeep.format.planes import decompress

        return decompress(stored, memory)
    if block.codec != RAW:
        return None
    if memory is None:
        return memoryview(bytearray(stored)) if will_change else stored
    if len(memory) != len(stored):
        return None
    if memory is not stored:
        memory[:] = stored
    return memory
