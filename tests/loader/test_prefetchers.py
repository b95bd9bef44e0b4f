import collections
import itertools
import types
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import tensorkeep


def noisy(rows):
    return [(int(row), torch.rand(()).item()) for row in rows]


class Rows(IterableDataset):
    def rows(self):
        info = get_worker_info()
        return range(info.id, 11, info.num_workers) if info else range(11)

    def __iter__(self):
        return iter(self.rows())


class CountedRows(Rows):
    """Hands out its live state, which it goes on changing."""

    def __init__(self):
        self.state = {"done": 0}

    def __iter__(self):
        for row in self.rows()[self.state["done"] :]:
            self.state["done"] += 1
            yield row
        self.state["done"] = 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)


class OwnIteration(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def shuffled(cls=DataLoader, **options):
    return cls(range(11), 2, True, generator=torch.Generator().manual_seed(1), collate_fn=noisy, **options)


LOADERS = {
    "map-style": shuffled,
    "map-style, workers": lambda: shuffled(num_workers=2),
    "stateful": lambda: DataLoader(CountedRows(), 2, collate_fn=noisy),
    "stateful, workers": lambda: DataLoader(CountedRows(), 2, collate_fn=noisy, num_workers=2),
    "replayed": lambda: DataLoader(Rows(), 2, collate_fn=noisy),
    "replayed, workers": lambda: DataLoader(Rows(), 2, collate_fn=noisy, num_workers=2),
    "own __iter__": lambda: shuffled(OwnIteration),
}
"""Each has six batches."""


def prefetch(batches, depth):
    held = collections.deque()
    for batch in batches:
        held.append(batch)
        if len(held) > depth:
            yield held.popleft()
    yield from held


def by_epoch(run, data, seen, depth, accumulate):
    """The prefetcher drains at the end of each epoch. Yields after each save."""
    step = run.resume()
    for _ in range(data.epoch, 2):
        batches = prefetch(data, depth)
        while group := list(itertools.islice(batches, accumulate)):
            step += 1
            seen.append(group)
            run.end_step(step)
            yield
        seen.append("tail")
        run.save(step)
        yield


def endless(run, data, seen, depth, accumulate):
    """The prefetcher holds batches of the next epoch while the last of this one are trained on."""
    step = run.resume()
    batches = prefetch(iter(data.__next__, None), depth)
    while step < 14 // accumulate:
        step += 1
        seen.append(list(itertools.islice(batches, accumulate)))
        run.end_step(step)
        yield


def train(folder, loop, make, depth, accumulate, saves=None):
    torch.manual_seed(0)
    data, seen = tensorkeep.ResumableLoader(make(), prefetched=depth), []
    with tensorkeep.Run(folder, save_every=1 if saves else None) as run:
        run.track(trainer={"data": data}, seen=seen)
        list(itertools.islice(loop(run, data, seen, depth, accumulate), saves))
    data.set_epoch(99)  # This ends the workers now. Left to the garbage collector, each takes seconds.
    return seen


@pytest.mark.parametrize("loop", [by_epoch, endless])
@pytest.mark.parametrize(
    ("name", "depth", "accumulate", "saves"),
    [
        *((name, 2, 1, 1) for name in LOADERS if "workers" not in name),
        *((name, 2, 1, 5) for name in LOADERS if "workers" in name),
        *(
            ("map-style", *case)
            for case in [(1, 1, 1), (3, 1, 2), (8, 1, 1), (1, 2, 1), (3, 2, 1), (2, 4, 1), (3, 2, 2)]
        ),
    ],
)
def test_a_resume_neither_skips_nor_repeats_what_a_prefetcher_held(tmp_path, loop, name, depth, accumulate, saves):
    expected = train(tmp_path / "plain", loop, LOADERS[name], 0, accumulate)
    seen = []
    while len(seen) < len(expected):
        before, seen = seen, train(tmp_path / "run", loop, LOADERS[name], depth, accumulate, saves)
        assert len(seen) > len(before)
    assert seen == expected


def test_check_resume_passes_across_the_drain():
    def script(location):
        data, seen = tensorkeep.ResumableLoader(shuffled(), prefetched=2), []
        with tensorkeep.Run(location) as run:
            run.track(data=data, seen=seen)
            list(by_epoch(run, data, seen, 2, 1))

    assert tensorkeep.check_resume(script, stop_at=[4, 5, 6, 7], until=9) is None


def test_a_save_after_batches_too_few_for_a_step_is_between_epochs(folder):
    data = tensorkeep.ResumableLoader(DataLoader(range(5)), prefetched=1)
    with tensorkeep.Run(folder) as run:
        run.track(data=data)
        for count, _ in enumerate(prefetch(data, 1), 1):
            if count % 2 == 0:
                run.end_step(count // 2)
        run.save(2)
    assert [tensorkeep.load(folder)["data"][key] for key in ("epoch", "batches")] == [1, 0]


def test_set_epoch_drops_what_was_held():
    data = tensorkeep.ResumableLoader(shuffled(), prefetched=1)
    next(prefetch(data, 1))
    assert data.state_dict()["batches"] == 1
    data.set_epoch(1)
    assert [data.state_dict()[key] for key in ("epoch", "batches")] == [1, 0]


def test_a_drain_that_no_step_has_shown_is_announced():
    data = tensorkeep.ResumableLoader(shuffled(), prefetched=2)
    list(prefetch(data, 2))
    with pytest.warns(UserWarning, match="call run.end_step"):
        assert data.state_dict()["epoch"] == 1


def test_prefetching_before_the_resume_is_announced(folder):
    train(folder, endless, shuffled, 1, 1, saves=2)
    data = tensorkeep.ResumableLoader(shuffled(), prefetched=1)
    with tensorkeep.Run(folder) as run, pytest.warns(UserWarning, match=r"resume\(\) before the first batch"):
        run.track(trainer={"data": data}, seen=[])
        next(data)
        run.steps(10)


@pytest.mark.parametrize(
    ("part", "path"),
    [
        (lambda data: data, "part"),
        (lambda data: {"loaders": [data]}, "part/loaders/0"),
        (lambda data: tensorkeep.Attributes(types.SimpleNamespace(data=data)), "part/data"),
    ],
)
@pytest.mark.parametrize(("depth", "told", "accumulate"), [(1, 0, 1), (2, 0, 3), (2, 1, 1)])
def test_a_prefetcher_that_the_loader_does_not_know_is_announced_once(folder, part, path, depth, told, accumulate):
    data = tensorkeep.ResumableLoader(shuffled(), prefetched=told)
    with tensorkeep.Run(folder) as run, pytest.warns(UserWarning, match=f"from {path},.*prefetched={depth} ") as caught:
        run.track(part=part(data))
        list(endless(run, data, [], depth, accumulate))
    assert len(caught) == 1


@pytest.mark.parametrize(
    "batches_by_step",
    [
        pytest.param({1: 2, 2: 2, 3: 2, 4: 2}, id="accumulation"),
        pytest.param({1: 4, 2: 2, 3: 4, 4: 2, 5: 4}, id="a short step ends each epoch"),
        pytest.param({1: 5, 2: 3, 3: 4, 4: 2}, id="steps of any size"),
        pytest.param({1: 3, 2: 0, 3: 0, 4: 0}, id="a validation at the first step"),
        pytest.param({1: 7, 2: 1, 3: 1, 4: 1}, id="a whole pass before the training"),
        pytest.param({3: 3, 4: 1, 5: 1, 6: 1}, id="the first steps are not ended"),
    ],
)
def test_no_prefetcher_is_suspected_without_cause(folder, batches_by_step):
    data = tensorkeep.ResumableLoader(shuffled())
    with tensorkeep.Run(folder) as run, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.track(data=data)
        for step, batches in batches_by_step.items():
            for _ in range(batches):
                next(data)
            run.end_step(step)
    assert not caught
