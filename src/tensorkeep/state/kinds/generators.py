"""Random number generators: the user's own, and the global ones that every checkpoint of a run holds."""

from __future__ import annotations

import functools
import random
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tensorkeep.format.tree import Node, State, unwrap
from tensorkeep.state.kinds.kind import Kind
from tensorkeep.tensors import device_generators

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.restore.walk import Context, Restore

_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}
_MERSENNE_TWISTER_BYTES = 624 * 4

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class GeneratorKind(Kind):
    def matches(self, cls: type) -> bool:
        return issubclass(cls, GENERATORS) and not issubclass(cls, random.SystemRandom)

    def capture(self, capture: Capture, live: Any) -> Node:
        return State("generator", capture.encode(state_of(live)))

    def plan(self, restore: Restore, live: Any, node: Node, context: Context) -> None:
        plan = restore.plan
        plan.require_kind("generator", live, node, context.path)
        state = plan.decoder.load(unwrap(node))
        try:
            set_state(_blank_like(live), state)
        except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
            lines = [f"the saved state is another generator's ({error})"]
            raise plan.mismatch(context.path, lines, "Use the sort that was saved.") from None
        plan.later(functools.partial(set_state, live, state))


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        state = dict(generator.bit_generator.state)
        seeds = generator.bit_generator.seed_seq
        if isinstance(seeds, np.random.SeedSequence):  # `spawn` uses the seed sequence, so that is state too.
            state["seeds"] = seeds.state
        return state
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    version, words, gauss = generator.getstate()
    return {"version": version, "words": np.array(words, np.uint32), "gauss": gauss}


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif isinstance(generator, np.random.Generator):
        stream = {key: value for key, value in state.items() if key != "seeds"}
        if "seeds" in state:
            bits: Any = generator.bit_generator
            bits.__setstate__((stream, np.random.SeedSequence(**state["seeds"])))
        else:
            generator.bit_generator.state = stream
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate((state["version"], tuple(state["words"].tolist()), state["gauss"]))


def _blank_like(generator: Any) -> Any:
    """A generator of the same sort, on which to try a state before the real one is touched."""
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device)
    if isinstance(generator, np.random.Generator):
        return np.random.Generator(type(generator.bit_generator)(0))
    if isinstance(generator, np.random.RandomState):
        return np.random.RandomState(_BIT_GENERATORS[generator.get_state(legacy=False)["bit_generator"]](0))
    return random.Random(0)


def is_from_accelerator(state: Any) -> bool:
    """Torch's states do not name their device, but only the CPU's is large enough for a Mersenne Twister."""
    return isinstance(state, torch.Tensor) and state.nbytes < _MERSENNE_TWISTER_BYTES


def _blank_for(state: Any, device: torch.device | str = "cpu") -> Any:
    """A generator that can take this state. `device` is for one of torch's."""
    if isinstance(state, torch.Tensor):
        return torch.Generator(device)
    if "words" in state:
        return random.Random(0)
    bits = _BIT_GENERATORS[state["bit_generator"]](0)
    return np.random.RandomState(bits) if "has_gauss" in state else np.random.Generator(bits)


def new_generator(state: Any, device: torch.device | str) -> Any:
    """For a place that is empty in a fresh object, because its generator is created on first use."""
    generator = _blank_for(state, device)
    set_state(generator, state)
    return generator


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif generator is random or isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.seed(seed % 2**32)  # NumPy's legacy generators take only 32 bits.


HOST_GENERATORS: dict[str, Any] = {"python": random, "numpy": np.random, "torch": torch.default_generator}


def global_state() -> dict[str, Any]:
    """The states of all global generators. Reading them draws no number, and starts neither CUDA nor XPU."""
    state = {name: state_of(generator) for name, generator in HOST_GENERATORS.items()}
    return state | device_generators.read_states()


def set_global_state(state: dict[str, Any]) -> None:
    for name, generator in HOST_GENERATORS.items():
        set_state(generator, state[name])
    device_generators.set_states(state)
