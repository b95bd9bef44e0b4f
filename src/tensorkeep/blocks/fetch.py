"""Fetch blocks in parallel and check each against its hash."""

import errno
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

import msgspec

from tensorkeep.blocks.contents import Progress
from tensorkeep.blocks.damage import Damage, Fault
from tensorkeep.blocks.parallel import CORES, IO_THREADS, in_parallel
from tensorkeep.format.index import BLOCK_SIZE, PLANES, RAW, Block, DataFile
from tensorkeep.format.seal import MAX_JSON_BYTES, digest, hexdigest
from tensorkeep.storage.failures import attempting
from tensorkeep.storage.interface import Storage, read_range

Target = memoryview | Callable[[memoryview], None] | None
"""Memory of the block's size, a function that takes its bytes, or None if it is only to be checked."""

_SPAN = 16 * BLOCK_SIZE  # This is long enough for the kernel to read ahead, and for a request to be worth making.
_GAP = 1 << 14  # Reading so many bytes that nobody wants is cheaper than another request.
_TINY = 1 << 15


class _Span(msgspec.Struct):
    """Blocks that one read fetches."""

    file: DataFile
    start: int
    stop: int
    pieces: list[tuple[Block, Target]]


class Fetcher:
    """Remembers what it has checked, so that a block that several checkpoints share need be read only once."""

    def __init__(self, storage: Storage, folder: str, *, unreadable_is_damage: bool = False) -> None:
        """`unreadable_is_damage` is for a caller that mends what it finds. A bad sector shows as an I/O error."""
        self.storage, self._folder, self._unreadable_is_damage = storage, folder, unreadable_is_damage
        self.verified: set[Block] = set()
        self._checked_files: dict[DataFile, Damage | None] = {}

    def fetch(self, pieces: Iterable[tuple[Block, Target]], progress: Progress | None = None) -> dict[Block, Damage]:
        """Returns the blocks that are damaged. Any other failure raises."""
        by_file: dict[DataFile, list[tuple[Block, Target]]] = defaultdict(list)
        for piece in pieces:
            by_file[piece[0].file].append(piece)
        damaged: dict[Block, Damage] = {}
        spans = []
        with attempting(f"read {self.storage.location}"):
            findings = in_parallel(self.file_damage, list(by_file), IO_THREADS if self.storage.remote else 1)
            for file, damage in zip(by_file, findings, strict=True):
                if damage:
                    damaged.update((block, damage) for block, _ in by_file[file])
                else:
                    spans += _spans(sorted(by_file[file], key=lambda piece: piece[0].offset), _SPAN)
            for found in in_parallel(partial(self._read, progress), spans, self._threads(spans)):
                damaged.update(found)
        return damaged

    def check(self, blocks: Iterable[Block], progress: Progress | None = None) -> dict[Block, Damage]:
        """Read those of the blocks that are not verified yet, and return the damaged ones."""
        return self.fetch(((block, None) for block in blocks if block not in self.verified), progress)

    def file_damage(self, file: DataFile) -> Damage | None:
        """Checks the file's size and header, and none of its blocks."""
        if file not in self._checked_files:
            self._checked_files[file] = self._check_file(file)
        return self._checked_files[file]

    def trust_header(self, file: DataFile) -> None:
        """For a header that the caller has just checked itself."""
        self._checked_files[file] = None

    def _threads(self, spans: list[_Span]) -> int:
        if self.storage.remote:
            return IO_THREADS
        # The time for tiny blocks goes to the interpreter, and more threads would only fight for it.
        if sum(span.stop - span.start for span in spans) < sum(len(span.pieces) for span in spans) * _TINY:
            return 1
        # Even on few cores, some threads must keep the disk busy while others hash.
        return max(4, min(CORES, IO_THREADS))

    def _check_file(self, file: DataFile) -> Damage | None:
        name = self._folder + file.name
        try:
            size = self.storage.size(name)
            if size != file.size:
                return Damage(Fault.WRONG_SIZE, name, f"{name} has {size} bytes of {file.size}")
            is_plausible = file.header <= min(size, MAX_JSON_BYTES)
            if is_plausible and hexdigest(read_range(self.storage, name, 0, file.header)) == file.hash:
                return None
        except (FileNotFoundError, EOFError):
            return Damage(Fault.MISSING, name, f"{name} is missing")
        except OSError as error:
            return self._unreadable(name, error)
        return Damage(Fault.BAD_HEADER, name, f"the header of {name} does not match its hash")

    def _read(self, progress: Progress | None, span: _Span) -> dict[Block, Damage]:
        """A disk is read a block at a time, so that each is hashed while it is still in the processor's cache."""
        damaged: dict[Block, Damage] = {}
        for portion in [span] if self.storage.remote else _spans(span.pieces, BLOCK_SIZE):
            damaged |= self._read_at_once(portion)
        if progress:
            progress(sum(block.length for block, _ in span.pieces))
        return damaged

    def _read_at_once(self, span: _Span) -> dict[Block, Damage]:
        name = self._folder + span.file.name
        buffers, stored_bytes = _buffers_for(span)
        try:
            self.storage.read_into(name, span.file.header + span.start, buffers)
        except (FileNotFoundError, EOFError):
            missing = Damage(Fault.MISSING, name, f"{name} is missing or cut short")
            return {block: missing for block, _ in span.pieces}
        except OSError as error:
            return dict.fromkeys([block for block, _ in span.pieces], self._unreadable(name, error))
        damaged = {}
        for (block, target), stored in zip(span.pieces, stored_bytes, strict=True):
            if _deliver(block, stored, target):
                self.verified.add(block)
            else:
                damaged[block] = Damage(Fault.BAD_CONTENT, name, f"a block in {name} does not match its hash", block)
        return damaged

    def _unreadable(self, name: str, error: OSError) -> Damage:
        if not (self._unreadable_is_damage and error.errno == errno.EIO):
            raise error
        return Damage(Fault.UNREADABLE, name, f"{name} cannot be read: {error.strerror}")


def _spans(pieces: list[tuple[Block, Target]], longest: int) -> list[_Span]:
    """Join the blocks of one file that lie close together. They are given in order."""
    spans: list[_Span] = []
    span = None
    for piece in pieces:
        block = piece[0]
        stop = block.offset + block.length
        if span and (stop == span.stop or (0 <= block.offset - span.stop <= _GAP and stop - span.start <= longest)):
            span.pieces.append(piece)
            span.stop = stop
        else:
            span = _Span(block.file, block.offset, stop, [piece])
            spans.append(span)
    return spans


def _buffers_for(span: _Span) -> tuple[list[memoryview], list[memoryview]]:
    """The buffers that take the span's bytes in order, and for each piece the buffer that takes its block."""
    buffers: list[memoryview] = []
    by_piece: list[memoryview] = []
    end = span.start
    for block, target in span.pieces:
        if block.offset > end:
            buffers.append(memoryview(bytearray(block.offset - end)))
        if block.offset >= end:  # Otherwise this is the block before, wanted a second time.
            if isinstance(target, memoryview) and len(target) == block.length and block.codec == RAW:
                buffers.append(target)
            else:
                buffers.append(memoryview(bytearray(block.length)))
            end = block.offset + block.length
        by_piece.append(buffers[-1])
    return buffers, by_piece


def _deliver(block: Block, stored: memoryview, target: Target) -> bool:
    """Give the block's bytes to its target. Returns False if they are damaged."""
    if isinstance(target, memoryview):
        data = decoded(block, stored, target)
        if data is None or len(target) != len(data):
            return False
        if target is not data:
            target[:] = data
        return True
    data = decoded(block, stored)
    if data is not None and target is not None:
        target(data)
    return data is not None


def decoded(block: Block, stored: memoryview, memory: memoryview | None = None) -> memoryview | None:
    """The block's bytes, or None if what is stored does not match its hash. They may be put into `memory`."""
    data = stored if block.codec == RAW else _decompressed(block, stored, memory)
    return data if data is not None and digest(data) == block.hash else None


def _decompressed(block: Block, stored: memoryview, memory: memoryview | None) -> memoryview | None:
    from tensorkeep.format.planes import decompress  # Imported late, since it brings in NumPy and zstd.

    return decompress(stored, memory) if block.codec == PLANES else None
