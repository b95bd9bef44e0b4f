"""Read into memory that may hold the same or an earlier version, and fetch only what it lacks."""

from collections.abc import Sequence

from tensorkeep.blocks.contents import Request
from tensorkeep.blocks.damage import damage_error
from tensorkeep.blocks.fetch import Piece, Replay, Stored
from tensorkeep.blocks.parallel import CORES, in_parallel
from tensorkeep.blocks.reader import BlockContents
from tensorkeep.format.index import Block
from tensorkeep.format.seal import digest

MAX_DOWNLOAD = 1 << 30
"""What is lacking is downloaded before any memory changes, if it is no more than this."""


class Update:
    """Call `survey` with all requests, then `download`, and then `read` with the same requests."""

    def __init__(self, contents: BlockContents) -> None:
        self._contents = contents
        self._lacking: set[Block] = set()
        self._downloaded: Stored = {}

    def survey(self, requests: Sequence[Request]) -> None:
        """Note which blocks the requests' memory lacks, and change none of it."""
        self._lacking.update(link for replay in self._replays(requests) for link in replay.links)

    def download(self) -> None:
        if sum(block.length for block in self._lacking) <= MAX_DOWNLOAD:
            self._downloaded, unreadable = self._contents.fetcher.download(self._lacking)
            if unreadable:
                raise damage_error(self._contents.place, {damage.file: damage for damage in unreadable.values()})

    def read(self, requests: Sequence[Request]) -> None:
        """The memory is hashed again. It may have changed since the survey, and nothing else checks what is kept."""
        fetcher = self._contents.fetcher
        in_full, replays = [], []
        for replay in self._replays(requests):
            block = replay.links[-1]
            if block.base or block in self._downloaded:
                replays.append(replay)
            else:
                in_full.append((block, replay.target))
        self._contents.require_sound(requests, fetcher.fetch(in_full) | fetcher.replay(replays, self._downloaded))

    def _replays(self, requests: Sequence[Request]) -> list[Replay]:
        replays = in_parallel(_lacking_links, list(self._contents.pieces(requests)), min(CORES, 8))
        return [replay for replay in replays if replay.links]


def _lacking_links(piece: Piece) -> Replay:
    """The links of the block's chain that come after the one which the target holds. If it holds none, all of them.

    A target that takes only a part of a block is a function, and cannot be compared with a hash.
    """
    block, target = piece
    chain = block.chain()
    if isinstance(target, memoryview):
        next_link = {link.hash: position + 1 for position, link in enumerate(chain)}
        chain = chain[next_link.get(digest(target), 0) :]
    return Replay(chain, target)
