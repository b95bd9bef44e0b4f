"""The global generators of accelerators.

Their states are kept on the host, so reading or setting one opens no context on its GPU.
"""

import contextlib
from typing import Any

import torch

_INDEXED = ("cuda", "xpu")
"""The kinds that have a generator for each device. MPS has one device."""


def read_states() -> dict[str, Any]:
    """The states by kind of device, and under `in_use` which of them matter. This starts neither CUDA nor XPU."""
    states: dict[str, Any] = {}
    for kind in _INDEXED:
        backend = getattr(torch, kind)
        if backend.is_initialized():
            states[kind] = backend.get_rng_state_all()
            states.setdefault("in_use", {})[kind] = _indices_in_use(backend)
    if torch.backends.mps.is_available():
        states["mps"] = torch.mps.get_rng_state()
    return states


def set_states(states: dict[str, Any]) -> None:
    for kind in _INDEXED:
        backend = getattr(torch, kind)
        if kind in states and backend.is_available():
            _set_indexed(backend, states[kind], states.get("in_use", {}).get(kind, []))
    if "mps" in states and torch.backends.mps.is_available():
        torch.mps.set_rng_state(states["mps"].cpu())


def device_in_use(kind: str) -> torch.device | None:
    """The device of this kind that the process works on. None if it has not begun to use one."""
    if kind in _INDEXED and getattr(torch, kind).is_initialized():
        return torch.device(kind, _indices_in_use(getattr(torch, kind))[0])
    if kind == "mps" and torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        return torch.device(kind)
    return None


def devices_with_memory() -> list[torch.device]:
    """Those on which torch holds memory. A call to any other might open a context there."""
    started = [kind for kind in _INDEXED if getattr(torch, kind).is_initialized()]
    found = [torch.device(kind, index) for kind in started for index in _indices_with_memory(getattr(torch, kind))]
    mps = device_in_use("mps")
    return [*found, mps] if mps else found


def _set_indexed(backend: Any, states: list[torch.Tensor], saved_in_use: list[int]) -> None:
    backend.init()  # Otherwise a seed that the script has queued would be applied later, and undo these states.
    by_index = dict(enumerate(states[: backend.device_count()]))
    for saved, live in _moves(saved_in_use, _indices_in_use(backend)):
        by_index[live] = states[saved]
    for index, state in by_index.items():
        # Setting a generator reseeds the dropout of cuDNN's recurrent layers, even if its state stays the same.
        if not torch.equal(backend.get_rng_state(index), state.cpu()):
            backend.set_rng_state(state.cpu(), index)


def _moves(saved: list[int], live: list[int]) -> list[tuple[int, int]]:
    """Pair the devices that were in use at the save with those in use now, if the training has moved to others.

    If devices were only added, or only dropped, nothing has moved.
    """
    if set(saved) <= set(live) or set(live) <= set(saved):
        return []
    return list(zip(saved, live, strict=False))


def _indices_in_use(backend: Any) -> list[int]:
    """The devices on which torch holds memory, the current one first. If there are none, the current one.

    The current one alone would not do, since `model.to("cuda:1")` does not change it.
    """
    current = backend.current_device()
    return sorted(_indices_with_memory(backend), key=lambda index: index != current) or [current]


def _indices_with_memory(backend: Any) -> list[int]:
    used = []
    with contextlib.suppress(RuntimeError):  # An allocator that the user has plugged in keeps no statistics.
        for index in range(backend.device_count()):
            # `memory_reserved` flattens and sorts all the statistics, and this may run after every batch.
            statistics = backend.memory_stats_as_nested_dict(index)
            if statistics and statistics["reserved_bytes"]["all"]["current"]:
                used.append(index)
    return used
