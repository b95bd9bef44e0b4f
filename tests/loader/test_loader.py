import gc
import itertools
import random
import weakref

import numpy as np
import pytest
import torch
from support import resumed
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
    get_worker_info,
)

import tensorkeep


def augmented(index):
    return torch.tensor([index, random.random(), np.random.rand(), torch.rand(()).item()])


class Noisy(Dataset):
    def __init__(self, length=10):
        self.length, self.loaded, self.transform = length, [], {"rng": np.random.default_rng()}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.cat([augmented(index), torch.tensor([self.transform["rng"].random()])])


class Stream(IterableDataset):
    def indices(self):
        info = get_worker_info()
        return range(info.id, 11, info.num_workers) if info else range(11)

    def __iter__(self):
        return map(augmented, self.indices())


class StatefulStream(Stream):
    done = loaded = 0

    def __iter__(self):
        for index in self.indices()[self.done :]:
            self.done, self.loaded = self.done + 1, self.loaded + 1
            yield augmented(index)
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Reshuffling(StatefulStream):
    """Its state leaves out how far the epoch has got, but decides the epoch's order."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return map(augmented, random.Random(self.passes).sample(range(11), 11))

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class Lazy:
    """Draws from the global generator as it goes."""

    def __iter__(self):
        return (random.randrange(10) for _ in range(10))


class OwnIteration(DataLoader):
    def __iter__(self):
        return (batch + 1 for batch in super().__iter__())


class OwnOrder(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Wrapping(DataLoader):
    def __init__(self, inner):
        super().__init__(range(1))
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


class ByEpoch(Noisy):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return torch.tensor([index, self.epoch])


class Sharded(IterableDataset):
    """Every worker shuffles alike, and takes its share."""

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def __iter__(self):
        info, order = get_worker_info(), self.rng.sample(range(11), 11)
        return iter(order[info.id :: info.num_workers] if info else order)


LOADERS = {
    "data by epoch": lambda: DataLoader(ByEpoch(), 3, num_workers=1, persistent_workers=True),
    "stream with a generator": lambda: DataLoader(Sharded(1), 3),
    "stream with a generator, workers": lambda: DataLoader(Sharded(1), 3, num_workers=2),
    "own __iter__ and generator": lambda: OwnOrder(
        range(10), 3, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "own __iter__, persistent": lambda: OwnOrder(Stream(), 3, num_workers=1, persistent_workers=True),
    "wrapping": lambda: Wrapping(
        DataLoader(range(10), 3, True, generator=torch.Generator(), num_workers=1, persistent_workers=True)
    ),
    "in order": lambda: DataLoader(Noisy(), 3),
    "shuffled": lambda: DataLoader(Noisy(), 3, shuffle=True),
    "own generator": lambda: DataLoader(Noisy(), 3, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "workers": lambda: DataLoader(Noisy(), 3, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Noisy(), 3, shuffle=True, num_workers=2, persistent_workers=True),
    "unbatched": lambda: DataLoader(Noisy(4), None, shuffle=True),
    "distributed": lambda: DataLoader(data := Noisy(20), 3, sampler=DistributedSampler(data, 2, 1)),
    "weighted": lambda: DataLoader(Noisy(), batch_sampler=BatchSampler(WeightedRandomSampler([1] * 10, 10), 3, False)),
    "lazy sampler": lambda: DataLoader(Noisy(), 3, sampler=Lazy()),
    "stream": lambda: DataLoader(Stream(), 3),
    "stream, workers": lambda: DataLoader(Stream(), 3, num_workers=2),
    "stateful": lambda: DataLoader(StatefulStream(), 3),
    "stateful, workers": lambda: DataLoader(StatefulStream(), 3, num_workers=2),
    "own __iter__": lambda: OwnIteration(Stream(), 3),
}


def events(folder, make, seed, stop_after=None, **options):
    """Three epochs of four batches, each with the training's own draw, and each epoch's tail."""
    torch.manual_seed(seed)
    data, seen = tensorkeep.ResumableLoader(make(), **options), []
    with tensorkeep.Run(folder) as run:
        run.track(data=data, seen=seen)
        run.resume()
        for epoch in range(data.epoch, 3):
            data.set_epoch(epoch)
            for event in itertools.chain((batch.tolist() for batch in data), ["tail"]):
                seen.append((event, torch.rand(()).item()))
                if len(seen) == stop_after:
                    run.save(len(seen))
                    return seen
    return seen


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_resuming_mid_epoch_on_the_last_batch_and_on_the_boundary(tmp_path, make):
    unbroken = events(tmp_path / "unbroken", make, 0)
    assert len(unbroken) == 15 and unbroken[0][0] != unbroken[5][0]
    for seed, stop in enumerate([1, 7, 8, 9, 10]):
        events(tmp_path / "interrupted", make, seed, stop)
    assert events(tmp_path / "interrupted", make, 99) == unbroken


def test_a_loader_is_freed_with_its_run_and_needs_no_collection(folder):
    def make():
        loaders.append(weakref.ref(loader := DataLoader(Noisy(), 3)))
        return loader

    loaders = []
    gc.disable()
    try:
        events(folder, make, 0, 2)
        assert [loader() for loader in loaders] == [None]
    finally:
        gc.enable()


@pytest.mark.parametrize("make", [lambda: DataLoader(Reshuffling(), 3), LOADERS["stateful, workers"]])
def test_a_replay_begins_from_the_state_that_the_epoch_began_with(tmp_path, make):
    for seed, stop in enumerate([1, 7, 8, 9, 10]):
        events(tmp_path / "run", make, seed, stop, replay=True)
    assert events(tmp_path / "run", make, 99, replay=True) == events(tmp_path / "unbroken", make, 0, replay=True)


@pytest.mark.parametrize("name", ["stateful", "stateful, workers"])
def test_replay_may_change_at_any_resume(tmp_path, name):
    for stop, replay in ((2, False), (3, True), (5, True), (7, False), (10, False), (12, True)):
        events(tmp_path / "run", LOADERS[name], 0, stop, replay=replay)
    assert events(tmp_path / "run", LOADERS[name], 1) == events(tmp_path / "unbroken", LOADERS[name], 0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("stream", {"replay": False}, "needs state_dict"),
        ("own __iter__", {"replay": False}, "can only be replayed"),
        ("in order", {"prefetched": -1}, "negative"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        tensorkeep.ResumableLoader(LOADERS[name](), **options)


def test_data_that_ends_during_its_replay_is_announced(folder):
    saved, fresh = (tensorkeep.ResumableLoader(DataLoader(Stream())) for _ in range(2))
    fresh.dataset.indices = lambda: range(1)
    next(saved), next(saved)
    resumed(folder, {"data": saved}, {"data": fresh})
    with pytest.warns(UserWarning, match="ended after 1 of the 2 batches"):
        assert list(fresh) == []


def test_a_stream_that_began_on_another_number_of_ranks_is_announced():
    saved, fresh = (tensorkeep.ResumableLoader(DataLoader(Stream())) for _ in range(2))
    next(saved)
    state = saved.state_dict()
    state["detail"]["ranks"] = 2
    with pytest.warns(UserWarning, match="began on 2 ranks, so on 1"):
        fresh.load_state_dict(state)


def test_the_number_of_workers_may_change(tmp_path):
    for stop, name in ((2, "workers"), (7, "shuffled")):
        events(tmp_path / "run", LOADERS[name], 0, stop)
    assert events(tmp_path / "run", LOADERS["persistent"], 1) == events(tmp_path / "unbroken", LOADERS["shuffled"], 0)


def test_a_stream_refuses_another_number_of_workers_mid_epoch(folder):
    events(folder, LOADERS["stream, workers"], 0, 2)
    with pytest.raises(tensorkeep.MismatchError, match="num_workers=2"):
        events(folder, LOADERS["stream"], 0)


def test_no_skipped_sample_is_loaded(folder):
    saved, fresh = (
        {name: tensorkeep.ResumableLoader(LOADERS[name]()) for name in ("shuffled", "stateful")} for _ in range(2)
    )
    for data in [*saved.values()] * 2:
        next(data)
    resumed(folder, saved, fresh)
    assert all(torch.equal(next(fresh[name]), next(saved[name])) for name in saved)
    assert len(fresh["shuffled"].dataset.loaded) == fresh["stateful"].dataset.loaded == 3


def test_epochs_advance_only_when_exhausted_and_next_is_endless():
    data = tensorkeep.ResumableLoader(loader := LOADERS["distributed"]())
    next(iter(data))
    assert (data.epoch, len(list(data)), data.epoch, len(data)) == (0, 3, 1, 4)
    assert len([next(data) for _ in range(9)]) == 9 and data.epoch == loader.sampler.epoch == 3
    with pytest.raises(tensorkeep.CheckpointError, match="no batch"):
        next(tensorkeep.ResumableLoader(DataLoader(Noisy(), 11, drop_last=True)))


def test_worker_init_fn_sees_the_users_data_set():
    def start(worker):
        get_worker_info().dataset.transform["rng"] = type("Fixed", (), {"random": lambda _: 7.0})()

    assert next(tensorkeep.ResumableLoader(DataLoader(Noisy(), num_workers=1, worker_init_fn=start)))[0, -1] == 7


def test_spawned_workers_give_the_same_batches():
    def batches(**workers):
        torch.manual_seed(0)
        return torch.cat(list(tensorkeep.ResumableLoader(DataLoader(range(9), 2, shuffle=True, **workers))))

    assert torch.equal(batches(num_workers=1, multiprocessing_context="spawn"), batches())


def test_another_batch_size_goes_on_in_samples(folder):
    saved, fresh = (tensorkeep.ResumableLoader(DataLoader(range(20), size, shuffle=True)) for size in (3, 5))
    before = torch.cat([next(saved), next(saved)])
    with pytest.warns(UserWarning, match="carries over in samples"):
        resumed(folder, {"data": saved}, {"data": fresh})
    assert sorted(torch.cat([before, *fresh]).tolist()) == list(range(20))


def test_a_sampler_that_cannot_be_repeated_is_announced(folder):
    saved, fresh = (tensorkeep.ResumableLoader(DataLoader(range(4), sampler=order)) for order in ([0, 1, 2], [2, 1, 0]))
    next(saved)
    resumed(folder, {"data": saved}, {"data": fresh})
    with pytest.warns(UserWarning, match="does not give epoch 0 the order"):
        next(fresh)


def test_workers_that_shuffle_alike_still_split_the_data():
    data = tensorkeep.ResumableLoader(DataLoader(Sharded(0), 3, num_workers=2))
    epochs = [torch.cat(list(data)).tolist() for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(11)) and epochs[0] != epochs[1]


def test_an_epoch_that_is_empty_because_the_last_was_not_exhausted_is_announced():
    first, second = (tensorkeep.ResumableLoader(DataLoader(range(4))) for _ in range(2))
    assert len(list(zip(first, second, strict=False))) == 4
    with pytest.warns(UserWarning, match="set_epoch"):
        list(zip(first, second, strict=False))
    for epoch in (5, 6):
        first.set_epoch(epoch), second.set_epoch(epoch)
        assert len(list(zip(first, second, strict=False))) == 4


def test_a_replayed_stream_refuses_another_batch_size_mid_epoch(folder):
    events(folder, LOADERS["stream"], 0, 2)
    with pytest.raises(tensorkeep.MismatchError, match="batch_size=3"):
        events(folder, lambda: DataLoader(Stream(), 4), 0)


def test_a_loader_with_its_own_iteration_announces_another_length(folder):
    saved, fresh = (tensorkeep.ResumableLoader(OwnIteration(range(20), size)) for size in (2, 4))
    next(saved), next(saved)
    with pytest.warns(UserWarning, match="had 10 batches and now has 5"):
        resumed(folder, {"data": saved}, {"data": fresh})
    assert next(fresh).tolist() == [5, 6, 7, 8]
