"""Copy a draft's bytes into a reused host buffer, so that training may go on while they are written."""

import weakref

import numpy as np
import torch

from tensorkeep.blocks.parallel import CORES, in_parallel
from tensorkeep.blocks.payload import BLOCK_SIZE, Draft, Payload
from tensorkeep.storage.direct import SECTOR
from tensorkeep.storage.pages import allocate_pages
from tensorkeep.values.memory import GatheredBytes, padded, paired_pieces

_SMALL = 1 << 17
_PIECE = 32 << 20


class Snapshots:
    """Owns the buffer. A draft that it has frozen is valid until the next `freeze`."""

    def __init__(self) -> None:
        self.release()

    def release(self) -> None:
        self._buffer = np.empty(0, np.uint8)
        self._pinned = False

    def freeze(self, draft: Draft) -> Draft:
        payloads = [p for p in dict.fromkeys(draft.payloads.values()) if not p.private and len(p.data)]
        devices = {p.data.tensor.device for p in payloads if isinstance(p.data, GatheredBytes)}
        gpus = [device for device in devices if device.type == "cuda"]
        payloads.sort(key=lambda payload: len(payload.data) < BLOCK_SIZE)
        self._reserve(sum(_room(len(payload.data)) for payload in payloads), pinned=bool(gpus))
        memory, offset = self._buffer.data, 0
        copies: list[tuple[memoryview, memoryview]] = []
        for payload in payloads:
            source = payload.data
            target = payload.data = memory[offset : offset + len(source)]
            payload.private = True
            offset += _room(len(source))
            if isinstance(source, GatheredBytes):
                _copy_tensor(source.tensor, target, payload, asynchronous=self._pinned and source.tensor.is_cuda)
            elif len(source) < _SMALL:
                target[:] = source[:]
            else:
                copies += [(target[at : at + _PIECE], source[at : at + _PIECE]) for at in range(0, len(source), _PIECE)]
        # Threads of our own: torchrun limits torch's to one.
        copies.sort(key=lambda copy: -len(copy[0]))
        in_parallel(_copy_memory, copies, min(CORES, 8, 1 + offset // (4 << 20)))
        for device in gpus:
            torch.cuda.current_stream(device).synchronize()
        return draft

    def _reserve(self, nbytes: int, *, pinned: bool) -> None:
        if nbytes > len(self._buffer):
            grown = len(self._buffer) > 0
            self.release()
            # Untouched pages cost nothing, so state that has grown once gets room to grow again.
            self._buffer = np.frombuffer(allocate_pages(nbytes + (nbytes // 16 if grown else 0) + (1 << 16)), np.uint8)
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


def _copy_tensor(tensor: torch.Tensor, memory: memoryview, payload: Payload, *, asynchronous: bool) -> None:
    """A channels-last or transposed tensor is copied as it lies, and put in row-major order in the background."""
    order = sorted(range(tensor.dim()), key=lambda dimension: -tensor.stride()[dimension])
    as_it_lies = tensor.detach().permute(order)
    flat = torch.frombuffer(memory, dtype=torch.uint8)
    if as_it_lies.is_contiguous() and not tensor.is_contiguous():
        back = sorted(range(len(order)), key=order.__getitem__)
        payload.data = GatheredBytes(flat.view(tensor.dtype).view(as_it_lies.shape).permute(back))
        tensor = as_it_lies
    for source, target in paired_pieces(tensor, 0, flat):
        target.copy_(source, non_blocking=asynchronous)
