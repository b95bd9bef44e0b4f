"""Copy an optimizer's tensors during the next forward and backward pass, which usually only read them.

A tensor is deferred only after it was watched once, from a save until its optimizer's next step, and kept its bytes.
From then on, version counters and a few samples of the bytes tell whether a copy can be trusted.
"""

import functools
import os
import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tensorkeep.blocks.parallel import CORES, in_parallel
from tensorkeep.blocks.payload import Payload, are_equal
from tensorkeep.tensors import devices, private_torch, shards
from tensorkeep.tensors.snapshot import Copy, Layout, copy_all

Slot = tuple[torch.Tensor, object]
"""A parameter, and the key of a tensor in its optimizer state, or None for the parameter itself."""

_LEAST_PATIENCE = 1.0
_SAMPLED_TENSORS, _SAMPLE_BYTES = 16, 1024


class Candidate(NamedTuple):
    """A tensor of an optimizer, as it was at a save."""

    slot: Slot
    tensor: torch.Tensor
    payload: Payload
    stamp: object
    """Its version counters and its address."""
    storage: torch.UntypedStorage
    """This keeps the memory alive, even if the tensor is given other `.data`."""

    @classmethod
    def of(cls, slot: Slot, tensor: torch.Tensor, payload: Payload) -> "Candidate":
        return cls(slot, tensor, payload, _stamp(tensor), _local(tensor).untyped_storage())

    @property
    def has_changed(self) -> bool:
        return _stamp(self.tensor) != self.stamp


class _Watched(NamedTuple):
    """A tensor that is watched from a save until the next step of its optimizer."""

    candidate: Candidate
    copy: Payload
    """Its bytes in the last snapshot."""

    @property
    def parameter(self) -> torch.Tensor:
        return self.candidate.slot[0]

    def is_unchanged(self) -> bool:
        """The bytes are compared as well, which shows the writes that no version counter sees."""
        return not self.candidate.has_changed and are_equal(self.candidate.payload.data, self.copy.data)


class DeferredCopy:
    """The copies that were put off. The thread that saves makes them, unless an optimizer's step comes first."""

    def __init__(self, copies: list[Copy], candidates: list[Candidate]) -> None:
        self._copies, self._candidates = copies, candidates
        # A CUDA graph changes tensors without moving their version counters, so a few bytes are compared as well.
        sampled = candidates[:: 1 + len(candidates) // _SAMPLED_TENSORS]
        self._samples = [(candidate, _sample(candidate)) for candidate in sampled]
        self._process, self._lock = os.getpid(), threading.Lock()
        self._is_settled = threading.Event()
        self.changed: list[Candidate] = []
        """Once it is settled: the tensors whose copies cannot be trusted."""

    def make(self) -> None:
        """Copy the tensors and settle the copy. The thread that saves calls this."""
        start = time.monotonic()
        self._copy(threads=min(max(CORES // 2, 1), 4))
        # A version counter moves only when its operation ends, so it is best read by the training thread, at the next
        # step. If no step comes, this wait is long enough for any operation that ran during the copy to end.
        self._is_settled.wait(max(_LEAST_PATIENCE, 10 * (time.monotonic() - start)))
        self.settle()

    def settle(self) -> None:
        """Complete the copy, and note which tensors have changed since the save. After this they are free to change."""
        if self._is_settled.is_set() or self._process != os.getpid():
            return
        self._copy(threads=min(CORES, 8))
        with self._lock:
            self.changed += [candidate for candidate in self._candidates if candidate.has_changed]
            samples = [] if self.changed else self._samples  # A tensor that has changed may have lost its memory.
            _follow_caller(candidate for candidate, _ in samples)
            self.changed += [candidate for candidate, before in samples if _sample(candidate) != before]
            self._candidates, self._samples = [], []
            self._is_settled.set()

    def _copy(self, threads: int) -> None:
        with self._lock:
            copy_all(self._copies, threads)
            self._copies = []


class Overlap:
    """Learns, for one run, which tensors stay as they are from a save until the next optimizer step."""

    def __init__(self) -> None:
        self._is_steady: dict[Slot, bool] = {}
        """For each tensor that has been watched, whether it stayed as it was."""
        self._watched: list[_Watched] = []
        self._deferred: DeferredCopy | None = None
        _hook_into_optimizers()
        _overlaps.add(self)

    def begin(self, candidates: list[Candidate], layout: Layout, *, may_defer: bool) -> DeferredCopy | None:
        """Make the layout's copies now, except those of steady tensors, which are returned as a deferred copy."""
        candidates = [candidate for candidate in candidates if candidate.payload in layout.copies]
        unsure = {candidate.payload for candidate in candidates if not self._is_steady.get(candidate.slot)}
        steady = [candidate for candidate in candidates if candidate.payload not in unsure] if may_defer else []
        later = {candidate.payload: layout.copies[candidate.payload] for candidate in steady}
        copy_all([copy for payload, copy in layout.copies.items() if payload not in later])
        unknown = [candidate for candidate in candidates if candidate.slot not in self._is_steady]
        self._watched = [_Watched(candidate, layout.frozen[candidate.payload]) for candidate in unknown]
        self._deferred = DeferredCopy(list(later.values()), steady) if later else None
        return self._deferred

    def settle(self) -> bool:
        """Complete the deferred copy. Returns whether that has just been found spoiled."""
        deferred = self._deferred
        if deferred is None:
            return False
        deferred.settle()
        if deferred.changed:  # The training has changed its ways, so the others are watched again.
            unsteady = [slot for slot, is_steady in self._is_steady.items() if not is_steady]
            unsteady += [candidate.slot for candidate in deferred.changed]
            self._is_steady = dict.fromkeys(unsteady, False)
        return bool(deferred.changed)

    def forget_snapshot(self) -> None:
        """Call this before the snapshot's memory is used again, and before a load, which is no step to learn from."""
        self.settle()
        self._watched, self._deferred = [], None

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._deferred:
            self._deferred.settle()
        if self._watched:
            stepping = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            self._judge([watched for watched in self._watched if watched.parameter in stepping])
            self._watched = [watched for watched in self._watched if watched.parameter not in stepping]

    def _judge(self, due: list[_Watched]) -> None:
        _follow_caller(watched.candidate for watched in due)
        verdicts = in_parallel(_Watched.is_unchanged, due, min(CORES, 8))
        for watched, is_unchanged in zip(due, verdicts, strict=True):
            self._is_steady[watched.candidate.slot] = is_unchanged


_overlaps: weakref.WeakSet[Overlap] = weakref.WeakSet()


def settle_before_load() -> None:
    for overlap in list(_overlaps):
        overlap.forget_snapshot()


def tensors_of(optimizers: Iterable[torch.optim.Optimizer]) -> dict[Slot, torch.Tensor]:
    """The parameters and state that are worth deferring, and whose memory is of a kind that can be watched."""
    found: dict[Slot, Any] = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if not parameter.requires_grad:
                    continue
                found[parameter, None] = parameter
                state = optimizer.state.get(parameter)
                if isinstance(state, Mapping):
                    found.update(((parameter, key), value) for key, value in state.items())
    return {slot: value for slot, value in found.items() if _is_dense(value) and value.dim()}


@functools.cache
def _hook_into_optimizers() -> None:
    """The hook stays, since taking it away would have every compiled step compiled again."""

    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for overlap in list(_overlaps):
            overlap.before_step(optimizer)

    register_optimizer_step_pre_hook(torch.compiler.disable(before_step))


def _follow_caller(candidates: Iterable[Candidate]) -> None:
    for device in {devices.device_of(_local(candidate.tensor)) for candidate in candidates}:
        device.follow_caller()


def _sample(candidate: Candidate) -> bytes:
    data = candidate.payload.data
    middle = len(data) // 2 // _SAMPLE_BYTES * _SAMPLE_BYTES
    return bytes(data[middle : middle + _SAMPLE_BYTES])


def _is_dense(value: Any) -> bool:
    local = _local(value)
    is_plain = type(local) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and local.layout == torch.strided and not (local.is_nested or local.is_inference())


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return private_torch.local_tensor(tensor) if shards.is_dtensor(tensor) else tensor


def _stamp(tensor: torch.Tensor) -> object:
    """An operation on a `DTensor` moves its own counter, and not its shard's."""
    local = _local(tensor)
    return private_torch.version_of(tensor), private_torch.version_of(local), local.data_ptr()
