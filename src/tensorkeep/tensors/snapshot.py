"""Copy a draft's bytes into a reused host buffer, so that training may go on while they are written."""

import weakref

import msgspec
import numpy as np
import torch

from tensorkeep.blocks.parallel import CORES, in_parallel
from tensorkeep.blocks.payload import Bytes, Draft, Payload
from tensorkeep.format.index import BLOCK_SIZE
from tensorkeep.storage.direct import SECTOR
from tensorkeep.storage.pages import allocate_pages
from tensorkeep.tensors.memory import GatheredBytes, padded, paired_pieces

_SMALL = 1 << 17
_PIECE = 32 << 20


class SnapshotBuffer:
    """Owns the buffer. A draft that `freeze` has returned is valid until the next call."""

    def __init__(self) -> None:
        self.release()

    def release(self) -> None:
        self._buffer = np.empty(0, np.uint8)
        self._pinned = False

    def freeze(self, draft: Draft) -> Draft:
        """The same draft, with bytes that nothing can change."""
        live = [payload for payload in dict.fromkeys(draft.payloads.values()) if not payload.private and payload.data]
        live.sort(key=lambda payload: len(payload.data) < BLOCK_SIZE)
        devices = {payload.data.tensor.device for payload in live if isinstance(payload.data, GatheredBytes)}
        gpus = [device for device in devices if device.type == "cuda"]
        self._reserve(sum(_room(len(payload.data)) for payload in live), pinned=bool(gpus))
        memory, offset = self._buffer.data, 0
        frozen: dict[Payload, Payload] = {}
        copies: list[tuple[memoryview, memoryview]] = []
        for payload in live:
            source = payload.data
            target = memory[offset : offset + len(source)]
            offset += _room(len(source))
            data: Bytes = target
            if isinstance(source, GatheredBytes):
                data = _copy_tensor(source.tensor, target, asynchronous=self._pinned and source.tensor.is_cuda)
            elif len(source) < _SMALL:
                target[:] = source[:]
            else:
                copies += [(target[at : at + _PIECE], source[at : at + _PIECE]) for at in range(0, len(source), _PIECE)]
            frozen[payload] = msgspec.structs.replace(payload, data=data, private=True)
        # The threads are our own, because torchrun limits torch to one.
        copies.sort(key=lambda copy: -len(copy[0]))
        in_parallel(_copy_memory, copies, min(CORES, 8, 1 + offset // (4 << 20)))
        for device in gpus:
            torch.cuda.current_stream(device).synchronize()
        return Draft(draft.tree, {array: frozen.get(payload, payload) for array, payload in draft.payloads.items()})

    def _reserve(self, nbytes: int, *, pinned: bool) -> None:
        if nbytes > len(self._buffer):
            # Untouched pages cost nothing, so state that has grown once gets room to grow again.
            spare = nbytes // 16 if len(self._buffer) else 0
            self.release()
            self._buffer = np.frombuffer(allocate_pages(nbytes + spare + (1 << 16)), np.uint8)
        if pinned and not self._pinned:
            _pin(self._buffer)
            self._pinned = True


def _room(nbytes: int) -> int:
    """Large payloads come first and lie on sectors, so that they are written without another copy."""
    return padded(nbytes) if nbytes < BLOCK_SIZE else nbytes + -nbytes % SECTOR


def _pin(buffer: np.ndarray) -> None:
    """Pin in place: `pin_memory=True` rounds up to a power of two, and never gives the memory back."""
    runtime, portable = torch.cuda.cudart(), 1
    torch.cuda.check_error(runtime.cudaHostRegister(buffer.ctypes.data, buffer.nbytes, portable))
    weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.ctypes.data).atexit = False


def _copy_memory(copy: tuple[memoryview, memoryview]) -> None:
    np.copyto(np.frombuffer(copy[0], np.uint8), np.frombuffer(copy[1], np.uint8))


def _copy_tensor(tensor: torch.Tensor, memory: memoryview, *, asynchronous: bool) -> Bytes:
    """Copy a tensor into the memory, and return its row-major bytes there.

    A channels-last or transposed tensor is copied as it lies, and is put in row-major order in the background.
    """
    order = sorted(range(tensor.dim()), key=lambda dimension: -tensor.stride()[dimension])
    as_it_lies = tensor.detach().permute(order)
    flat = torch.frombuffer(memory, dtype=torch.uint8)
    data: Bytes = memory
    if as_it_lies.is_contiguous() and not tensor.is_contiguous():
        back = sorted(range(len(order)), key=order.__getitem__)
        data = GatheredBytes(flat.view(tensor.dtype).view(as_it_lies.shape).permute(back))
        tensor = as_it_lies
    for source, target in paired_pieces(tensor, 0, flat):
        target.copy_(source, non_blocking=asynchronous)
    return data
