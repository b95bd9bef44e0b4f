"""Which pass a Lightning Trainer wants when it begins a loop over a loader.

It counts batches and never runs a loader out, it tells only samplers of an epoch, and its `Tuner` trains without any
callback. So the loader looks at its caller, once in each pass. The door's `private.py` lists the names used here.
"""

import math
import traceback
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")


@dataclass(frozen=True)
class Turn:
    first_pass: int | None = None
    """The number of the loader's first pass in the Trainer's epoch. None where any new pass will do, as to validate."""
    done: int = 0
    """How many batches the Trainer has had in its epoch."""
    total: int = 0
    cycles: bool = False
    """Whether a loader that runs out before the epoch's end begins again."""

    def is_over(self, current_pass: int) -> bool:
        """Lightning asks for a batch even when it resumes after the last one."""
        if self.first_pass is None:
            return False
        return self.done >= self.total or (not self.cycles and current_pass != self.first_pass)


def turn_of(loader: Sized) -> Turn | None:
    """None unless a Trainer is fetching a batch now."""
    callers: list[Any] = [
        frame.f_locals.get("self")
        for frame, _ in traceback.walk_stack(None)
        if frame.f_globals.get("__name__", "").startswith(_LOOPS)
    ]
    fetcher: Any = callers[0] if callers else None
    if not hasattr(fetcher, "fetched"):  # A hook that loops over the loader by itself is inside those loops too.
        return None
    trainer = next(caller.trainer for caller in callers if hasattr(caller, "trainer"))
    combined = fetcher.combined_loader
    # Without a length, the first batch is fetched before the Trainer knows where it is.
    if not trainer.training or fetcher.length is None or not any(loader is other for other in combined.flattened):
        return Turn()
    cycles = combined._mode == "max_size_cycle"
    passes = _passes_in(fetcher.length, loader) if cycles else 1
    return Turn(trainer.current_epoch * passes, fetcher.fetched, fetcher.length, cycles)


def _passes_in(batches: int, loader: Sized) -> int:
    try:
        return math.ceil(batches / max(1, len(loader)))
    except TypeError:
        return 1
