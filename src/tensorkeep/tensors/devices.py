"""All that is asked of a device: pinned memory, and copies on a stream beside the training's."""

import contextlib
import functools
import logging
import os
import queue
import weakref
from collections.abc import Callable, Iterator

import numpy as np
import torch

from tensorkeep.blocks.parallel import IO_THREADS
from tensorkeep.blocks.payload import WINDOW, Place
from tensorkeep.storage.pages import allocate_pages
from tensorkeep.tensors.device_generators import devices_with_memory

logger = logging.getLogger("tensorkeep")


class Device:
    """A device whose copies are complete when they return: the host, MPS, XPU and any other but CUDA."""

    threads = 1
    """How many may copy at once. MPS crashes if a second one does."""
    staging_size = 8 * WINDOW

    def __init__(self, place: Place) -> None:
        self.place = place

    def pin(self, memory: np.ndarray) -> None:
        """Prepare host memory for quick copies, for as long as it lives. Copies also work if that is refused."""

    def follow_caller(self) -> None:
        """Have later copies wait for the work that this thread has given the device so far."""

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Begin a copy to or from the host. Neither side may be touched until `wait` has returned."""
        target.copy_(source)

    def wait(self) -> None:
        """Return once the copies that were begun so far are complete."""

    @contextlib.contextmanager
    def staging(self) -> Iterator[torch.Tensor]:
        """Lend `staging_size` bytes of host memory."""
        yield torch.empty(self.staging_size, dtype=torch.uint8, device="cpu")


class StreamDevice(Device):
    """Copies run on a stream. Threads take turns with a small ring of pinned buffers."""

    threads = IO_THREADS
    staging_size = WINDOW

    def __init__(self) -> None:
        super().__init__("stream")
        self._ring: queue.LifoQueue[torch.Tensor | None] = queue.LifoQueue()
        for _ in range(self.threads):
            self._ring.put(None)  # A buffer is made when it is first needed.

    @contextlib.contextmanager
    def staging(self) -> Iterator[torch.Tensor]:
        buffer = self._ring.get()
        try:
            if buffer is None:
                memory = np.frombuffer(allocate_pages(self.staging_size), np.uint8)
                self.pin(memory)
                buffer = torch.from_numpy(memory)
            yield buffer
        finally:
            self._ring.put(buffer)


class Cuda(StreamDevice):
    """Every call names the device, since a new thread's default is GPU 0 and a call there would open a context."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._has_refused_pin = False

    def pin(self, memory: np.ndarray) -> None:
        """In place: `pin_memory=True` rounds up to a power of two, and never gives the memory back."""
        runtime, address, for_all_devices = torch.cuda.cudart(), memory.ctypes.data, 1
        with torch.cuda.device(self._device):
            status = runtime.cudaHostRegister(address, memory.nbytes, for_all_devices)
        if int(status) == 0:
            weakref.finalize(memory, self._unpin, runtime.cudaHostUnregister, address, os.getpid()).atexit = False
            return
        # CUDA keeps the error for this thread's next kernel, which must not be one of the training's.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self._device)
        if not self._has_refused_pin:
            self._has_refused_pin = True
            logger.warning("%s refuses to pin host memory, so copies to and from it are slower.", self._device)

    def follow_caller(self) -> None:
        with torch.cuda.device(self._device):
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        # Torch would conjugate or negate the host's side at once, before the bytes have arrived.
        is_plain = not any(tensor.is_conj() or tensor.is_neg() for tensor in (target, source))
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=is_plain)

    def wait(self) -> None:
        with torch.cuda.device(self._device):
            event = torch.cuda.Event(blocking=True)
            event.record(self._stream)
            event.synchronize()

    def _unpin(self, unregister: Callable[[int], object], address: int, process: int) -> None:
        if os.getpid() == process:  # A forked loader worker must not call CUDA.
            with torch.cuda.device(self._device):
                unregister(address)


HOST = Device("host")


class Reading:
    """The value that a tensor of one element has now. Making one does not wait for the tensor's device."""

    __slots__ = ("_arrival", "_tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        self._arrival: torch.cuda.Event | None = None
        if tensor.is_cuda:
            self._tensor = tensor.detach().to("cpu", non_blocking=True)
            self._arrival = torch.cuda.Event()
            self._arrival.record(torch.cuda.current_stream(tensor.device))
        else:
            self._tensor = tensor.detach().clone()

    @property
    def is_ready(self) -> bool:
        """Whether `read` is sure not to wait."""
        return bool(self._arrival.query()) if self._arrival else self._tensor.is_cpu

    def read(self) -> float:
        """CUDA is waited for only up to the moment of the reading."""
        if self._arrival:
            self._arrival.synchronize()
        return float(self._tensor.item())


def device_of(tensor: torch.Tensor) -> Device:
    return HOST if tensor.is_cpu else _serving(tensor.device)


def finish_queued_work() -> None:
    """Call this before live host memory is read or filled, since a copy with `non_blocking=True` may yet reach it."""
    for device in devices_with_memory():
        if device.type == "mps":  # It has one stream.
            torch.mps.synchronize()
        else:
            getattr(torch, device.type).current_stream(device).synchronize()


@functools.cache
def _serving(device: torch.device) -> Device:
    return Cuda(device) if device.type == "cuda" else Device("one thread")
