"""Notice that another thread has written to the state while a snapshot was being copied.

Version counters show torch's operations, and a few samples of the bytes show large writes through `.data` or NumPy.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Sequence

import torch

from tensorkeep.blocks.payload import Payload
from tensorkeep.format.tree import arrays, path_text
from tensorkeep.state.capture import Captured
from tensorkeep.tensors import private_torch, shards

_SAMPLES = 32
_TASKS = "/proc/self/task"
_PATIENCE = 0.5
"""The most seconds to wait for a thread that the system has paused."""


class WriteWatch:
    """Make one before the copy. In a process without other threads it does nothing."""

    def __init__(self, captured: Captured, live: Sequence[Payload]) -> None:
        self._captured, self._positions = captured, _thread_positions()
        is_alone = len(sys._current_frames()) == 1
        self._tensors = [] if is_alone else list(filter(_can_be_watched, captured.tensors()))
        self._versions = list(map(_version, self._tensors))
        # Other processes write to shared memory without a lock on purpose, as in Hogwild.
        shared = {captured.payload_of(tensor) for tensor in self._tensors if _is_shared(tensor)}
        self._samples = {} if is_alone else {payload: _sample(payload) for payload in live if payload not in shared}
        self._threads = _system_threads() if self._positions else {}

    def torn(self) -> list[str]:
        """Call this after the copy. Returns the paths of what has changed."""
        # An operation that the system has paused halfway moves neither bytes nor its counter, so let it go on.
        deadline = time.monotonic() + _PATIENCE
        while True:
            may_be_paused = self._may_be_paused() and time.monotonic() < deadline
            changed = self._changed()
            if changed or not may_be_paused:
                break
            time.sleep(0.001)
        draft = self._captured.draft
        paths = arrays(draft.tree) if changed else {}
        return [path_text(path) for array, path in paths.items() if draft.payloads[array] in changed]

    def _changed(self) -> set[Payload | None]:
        versions = zip(self._tensors, self._versions, strict=True)
        changed = {self._captured.payload_of(tensor) for tensor, before in versions if _version(tensor) != before}
        return changed | {payload for payload, before in self._samples.items() if _sample(payload) != before}

    def _may_be_paused(self) -> bool:
        """Whether a thread of the script has stood still all along, while some thread has wanted a core in vain."""
        if not (self._positions and self._positions & _thread_positions()):
            return False
        before, now = self._threads, _system_threads()
        return any(is_ready and task in before and used == before[task][1] for task, (is_ready, used) in now.items())


def _thread_positions() -> set[tuple[int, int]]:
    """The instruction at which each other thread is. One inside Python's own library is waiting, not writing."""
    return {
        (id(frame), frame.f_lasti)
        for thread, frame in sys._current_frames().items()
        if thread != threading.get_ident()
        and str(frame.f_globals.get("__name__")).partition(".")[0] not in sys.stdlib_module_names
    }


def _system_threads() -> dict[str, tuple[bool, int]]:
    """For each other thread, torch's own included: whether it wants a core, and its time on one. Only Linux tells."""
    found = {}
    for task in os.listdir(_TASKS) if os.path.isdir(_TASKS) else ():
        with contextlib.suppress(OSError, IndexError), open(f"{_TASKS}/{task}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            found[task] = fields[0] == b"R", int(fields[11]) + int(fields[12])
    found.pop(str(threading.get_native_id()), None)
    return found


def _can_be_watched(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain or shards.is_dtensor(tensor)


def _version(tensor: torch.Tensor) -> object:
    """An operation on a `DTensor` moves its own counter, and not its shard's."""
    local = private_torch.version_of(private_torch.local_tensor(tensor)) if shards.is_dtensor(tensor) else 0
    return private_torch.version_of(tensor), local


def _is_shared(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not shards.is_dtensor(tensor) and tensor.is_shared()


def _sample(payload: Payload) -> bytes:
    """Nothing of a tensor that has to be gathered, since on a device that would take a copy for each."""
    data = payload.data
    if not isinstance(data, memoryview):
        return b""
    words = len(data) // 8
    if words <= _SAMPLES:
        return data.tobytes()
    return data[: 8 * words].cast("Q")[:: (words - 1) // (_SAMPLES - 1)].tobytes()
