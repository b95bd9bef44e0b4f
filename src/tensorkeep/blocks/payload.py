"""Bytes on their way into blocks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Protocol

import msgspec

from tensorkeep.blocks.boxes import Box
from tensorkeep.blocks.parallel import CORES, in_parallel
from tensorkeep.blocks.seal import digest
from tensorkeep.blocks.tree import Array, Node, Path, path_text
from tensorkeep.errors import CheckpointError

BLOCK_SIZE = 1 << 20
WINDOW = 4 * BLOCK_SIZE
_TINY = 1 << 15  # hashed where it is met: threads would only fight over the interpreter

Watch = Literal["nan", "nan and infinity"] | None


class Bytes(Protocol):
    """A `memoryview`, or something that makes any range of itself on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> memoryview: ...


class Payload(msgspec.Struct, eq=False, gc=False):
    """The bytes of an array. Tied arrays have one payload."""

    data: Bytes
    dtype: str
    stable: bool = False
    """Likely to be the same at the next save. It guides which file the bytes go to, and nothing else."""
    watch: Watch = None
    """The values in it that mark a checkpoint as not finite."""
    box: Box | None = None
    """Where this rank's shard lies in the whole tensor."""
    private: bool = False
    """Nothing can change these bytes, so a background save needs no copy of them."""
    hashes: list[bytes] | None = None


class Draft(msgspec.Struct):
    """A value that is ready to be written."""

    tree: Node
    payloads: dict[Array, Payload]


def block_count(nbytes: int) -> int:
    return -(-nbytes // BLOCK_SIZE)


def windows(data: Bytes, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
    stop = len(data) if stop is None else stop
    return (data[at : min(at + WINDOW, stop)] for at in range(start, stop, WINDOW))


def windows_to_write(payload: Payload, path: Path, start: int, stop: int) -> Iterator[memoryview]:
    """Live memory is hashed again once it has been written: a change in between would leave an unreadable file."""
    for at in range(start, stop, WINDOW):
        window = payload.data[at : at + WINDOW if at + WINDOW < stop else stop]
        yield window
        for inside in () if payload.private else range(0, len(window), BLOCK_SIZE):
            if (
                payload.hashes
                and digest(window[inside : inside + BLOCK_SIZE]) != payload.hashes[(at + inside) // BLOCK_SIZE]
            ):
                raise CheckpointError(
                    f"{path_text(path)} changed while it was being saved, so nothing was saved. Pause the thread or "
                    "process that writes to it, or use a Run's background save, which takes a copy first."
                )


def hash_payloads(
    payloads: Sequence[Payload], inspect: Callable[[Payload, bytes, memoryview], None] | None = None
) -> None:
    """Fill in `hashes`. `inspect` sees each watched block while it is still in the processor's cache."""
    batches: list[list[tuple[Payload, int]]] = [[]]
    batched = 0
    for payload in dict.fromkeys(payloads):
        if payload.hashes is None:
            size = len(payload.data)
            if 0 < size <= _TINY:
                payload.hashes = [digest(block := payload.data[:])]
                if inspect and payload.watch:
                    inspect(payload, payload.hashes[0], block)
                continue
            payload.hashes = [b""] * block_count(size)
            for start in range(0, size, WINDOW):
                if batched >= WINDOW:
                    batches.append([])
                    batched = 0
                batches[-1].append((payload, start))
                batched += min(size - start, WINDOW)

    def hash_batch(batch: list[tuple[Payload, int]]) -> None:
        for payload, start in batch:
            assert payload.hashes is not None
            window = payload.data[start : start + WINDOW]
            for at in range(0, len(window), BLOCK_SIZE):
                block = window[at : at + BLOCK_SIZE]
                block_hash = payload.hashes[(start + at) // BLOCK_SIZE] = digest(block)
                if inspect and payload.watch:
                    inspect(payload, block_hash, block)

    in_parallel(hash_batch, batches, min(CORES, 8))
