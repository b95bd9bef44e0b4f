"""A device without a GPU. It does all its work as late as the rules allow, so it shows a missing fence every time."""

import collections
import sys
import threading
import types

import torch

from tensorkeep.tensors import devices


class LateDevice(devices.StreamDevice):
    """It has two streams, each a queue: the training's kernels, and the copies. Its memory is the host's."""

    def __init__(self, monkeypatch, without=None):
        """`without` is a fence that does nothing, as `fences` names it."""
        super().__init__()
        self._without, self._lock = without, threading.RLock()
        self._kernels, self._copies = collections.deque(), collections.deque()
        self._storages = {}
        self.fences = set()
        self.bytes_out = self.bytes_in = 0
        self.pinned, self.unpinned_bytes = [], 0
        monkeypatch.setattr(devices, "device_of", lambda tensor: self if self.has(tensor) else devices.HOST)

    def be_the_gpu_in_use(self, monkeypatch):
        """Its kernels become those of CUDA's current stream, for the code that asks torch."""
        stream = types.SimpleNamespace(synchronize=self.finish_kernels)
        monkeypatch.setattr(devices, "devices_with_memory", lambda: [torch.device("cuda", 0)])
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)

    def take(self, tensor):
        """From now on the tensor counts as being on this device."""
        self._storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    def has(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._storages

    def launch(self, kernel):
        self._kernels.append(kernel)

    def finish_kernels(self, launched=None):
        """All that are queued, or only those among `launched`."""
        with self._lock:
            while self._kernels and (launched is None or self._kernels[0] in launched):
                self._kernels.popleft()()

    def pin(self, memory):
        self.pinned.append(range(memory.ctypes.data, memory.ctypes.data + memory.nbytes))

    def follow_caller(self):
        if self._is_present("follow_caller"):
            with self._lock:
                launched = set(self._kernels)
                self._copies.append(lambda: self.finish_kernels(launched))

    def copy(self, target, source):
        assert self.has(target) != self.has(source)
        on_host = source if self.has(target) else target
        with self._lock:
            self.bytes_in += target.nbytes * self.has(target)
            self.bytes_out += source.nbytes * self.has(source)
            if not any(on_host.data_ptr() in pinned for pinned in self.pinned):
                self.unpinned_bytes += on_host.nbytes
            self._copies.append(lambda: target.copy_(source))

    def wait(self):
        if self._is_present("wait"):
            with self._lock, torch.inference_mode():
                while self._copies:
                    self._copies.popleft()()

    def _is_present(self, name):
        fence = f"{name} in {sys._getframe(2).f_code.co_name}"
        self.fences.add(fence)
        return fence != self._without
