"""Stand-ins for what a machine without a GPU lacks. All memory stays on the host."""

import contextlib
from unittest import mock

import torch

from tensorkeep.values.encode import Encoder


class StandInGpus:
    """The generators of `torch.cuda` or `torch.xpu`, and what its allocator tells of each device."""

    def __init__(self, monkeypatch, kind="cuda", count=4):
        self.generators = [torch.Generator() for _ in range(count)]
        self.start(used=[0])
        functions = {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "init": lambda: None,
            "device_count": lambda: count,
            "current_device": lambda: self.current,
            "current_stream": self._stream_of,
            "get_device_name": lambda index: "stand-in",
            "get_rng_state": lambda index: self.generators[index].get_state(),
            "get_rng_state_all": lambda: [generator.get_state() for generator in self.generators],
            "set_rng_state": self._set_state,
            "manual_seed_all": lambda seed: None,
            "memory_stats_as_nested_dict": lambda index: {"reserved_bytes": {"all": {"current": index in self.used}}},
        }
        for name, function in functions.items():
            monkeypatch.setattr(getattr(torch, kind), name, function)

    def start(self, used, current=0):
        """As in a new process, whose model is on the devices in `used`."""
        self.used, self.current, self.times_set = used, current, 0
        for generator in self.generators:
            generator.manual_seed(0)

    def draw(self, index):
        return torch.randint(10**9, (), generator=self.generators[index]).item()

    def _stream_of(self, device):
        assert device.index in self.used, "This would open a context on a GPU that the training does not use."
        return mock.Mock(["synchronize"])

    def _set_state(self, state, index):
        self.times_set += 1
        self.generators[index].set_state(state)


@contextlib.contextmanager
def saved_as_from_gpu(*staying):
    """A save in this block says that its tensors were on a GPU, except those in `staying`."""
    encode = Encoder.tensor

    def tensor(encoder, value):
        node = encode(encoder, value)
        if encoder.path[0] != ".rng" and not any(value is other for other in staying):
            node.device = "cuda"
        return node

    with mock.patch.object(Encoder, "tensor", tensor):
        yield
