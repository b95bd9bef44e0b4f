"""Read arrays, ranges and boxes out of blocks."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

from tensorkeep.blocks.boxes import Box, cover, extent, overlap, slices, volume, whole
from tensorkeep.blocks.contents import Progress, Request, in_bytes
from tensorkeep.blocks.fetch import Fetcher, Target
from tensorkeep.blocks.index import Block, Index
from tensorkeep.blocks.payload import BLOCK_SIZE, block_count
from tensorkeep.blocks.tree import Array, path_text
from tensorkeep.errors import DamagedError, bullet_lines

_Pieces = Iterator[tuple[Block, Target]]


class BlockContents:
    """A checkpoint in tensorkeep's own format."""

    def __init__(self, index: Index, fetcher: Fetcher) -> None:
        self.index, self.fetcher = index, fetcher
        self.tree, self.paths, self.place = index.tree, index.paths, index.place

    def check_size(self, array: Array) -> None:
        if array.shard is None:
            self.index.blocks(array)
        elif sum(map(volume, self.index.boxes(array))) != volume(whole(array.shape)):
            raise DamagedError(f"{self.place} is damaged: the shards of {path_text(self.paths[array])} leave gaps")

    def hashes(self, array: Array) -> list[bytes] | None:
        return [block.hash for block in self.index.blocks(array)] if array.shard is None else None

    def read(self, requests: Sequence[Request]) -> None:
        faults = self.fetcher.fetch(piece for request in requests for piece in self._pieces(request))
        if faults:
            raise damage_error(
                self.place,
                {
                    path_text(self.paths[request.array]): faults[block]
                    for request in requests
                    for block, _ in self._pieces(request)
                    if block in faults
                },
            )

    def used_blocks(self, parts: Collection[str] | None) -> list[tuple[str, list[Block]]]:
        """Every rank's blocks, by tensor."""
        views = (
            self.index.view(rank) if rank != self.index.rank else self.index
            for rank in range(len(self.index.root.tables))
        )
        return [
            (path_text(path), view.own_blocks(array))
            for view in views
            for array, path in view.paths.items()
            if parts is None or path[0] in parts
        ]

    def find_damage(self, parts: Collection[str] | None = None, progress: Progress | None = None) -> dict[str, str]:
        """Check all but the blocks that the fetcher has seen. Returns causes by tensor."""
        users = self.used_blocks(parts)
        unseen = {block for _, blocks in users for block in blocks} - self.fetcher.verified
        faults = self.fetcher.fetch(((block, None) for block in unseen), progress)
        return {name: faults[block] for name, blocks in users for block in blocks if block in faults}

    def _pieces(self, request: Request) -> _Pieces:
        array, target = request.array, request.target
        if array.shard is None and request.box is None:
            blocks = self.index.blocks(array)
            if len(blocks) == 1 and len(target) == array.nbytes:
                yield blocks[0], target
            else:
                yield from _range_pieces(blocks, array.nbytes, request.start, target)
            return
        shards = self.index.boxes(array)
        wanted = in_bytes(request.box or whole(array.shape), array)
        for region in cover(wanted, request.start, request.start + len(target)):
            memory, target = target[: volume(region)], target[volume(region) :]
            for box, rank in shards.items():
                shard = in_bytes(box, array)
                if common := overlap(region, shard):
                    yield from _box_pieces(self.index.shard_blocks(array, box, rank), shard, common, region, memory)


def damage_error(place: str, damage: dict[str, str]) -> DamagedError:
    return DamagedError(f"{place} is damaged:{bullet_lines(f'{name}: {cause}' for name, cause in damage.items())}")


def _range_pieces(blocks: list[Block], nbytes: int, start: int, target: memoryview) -> _Pieces:
    stop = start + len(target)
    for number in range(start // BLOCK_SIZE, block_count(stop)):
        begin, end = number * BLOCK_SIZE, min((number + 1) * BLOCK_SIZE, nbytes)
        memory = target[max(begin - start, 0) : end - start]
        yield blocks[number], memory if len(memory) == end - begin else partial(_copy, memory, max(start - begin, 0))


def _copy(target: memoryview, skip: int, block: memoryview) -> None:
    target[:] = block[skip : skip + len(target)]


def _box_pieces(blocks: list[Block], shard: Box, common: Box, region: Box, memory: memoryview) -> _Pieces:
    """Fill the part `common` of `memory`, which holds `region`, from the blocks of `shard`."""
    (start, stop), (at, end) = extent(common, shard), extent(common, region)
    if stop - start == end - at == volume(common):
        yield from _range_pieces(blocks, volume(shard), start, memory[at:end])
        return
    for number in range(start // BLOCK_SIZE, block_count(stop)):
        held = list(cover(shard, number * BLOCK_SIZE, min((number + 1) * BLOCK_SIZE, volume(shard))))
        if any(overlap(box, common) for box in held):
            yield blocks[number], partial(_scatter, held, region, memory)


def _scatter(held: list[Box], region: Box, memory: memoryview, block: memoryview) -> None:
    import numpy as np

    source, target = np.frombuffer(block, np.uint8), np.frombuffer(memory, np.uint8).reshape(region[1])
    for box in held:
        if common := overlap(box, region):
            target[slices(common, region)] = source[: volume(box)].reshape(box[1])[slices(common, box)]
        source = source[volume(box) :]
