"""Fetch blocks in parallel and check each against its hash."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import msgspec

from tensorkeep.blocks.contents import Progress
from tensorkeep.blocks.index import PLANES, Block, DataFile
from tensorkeep.blocks.parallel import CORES, IO_THREADS, in_parallel
from tensorkeep.blocks.payload import BLOCK_SIZE
from tensorkeep.blocks.seal import MAX_JSON_BYTES, digest, hexdigest
from tensorkeep.storage.failures import attempting
from tensorkeep.storage.interface import Storage, read_range, size_if_present

Target = memoryview | Callable[[memoryview], None] | None
"""Memory of the block's size, a function that takes its bytes, or nothing if it is only to be checked."""

_SPAN = 16 * BLOCK_SIZE  # long enough for the kernel to read ahead, and for a request to pay
_GAP = 1 << 14  # reading this much too much is cheaper than another request


class _Span(msgspec.Struct):
    """Blocks that one read fetches."""

    file: DataFile
    start: int
    stop: int
    pieces: list[tuple[Block, Target]]


class Fetcher:
    def __init__(self, storage: Storage, folder: str) -> None:
        self.storage, self._folder = storage, folder
        self.verified: set[Block] = set()
        self._file_faults: dict[DataFile, str | None] = {}

    def fetch(self, pieces: Iterable[tuple[Block, Target]], progress: Progress | None = None) -> dict[Block, str]:
        """Returns the blocks that are damaged, with the cause. Any other failure raises."""
        by_file: dict[DataFile, list[tuple[Block, Target]]] = defaultdict(list)
        for piece in pieces:
            by_file[piece[0].file].append(piece)
        faults: dict[Block, str] = {}
        spans = []
        with attempting(f"read {self.storage.location}"):
            threads = IO_THREADS if self.storage.remote else 1
            for file, fault in zip(by_file, in_parallel(self.file_fault, list(by_file), threads), strict=True):
                if fault:
                    faults.update((block, fault) for block, _ in by_file[file])
                else:
                    spans += _spans(by_file[file], _SPAN)
            in_parallel(lambda span: self._read(span, faults, progress), spans, self._threads(spans))
        return faults

    def file_fault(self, file: DataFile) -> str | None:
        if file not in self._file_faults:
            self._file_faults[file] = self._check_file(file)
        return self._file_faults[file]

    def trust_header(self, file: DataFile) -> None:
        """For a header that the caller has just checked itself."""
        self._file_faults[file] = None

    def _threads(self, spans: list[_Span]) -> int:
        if self.storage.remote:
            return IO_THREADS
        # Tiny blocks are bound by the interpreter, and more threads would only fight for it.
        if sum(span.stop - span.start for span in spans) < sum(len(span.pieces) for span in spans) << 15:
            return 1
        return max(4, min(CORES, IO_THREADS))  # on few cores too: while some hash, others must keep the disk busy

    def _check_file(self, file: DataFile) -> str | None:
        name = self._folder + file.name
        size = size_if_present(self.storage, name)
        if size != file.size:
            return f"{name} is missing" if size is None else f"{name} has {size} bytes of {file.size}"
        try:
            if file.header <= min(size, MAX_JSON_BYTES) and file.hash == hexdigest(
                read_range(self.storage, name, 0, file.header)
            ):
                return None
        except (FileNotFoundError, EOFError):
            return f"{name} is missing"
        return f"the header of {name} does not match its hash"

    def _read(self, span: _Span, faults: dict[Block, str], progress: Progress | None) -> None:
        name = self._folder + span.file.name
        buffers: list[memoryview] = []
        landed: list[memoryview] = []
        end = span.start
        for block, target in span.pieces:
            if block.offset >= end:  # otherwise it is the block before, wanted again
                if block.offset > end:
                    buffers.append(memoryview(bytearray(block.offset - end)))
                direct = isinstance(target, memoryview) and len(target) == block.length and not block.codec
                buffers.append(target if direct else memoryview(bytearray(block.length)))  # type: ignore[arg-type]
                end = block.offset + block.length
            landed.append(buffers[-1])
        try:
            self.storage.read_into(name, span.file.header + span.start, buffers)
        except (FileNotFoundError, EOFError):
            faults.update((block, f"{name} is missing or cut short") for block, _ in span.pieces)
            return
        for (block, target), stored in zip(span.pieces, landed, strict=True):
            data = _decode(block, stored) if block.codec else stored
            if (
                data is None
                or digest(data) != block.hash
                or (isinstance(target, memoryview) and len(target) != len(data))
            ):
                faults[block] = f"a block in {name} does not match its hash"
                continue
            self.verified.add(block)
            if callable(target):
                target(data)
            elif target is not None and target is not data:
                target[:] = data
        if progress:
            progress(sum(block.length for block, _ in span.pieces))


def _decode(block: Block, stored: memoryview) -> memoryview | None:
    from tensorkeep.blocks.planes import decompress  # brings in NumPy and zstd

    return decompress(stored) if block.codec == PLANES else None


def _spans(pieces: list[tuple[Block, Target]], most: int) -> list[_Span]:
    spans: list[_Span] = []
    span = None
    for piece in sorted(pieces, key=lambda piece: piece[0].offset):
        block = piece[0]
        stop = block.offset + block.length
        if span and (stop == span.stop or (0 <= block.offset - span.stop <= _GAP and stop - span.start <= most)):
            span.pieces.append(piece)
            span.stop = stop
        else:
            span = _Span(block.file, block.offset, stop, [piece])
            spans.append(span)
    return spans
