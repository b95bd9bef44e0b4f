"""Copy a draft's bytes into a reused host buffer, so that training may go on while they are written."""

from collections.abc import Iterable, Sequence

import msgspec
import numpy as np
import torch

from tensorkeep.blocks.parallel import CORES, in_parallel
from tensorkeep.blocks.payload import Bytes, Draft, Payload
from tensorkeep.format.index import BLOCK_SIZE
from tensorkeep.storage.direct import SECTOR
from tensorkeep.storage.pages import allocate_pages
from tensorkeep.tensors.devices import HOST, Device
from tensorkeep.tensors.memory import GatheredBytes, copy_memory, padded

_SMALL = 1 << 17
_PIECE = 32 << 20
_WORTH_A_THREAD = 4 << 20

Copy = tuple[Bytes, memoryview]
"""Live bytes, and the memory that takes them."""


class Layout(msgspec.Struct, frozen=True):
    """The places of some live payloads in the buffer."""

    frozen: dict[Payload, Payload]
    """For each live payload, the one that stands for it in the snapshot."""
    copies: dict[Payload, Copy]
    """For each live payload, the copy to make before its frozen one holds the bytes."""


class SnapshotBuffer:
    """Owns the buffer. The payloads in it are valid until the next `lay_out` or `freeze`."""

    def __init__(self) -> None:
        self.release()

    def __len__(self) -> int:
        return len(self._buffer)

    def release(self) -> None:
        self._buffer = np.empty(0, np.uint8)
        self._is_pinned = False

    def freeze(self, draft: Draft) -> Draft:
        """The same draft, with bytes that nothing can change."""
        live = live_payloads(draft)
        self.reserve(room_for(live))
        layout = self.lay_out(live)
        copy_all(list(layout.copies.values()))
        return draft.replacing(layout.frozen)

    def reserve(self, nbytes: int) -> None:
        if nbytes > len(self._buffer):
            self.release()
            self._buffer = np.frombuffer(allocate_pages(nbytes), np.uint8)

    def lay_out(self, payloads: Sequence[Payload]) -> Layout:
        """Give each payload its place in the room that was reserved. Nothing is copied yet."""
        memory, offset = self._buffer.data, 0
        layout = Layout(frozen={}, copies={})
        for payload in sorted(payloads, key=lambda payload: len(payload.data) < BLOCK_SIZE):
            source, size = payload.data, len(payload.data)
            target = memory[offset : offset + size]
            data: Bytes = target
            if isinstance(source, GatheredBytes):
                self._pin_for(source.device)
                source, data = _in_memory_order(source, target)
            layout.frozen[payload] = frozen_as(payload, data, memory if data is target else None, offset)
            layout.copies[payload] = source, target
            offset += _room(size)
        return layout

    def _pin_for(self, device: Device) -> None:
        if device.place == "stream" and not self._is_pinned:
            device.pin(self._buffer)
            self._is_pinned = True


def live_payloads(draft: Draft) -> list[Payload]:
    return [payload for payload in dict.fromkeys(draft.payloads.values()) if not payload.private and payload.data]


def room_for(payloads: Iterable[Payload]) -> int:
    return sum(_room(len(payload.data)) for payload in payloads)


def frozen_as(payload: Payload, data: Bytes, buffer: memoryview | None = None, offset: int = 0) -> Payload:
    return msgspec.structs.replace(payload, data=data, private=True, place="host", buffer=buffer, offset=offset)


def copy_all(copies: Sequence[Copy], threads: int = min(CORES, 8)) -> None:
    """The threads are our own, because torchrun limits torch to one."""
    busy: set[Device] = set()
    pieces: list[tuple[Bytes, int, memoryview]] = []
    try:
        for source, target in copies:
            if isinstance(source, GatheredBytes):
                busy.add(source.device)
                source.begin_copy(0, torch.frombuffer(target, dtype=torch.uint8))
            elif len(target) < _SMALL:
                target[:] = source[:]
            else:
                pieces += [(source, at, target[at : at + _PIECE]) for at in range(0, len(target), _PIECE)]
        pieces.sort(key=lambda piece: -len(piece[2]))
        nbytes = sum(len(target) for _, _, target in pieces)
        in_parallel(_copy_piece, pieces, min(threads, 1 + nbytes // _WORTH_A_THREAD))
    finally:
        for device in busy:
            device.wait()


def _copy_piece(piece: tuple[Bytes, int, memoryview]) -> None:
    source, start, target = piece
    copy_memory(target, source[start : start + len(target)])


def _room(nbytes: int) -> int:
    """Large payloads come first and lie on sectors, so that they are written without another copy."""
    return padded(nbytes) if nbytes < BLOCK_SIZE else nbytes + -nbytes % SECTOR


def _in_memory_order(source: GatheredBytes, memory: memoryview) -> tuple[Bytes, Bytes]:
    """What to copy into the memory, and the tensor's row-major bytes once that is done.

    A channels-last or transposed tensor is copied as it lies, and is put in row-major order in the background.
    """
    tensor = source.tensor
    if tensor.is_contiguous():
        return source, memory
    order = sorted(range(tensor.dim()), key=lambda dimension: -tensor.stride()[dimension])
    permuted = tensor.detach().permute(order)
    if not permuted.is_contiguous():
        return source, memory
    inverse = [order.index(dimension) for dimension in range(len(order))]
    copy = torch.frombuffer(memory, dtype=torch.uint8).view(tensor.dtype).view(permuted.shape)
    return GatheredBytes(permuted, source.device), GatheredBytes(copy.permute(inverse), HOST)
