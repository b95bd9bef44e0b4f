"""Write a `torch.save` file with one tensor in memory at a time.

`torch.save` wants all its tensors at once. So they lie in a mapped file, whose pages are given back as it goes on.
"""

import io
import mmap
from typing import Any

import torch

from tensorkeep.blocks.contents import Contents, Progress, StoredBytes
from tensorkeep.blocks.payload import WINDOW, windows
from tensorkeep.format.tree import Array
from tensorkeep.storage.failures import attempting
from tensorkeep.storage.locations import open_parent
from tensorkeep.transfer.exporting.torch_file import PlainDecoder
from tensorkeep.transfer.scratch import put_scratch, scratch_file

_ALIGNMENT = 64


def stream_torch_file(contents: Contents, out: str, progress: Progress) -> None:
    with attempting(f"write {out}"), scratch_file(out) as saved:
        with scratch_file(out) as tensors:
            _save(contents, tensors, saved, progress)
        put_scratch(saved, *open_parent(out))


def _save(contents: Contents, tensors: io.BufferedRandom, saved: io.BufferedRandom, progress: Progress) -> None:
    offsets: dict[object, int] = {}
    for array in contents.paths:
        if array.kind in ("tensor", "parameter") and array.nbytes and (array.tie or array) not in offsets:
            tensors.write(bytes(-tensors.tell() % _ALIGNMENT))
            offsets[array.tie or array] = tensors.tell()
            for window in windows(StoredBytes(contents, array)):
                progress(tensors.write(window))
    tensors.write(b"\0")  # An empty file cannot be mapped.
    tensors.flush()
    mapped = mmap.mmap(tensors.fileno(), 0)
    value = _MappedDecoder(contents, mapped, offsets).load(contents.tree)
    writer: Any = _ReleasingWriter(saved, mapped)
    try:
        torch.save(value, writer)
    except RuntimeError as error:
        # Torch tries to finish the archive after a failed write, and its own error then hides the cause.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


class _MappedDecoder(PlainDecoder):
    def __init__(self, contents: Contents, mapped: mmap.mmap, offsets: dict[object, int]) -> None:
        super().__init__(contents)
        self._mapped, self._offsets = mapped, offsets

    def tensor(self, array: Array, device: Any = None) -> Any:
        key = array.tie or array
        if key not in self._offsets:
            return super().tensor(array, device)
        data = memoryview(self._mapped)[self._offsets[key] :][: array.nbytes]
        return self._once(
            (key, "mapped"), lambda: torch.frombuffer(data, dtype=getattr(torch, array.dtype)).view(array.shape)
        )


class _ReleasingWriter:
    """A file for `torch.save`."""

    def __init__(self, file: io.BufferedRandom, mapped: mmap.mmap) -> None:
        self._file, self._mapped = file, mapped
        self._unreleased = 0

    def write(self, data: memoryview) -> int:
        written = self._file.write(data)
        self._unreleased += written
        if self._unreleased >= WINDOW and hasattr(mmap, "MADV_DONTNEED"):
            self._mapped.madvise(mmap.MADV_DONTNEED)
            self._unreleased = 0
        return written

    def flush(self) -> None:
        self._file.flush()
