"""What a resume must know about the streams of Hugging Face's `datasets`, which is never imported here.

A stream is a tree of stages. The state of each is exact, except that of `shuffle`: it records how far the source was
read, and not the rows that wait in the buffer.
"""

import copy
import sys
from collections.abc import Iterator
from typing import Any

from tensorkeep.state import graph
from tensorkeep.state.libraries.private import require_names, unknown_release
from tensorkeep.values.classes import is_plain_class

# The classes of the stages that matter here.
_SHUFFLE, _TAKE, _REPEAT = "BufferShuffledExamplesIterable", "TakeExamplesIterable", "RepeatExamplesIterable"


def _is_stream(value: Any) -> bool:
    module = sys.modules.get("datasets.iterable_dataset")
    if module is None or not isinstance(value, module.IterableDataset):
        return False
    require_names("datasets", value, "_ex_iterable")
    require_names("datasets", module, "_BaseExamplesIterable", _SHUFFLE, _TAKE)
    if hasattr(value, "repeat"):  # Older releases cannot repeat a stream.
        require_names("datasets", module, _REPEAT)
    return True


def _may_hold_streams(value: Any) -> bool:
    return isinstance(value, (list, tuple, dict)) or (is_plain_class(type(value)) and not _is_stream(value))


_STREAM_SEARCH = graph.Search(_may_hold_streams, max_depth=4, max_items=64, max_values=64, once=True)


def _streams_in(dataset: Any) -> list[Any]:
    """The data set itself if it is a stream, or else the streams in its attributes."""
    return [value for value, _, _ in graph.walk([dataset], _STREAM_SEARCH) if _is_stream(value)]


def shuffle_fingerprints(dataset: Any) -> list[int]:
    """For each random stage, a number that tells its seed from another. Empty if there is no shuffle buffer."""
    stages = [stage for stream in _streams_in(dataset) for stage in _stages_below(stream)]
    shuffles = [stage for stage in stages if type(stage).__name__ == _SHUFFLE]
    if not shuffles:
        return []
    require_names("datasets", shuffles[0], "generator")
    return [int(copy.deepcopy(stage.generator).integers(2**62)) for stage in stages if hasattr(stage, "generator")]


def is_finite_stream(dataset: Any) -> bool:
    """False for `repeat(None)`, and for any data set that wraps a stream, because that may loop over it unseen."""
    return _is_stream(dataset) and not _is_endless(dataset)


def rewind(dataset: Any) -> None:
    """Make streams start at their beginning. Otherwise each pass of the same epoch starts at the state last loaded."""
    for stream in _streams_in(dataset):
        stream.load_state_dict({})


def loadable_in_worker(dataset: Any, state: Any) -> Any:
    """A worker's state, made to fit the whole stream as well as the worker's shards.

    A worker loads its state into the whole stream first, and fails on a list that has entries only for its own shards.
    It then loads it into those shards, and ignores the entries that are added here.
    """
    return _padded(state, dataset.state_dict()) if _streams_in(dataset) else state


def _padded(state: Any, whole: Any, in_stream: bool = False) -> Any:
    """Extend each list in a stream's state to its length in `whole`. Other lists stay as they are."""
    if type(state) is dict and type(whole) is dict:
        in_stream = in_stream or "examples_iterable" in state
        return {key: _padded(value, whole.get(key), in_stream) for key, value in state.items()}
    if type(state) is list and type(whole) is list:
        common = [_padded(own, other, in_stream) for own, other in zip(state, whole, strict=False)]
        longer = whole if in_stream and len(whole) > len(state) else state
        return common + longer[len(common) :]
    return state


def _sources(stage: Any) -> list[Any]:
    for name in ("_ex_iterable", "ex_iterable"):
        if hasattr(stage, name):
            return [getattr(stage, name)]
    if hasattr(stage, "ex_iterables"):
        return list(stage.ex_iterables)
    stage_class = vars(sys.modules["datasets.iterable_dataset"])["_BaseExamplesIterable"]
    if any(isinstance(value, stage_class) for value in vars(stage).values()):  # It is no leaf after all.
        raise unknown_release("datasets", f"{type(stage).__name__}.ex_iterable")
    return []


def _stages_below(stage: Any) -> Iterator[Any]:
    for source in _sources(stage):
        yield source
        yield from _stages_below(source)


def _is_endless(stage: Any) -> bool:
    name = type(stage).__name__
    if name == _TAKE:
        return False
    if name == _REPEAT and stage.num_times is None:
        return True
    if getattr(stage, "stopping_strategy", None) == "first_exhausted":
        return all(map(_is_endless, _sources(stage)))
    return any(map(_is_endless, _sources(stage)))
