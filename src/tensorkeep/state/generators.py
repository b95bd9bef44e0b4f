"""Random number generators: the user's own, and the global ones that every checkpoint of a run holds."""

import random
from typing import Any

import numpy as np
import torch

_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}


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


def blank_like(generator: Any) -> Any:
    """A generator of the same sort, on which to try a state before the real one is touched."""
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device)
    if isinstance(generator, np.random.Generator):
        return np.random.Generator(type(generator.bit_generator)(0))
    if isinstance(generator, np.random.RandomState):
        return np.random.RandomState(_BIT_GENERATORS[generator.get_state(legacy=False)["bit_generator"]](0))
    return random.Random(0)


def blank_for(state: Any) -> Any:
    """A generator that can take this state. Torch's states do not name their device, so that is taken to be the CPU."""
    if isinstance(state, torch.Tensor):
        return torch.Generator()
    if "words" in state:
        return random.Random(0)
    bits = _BIT_GENERATORS[state["bit_generator"]](0)
    return np.random.RandomState(bits) if "has_gauss" in state else np.random.Generator(bits)


def new_generator(state: Any) -> Any:
    """For a place that is empty in a fresh object, because its generator is created on first use."""
    generator = blank_for(state)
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
    """The states of all global generators. Reading them draws no number, and does not start CUDA."""
    state = {name: state_of(generator) for name, generator in HOST_GENERATORS.items()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state_all()
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def set_global_state(state: dict[str, Any]) -> None:
    for name, generator in HOST_GENERATORS.items():
        set_state(generator, state[name])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.init()  # Otherwise a seed that the script has queued would be applied later, and undo this state.
        for device, device_state in enumerate(state["cuda"][: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(device_state, device)
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])
