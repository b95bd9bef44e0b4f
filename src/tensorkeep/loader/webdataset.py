"""Make WebDataset's shuffle repeatable, which by default is seeded by the clock. That library is never imported."""

import random
import sys
from collections.abc import Iterator
from typing import Any

from tensorkeep.errors import StateWarning, warn
from tensorkeep.state import graph
from tensorkeep.values.classes import is_plain_class

_STAGE_SEARCH = graph.Search(
    lambda value: isinstance(value, (list, tuple)) or is_plain_class(type(value)), max_depth=6, max_items=64, once=True
)


class _GlobalRandom:
    """Draws from Python's global generator, which a pass seeds. Unlike that module, it can be sent to a worker."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(random, name)


def make_repeatable(dataset: Any) -> None:
    """What is not recognised here, as in a later release, is left to the check of the replay."""
    shuffle = getattr(sys.modules.get("webdataset.filters"), "_shuffle", None)
    if shuffle is None:
        return
    for stage in _stages(dataset):
        if stage.get("f") is shuffle and "kw" in stage:
            # Its third and fourth arguments are the generator and the seed.
            if len(stage.get("args", ())) < 3 and stage["kw"].get("rng") is None and stage["kw"].get("seed") is None:
                stage["kw"]["rng"] = _GlobalRandom()
        elif stage.get("deterministic") is False:
            warn(
                StateWarning(
                    "This WebDataset resamples its shards by the clock, so a resume will not give the batches of an "
                    "unbroken run. Begin the pipeline with ResampledShards(urls, deterministic=True)."
                )
            )


def _stages(dataset: Any) -> Iterator[dict[str, Any]]:
    """The attributes of each of WebDataset's objects in the data set."""
    for value, _, _ in graph.walk([dataset], _STAGE_SEARCH):
        if type(value).__module__.startswith("webdataset."):
            yield getattr(value, "__dict__", {})
