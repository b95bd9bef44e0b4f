"""The one interface through which every kind of source is read."""

from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec

from tensorkeep.blocks.parallel import CORES, in_parallel
from tensorkeep.blocks.payload import WINDOW, Draft, Payload, threads_for, windows
from tensorkeep.errors import MismatchError
from tensorkeep.format.boxes import Box, cover, extent, overlap, slices, volume, whole, with_last_dimension
from tensorkeep.format.tree import Array, KeyPath, Node, Row, arrays, path_text

_ROW_WINDOW = 1 << 20
_MAX_ROW_WINDOWS = 32

Progress = Callable[[int], None]
"""Told the number of bytes that were just dealt with, from any thread."""


def no_progress(nbytes: int) -> None:
    """The `Progress` of a caller that shows none."""


class Request(msgspec.Struct, gc=False):
    """Fill `target` with the row-major bytes of an array, or of a box of it, from `start` on."""

    array: Array
    target: memoryview
    start: int = 0
    box: Box | None = None


class Contents(Protocol):
    """A tree of values, and the means to read its arrays. `place` names the source in messages."""

    tree: Node
    paths: dict[Array, KeyPath]
    place: str

    def check_size(self, array: Array) -> None:
        """Raise unless the source can hold as many bytes as the array declares."""

    def read(self, requests: Sequence[Request]) -> None:
        """Raises `DamagedError`, naming the tensors, if any byte is not what was saved."""

    def hashes(self, array: Array) -> list[bytes] | None:
        """The array's block hashes, where they are known without reading it."""


class StoredBytes:
    """An array of a source, read on demand."""

    def __init__(self, contents: Contents, array: Array) -> None:
        self._contents, self._array = contents, array

    def __len__(self) -> int:
        return self._array.nbytes

    def __getitem__(self, span: slice, /) -> memoryview:
        import numpy as np

        start, stop, _ = span.indices(len(self))
        target = np.empty(stop - start, np.uint8).data
        self._contents.read([Request(self._array, target, start)])
        return target


class RowCache:
    """Reads the rows of packed lists. Thousands lie in one block, which would otherwise be read and hashed for each."""

    def __init__(self) -> None:
        self._windows: dict[tuple[Array, int], memoryview] = {}

    def serve(self, contents: Contents, requests: Sequence[Request]) -> list[Request]:
        """Fill the requests for rows. Returns what is left to read, which is all of stored arrays."""
        left = []
        for request in requests:
            row, target = request.array, request.target
            if not isinstance(row, Row):
                left.append(request)
            elif request.box is not None:
                offsets, sizes = request.box
                left.append(Request(row.stack, target, request.start, ((row.at, *offsets), (1, *sizes))))
            elif target:
                size = max(1, _ROW_WINDOW // row.nbytes) * row.nbytes
                number, start = divmod(row.at * row.nbytes + request.start, size)
                target[:] = self._window(contents, row.stack, number, size)[start : start + len(target)]
        return left

    def _window(self, contents: Contents, stack: Array, number: int, size: int) -> memoryview:
        window = self._windows.get((stack, number))
        if window is None:
            if len(self._windows) >= _MAX_ROW_WINDOWS:
                self._windows.clear()
            window = self._windows[stack, number] = StoredBytes(contents, stack)[number * size : (number + 1) * size]
        return window


class DraftContents:
    """A value that is not in blocks: one in memory, or in another tool's file."""

    def __init__(self, draft: Draft, place: str) -> None:
        self.tree, self.place, self.paths = draft.tree, place, arrays(draft.tree)
        self.payloads = draft.payloads
        self._rows = RowCache()

    def check_size(self, array: Array) -> None:
        """There is nothing to check: whoever made the draft has given each array its bytes."""

    def hashes(self, array: Array) -> list[bytes] | None:
        return None

    def read(self, requests: Sequence[Request]) -> None:
        requests = self._rows.serve(self, requests)
        if not requests:
            return
        threads = min(CORES, 4, 1 + sum(len(request.target) for request in requests) // WINDOW)
        in_parallel(self._read, requests, threads_for((self.payloads[request.array] for request in requests), threads))

    def _read(self, request: Request) -> None:
        payload, target, done = self.payloads[request.array], request.target, 0
        if payload.boxes is not None and payload.boxes != (request.box or whole(request.array.shape),):
            raise MismatchError(f"{self.place} has only a shard of {path_text(self.paths[request.array])}.")
        if payload.boxes is None and request.box is not None:
            _read_box(payload, request, request.box)
        else:
            for window in windows(payload.data, request.start, request.start + len(target)):
                target[done : done + len(window)] = window
                done += len(window)


def in_bytes(box: Box, array: Array) -> Box:
    """The box with one more dimension: the bytes of an element."""
    return with_last_dimension(box, array.nbytes // max(1, volume(whole(array.shape))))


def _read_box(payload: Payload, request: Request, box: Box) -> None:
    """Reads only the windows that the box reaches into."""
    import numpy as np

    everything = in_bytes(whole(request.array.shape), request.array)
    target = np.frombuffer(request.target, np.uint8)
    for piece in cover(in_bytes(box, request.array), request.start, request.start + len(target)):
        memory, target = target[: volume(piece)].reshape(piece[1]), target[volume(piece) :]
        first, last = extent(piece, everything)
        for start in range(first, last, WINDOW):
            stop = min(start + WINDOW, last)
            source = np.frombuffer(payload.data[start:stop], np.uint8)
            for held in cover(everything, start, stop):
                common = overlap(held, piece)
                if common:
                    memory[slices(common, piece)] = source[: volume(held)].reshape(held[1])[slices(common, held)]
                source = source[volume(held) :]
