"""Loops by epoch, stopped at every point at which they save."""

import contextlib
import functools
import itertools

import accelerate
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import tensorkeep
from tensorkeep.integrations.accelerate import track_accelerator

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")


class Shuffled(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(6).tolist())


class OwnIteration(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Counting(DataLoader):
    """Like litdata's loader, it counts its own epochs, and goes on from a loaded state while `restore` is true."""

    passes, done, restore = 0, 0, False

    def __iter__(self):
        if not self.restore:
            self.passes, self.done = self.passes + 1, 0
        while self.done < 3:
            self.done += 1
            yield torch.tensor([self.passes, self.done])
        self.restore = False

    def state_dict(self):
        return {"passes": self.passes, "done": self.done}

    def load_state_dict(self, state):
        self.passes, self.done, self.restore = state["passes"], state["done"], 0 < state["done"] < 3


def wrapped(make, **options):
    def track(run):
        run.track(data=(data := tensorkeep.ResumableLoader(make(), **options)))
        return data

    return track


def prepared(make):
    def track(run):
        accelerator = accelerate.Accelerator(cpu=True)
        data = accelerator.prepare(make())
        track_accelerator(run, accelerator)
        return data

    return track


LOADERS = {
    "map-style": wrapped(lambda: DataLoader(range(6), 2, True, generator=torch.Generator().manual_seed(1))),
    "stream": wrapped(lambda: DataLoader(Shuffled(), 2)),
    "own __iter__": wrapped(lambda: OwnIteration(range(6), 2, True, generator=torch.Generator().manual_seed(1))),
    "own state": wrapped(lambda: Counting(range(3))),
    "own state, not replayed": wrapped(lambda: Counting(range(3)), replay=False),
    "accelerate": prepared(lambda: DataLoader(range(6), 2, True)),
    "accelerate, stream": prepared(lambda: DataLoader(Shuffled(), 2)),
}
"""Each has three batches."""


@pytest.fixture(autouse=True)
def fresh_accelerator():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def train(folder, track, how, saves=None):
    """Three epochs, which save at every step and after every epoch. The job dies after so many saves."""
    torch.manual_seed(0)
    seen, count = [], itertools.count(1)
    with tensorkeep.Run(folder, save_every=1 if saves else None) as run:
        data = track(run)
        run.track(seen=seen)
        step = run.resume()
        for epoch in data.epochs(3):
            held = data.enumerate()  # As a progress bar would hold it.
            for index, batch in itertools.islice(held, 2 - data.position) if how == "islice" else held:
                if how == "break" and index == 2:
                    break
                assert data.position == index + 1
                seen.append((epoch, index, batch.tolist()))
                run.end_step(step := step + 1)
                if next(count) == saves:
                    return seen
            seen.append("tail")
            if saves:
                run.save(step)
            if next(count) == saves:
                return seen
    return seen


@pytest.mark.parametrize("how", ["whole", "break", "islice"])
@pytest.mark.parametrize("track", LOADERS.values(), ids=LOADERS)
def test_a_job_may_stop_at_any_save(tmp_path, track, how):
    unbroken = train(tmp_path / "unbroken", track, how)
    length = 3 if how == "whole" else 2
    assert [event[:2] for event in unbroken if event != "tail"] == list(itertools.product(range(3), range(length)))
    for done in range(1, len(unbroken) + 2):  # The last job finds nothing left.
        assert train(tmp_path / "run", track, how, saves=1) == unbroken[:done]


def with_a_second_loader(folder, pair, track, saves=None):
    """As `train`, but each epoch begins by stepping a schedule and drawing a number. `pair` gives the batches."""
    torch.manual_seed(0)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.step()
    seen, count = [], itertools.count(1)
    with tensorkeep.Run(folder, save_every=1 if saves else None) as run:
        data, other = track(run), tensorkeep.ResumableLoader(DataLoader(range(3), shuffle=True))
        run.track(other=other, optimizer=optimizer, scheduler=scheduler, seen=seen)
        step = run.resume()
        for _ in data.epochs(3):
            scheduler.step()
            torch.rand(1)
            held = pair(data, other)
            for batches in held:
                seen.append((torch.cat(batches).tolist(), optimizer.param_groups[0]["lr"], torch.rand(1).item()))
                run.end_step(step := step + 1)
                if next(count) == saves:
                    return seen
            if saves:
                run.save(step)
            if next(count) == saves:
                return seen
    return seen


PAIRS = {
    "zip": zip,
    "zip, the other first": lambda data, other: logged(zip(other, data, strict=False)),
    "a new iterator for each": lambda data, other: ((batch, next(iter(other))) for batch in data),
    "two new iterators": lambda data, other: ((batch, next(iter(other)), next(iter(other))) for batch in data),
}


@pytest.mark.parametrize(("pair", "track"), [*((pair, "map-style") for pair in PAIRS), ("zip", "accelerate")])
def test_a_second_loader_keeps_up_and_the_start_of_an_epoch_counts_once(tmp_path, pair, track):
    job = functools.partial(with_a_second_loader, pair=PAIRS[pair], track=LOADERS[track])
    unbroken = job(tmp_path / "unbroken")
    assert [rate for _, rate, _ in unbroken] == [0.5] * 3 + [0.25] * 3 + [0.125] * 3
    for _ in range(12):
        resumed = job(tmp_path / "run", saves=1)
    assert resumed == unbroken


def test_a_zip_that_gets_only_the_rest_of_a_longer_loader_warns():
    data, other = (tensorkeep.ResumableLoader(DataLoader(range(length))) for length in (3, 5))
    with pytest.warns(tensorkeep.UsageWarning, match="only the 2 batches.*set_epoch"):
        assert [len(list(zip(data, other, strict=False))) for _ in data.epochs(2)] == [3, 2]


@pytest.mark.parametrize(("stop", "metrics"), [(0, {"val": 1}), (1, None), (2, None)])
def test_a_loop_that_calls_set_epoch_does_not_repeat_an_epoch_that_it_cut_short(folder, stop, metrics):
    def job(stop=None):
        with tensorkeep.Run(folder) as run:
            data = LOADERS["map-style"](run)
            step = run.resume()
            for epoch in range(data.epoch, 3):
                data.set_epoch(epoch)
                for _ in data:
                    run.end_step(step := step + 1)
                    if step % 2 == 0:
                        break
                run.save(step, metrics=metrics)
                if epoch == stop:
                    break
        return step

    job(stop)
    assert job() == job() == 6


@pytest.mark.parametrize("epochs", [lambda data: data.epochs(3), lambda data: range(3)])
def test_a_training_that_stops_inside_an_epoch_goes_on_there(epochs):
    data = tensorkeep.ResumableLoader(DataLoader(range(6)))
    for epoch in epochs(data):
        data.set_epoch(epoch)
        for _ in data:
            break
        break
    assert [data.state_dict()[key] for key in ("epoch", "batches")] == [0, 1]


def test_neither_an_exception_nor_a_peek_ends_an_epoch():
    data = tensorkeep.ResumableLoader(DataLoader(range(6)))
    with contextlib.suppress(ValueError):
        for _ in data.epochs(1):
            try:
                for _ in data:
                    next(iter(data))
                    assert data.state_dict()["epoch"] == 0
                    raise ValueError
            finally:
                assert data.state_dict()["epoch"] == 0
    assert [data.state_dict()[key] for key in ("epoch", "batches")] == [0, 2]


def test_the_position_leaves_out_what_a_prefetcher_holds():
    data = tensorkeep.ResumableLoader(DataLoader(range(6)), prefetched=2)
    next(data), next(data), next(data)
    assert data.position == 1


def test_the_position_counts_batches_of_the_new_size():
    saved, fresh = (tensorkeep.ResumableLoader(DataLoader(range(20), size)) for size in (2, 4))
    for _ in range(4):
        next(saved)
    with pytest.warns(tensorkeep.StateWarning, match="carries over in samples"):
        fresh.load_state_dict(saved.state_dict())
    assert fresh.position == 2 and [index for index, _ in fresh.enumerate()] == [2, 3, 4]


def resumed_after(batches):
    saved, fresh = (tensorkeep.ResumableLoader(DataLoader(range(6))) for _ in range(2))
    for _ in range(batches):
        next(saved)
    fresh.load_state_dict(saved.state_dict())
    return fresh


def logged(batches):
    yield from batches


def test_the_enumeration_is_as_long_as_the_rest_of_the_epoch():
    rest = resumed_after(2).enumerate()
    assert len(rest) == len(list(rest)) == 4
    stream = tensorkeep.ResumableLoader(DataLoader(Shuffled())).enumerate()
    assert stream and len(list(stream)) == 6


@pytest.mark.parametrize("wrap", [iter, logged, lambda data: itertools.islice(zip(range(9), data, strict=False), 9)])
def test_a_count_that_restarts_inside_an_epoch_warns(wrap):
    with pytest.warns(tensorkeep.UsageWarning, match=r"after 2 of its batches.*data\.enumerate") as caught:
        list(enumerate(wrap(resumed_after(2))))
    assert len(caught) == 1
    for done in (0, 1, 2):
        data, unrelated = resumed_after(done), enumerate(logged("ab"))
        assert [index for index, _ in enumerate(wrap(data), data.position)] == list(range(done, 6))
        assert next(unrelated) == (0, "a")


class Passes(IterableDataset):
    """It counts its own passes, and begins another unless it has just been given a state."""

    passes, done, is_loaded = 0, 0, False

    def __iter__(self):
        if not self.is_loaded:
            self.passes, self.done = self.passes + 1, 0
        self.is_loaded = False
        while self.done < 3:
            self.done += 1
            yield self.passes, self.done

    def state_dict(self):
        return {"passes": self.passes, "done": self.done}

    def load_state_dict(self, state):
        self.passes, self.done, self.is_loaded = state["passes"], state["done"], True


@pytest.mark.parametrize(
    ("loader", "workers", "replay", "stop"),
    [(DataLoader, 0, True, 1), (DataLoader, 0, True, 4), (OwnIteration, 0, None, 1), (DataLoader, 1, None, 2)],
)
def test_a_stream_that_notices_a_load_resumes_exactly(loader, workers, replay, stop):
    unbroken, fresh = (
        tensorkeep.ResumableLoader(loader(Passes(), None, num_workers=workers), replay=replay) for _ in range(2)
    )
    for _ in range(stop):
        next(unbroken)
    fresh.load_state_dict(unbroken.state_dict())
    assert [next(fresh) for _ in range(3)] == [next(unbroken) for _ in range(3)]
