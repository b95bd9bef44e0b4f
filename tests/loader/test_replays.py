"""A replay is checked, and data that has a state of its own is exact in every epoch."""

import copy
import itertools
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import tensorkeep

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class OwnIteration(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def resumed_after_three(saved, fresh, cls=DataLoader):
    saved, fresh = (
        tensorkeep.ResumableLoader(cls(Rows(rows), None, collate_fn=lambda row: row)) for rows in (saved, fresh)
    )
    for batch in itertools.islice(saved, 3):
        if type(batch) is torch.Tensor and batch.layout is torch.strided:
            batch.zero_()  # A training may change its batch.
    fresh.load_state_dict(saved.state_dict())
    return fresh


BATCHES = {
    "int": int,
    "text": "row {}".format,
    "bytes": lambda row: bytes([row]) * 1000,
    "images": lambda row: torch.full((8, 3, 32, 32), row, dtype=torch.bfloat16),
    "array": lambda row: np.full((4, 4), row),
    "array of texts": lambda row: np.array([str(row)] * 3),
    "nested": lambda row: {"mask": torch.ones(4), "rows": [(torch.tensor(row),)]},
    "object": lambda row: types.SimpleNamespace(x=torch.tensor([row])),
}


@pytest.mark.parametrize("cls", [DataLoader, OwnIteration])
@pytest.mark.parametrize("make", BATCHES.values(), ids=BATCHES)
def test_a_replay_in_another_order_is_announced(make, cls):
    next(resumed_after_three(map(make, range(4)), map(make, range(4)), cls))
    with pytest.warns(tensorkeep.StateWarning, match="3 batches that were replayed are not those.*fixed seed"):
        next(resumed_after_three(map(make, range(4)), map(make, [1, 0, 2, 3]), cls))


@pytest.mark.parametrize(
    ("saved", "fresh"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (object(), object()),
        ("/node1/rows.tar", "/node2/rows.tar"),
        (torch.full((2,), torch.nan), torch.full((2,), torch.nan)),
        (torch.empty(2, device="meta"), torch.empty(2, device="meta")),  # Reading it would raise.
        (torch.empty(2, device="meta"), torch.ones(2)),
        (torch.eye(2).to_sparse(), torch.eye(2).to_sparse()),
        (torch.empty(0, 3), torch.empty(0, 3)),
        (np.datetime64("2020"), np.datetime64("2020")),
    ],
)
def test_the_same_data_gives_no_alarm(saved, fresh):
    next(resumed_after_three(*([copy.deepcopy(row) for _ in range(4)] for row in (saved, fresh))))


class WantsCounts(Rows):
    """Like litdata's data set, it is its own iterator."""

    def __iter__(self):
        self.left = iter(self.rows)
        return self

    def __next__(self):
        return next(self.left)

    def state_dict(self, consumed):
        return {"consumed": consumed}

    def load_state_dict(self, state):
        raise AssertionError


class Skipping:
    """It counts its epochs, and its next pass skips as many rows as a loaded state has had, even if that is all."""

    passes, done, is_loaded = 0, 0, False

    def order(self):
        return self.passes + 1

    def __iter__(self):
        if not self.is_loaded or not self.passes:
            self.passes, self.done = self.order(), 0
        self.is_loaded = False
        while self.done < 3:
            self.done += 1
            yield self.passes * 10 + self.done

    def state_dict(self):
        return {"passes": self.passes, "done": self.done}

    def load_state_dict(self, state):
        self.passes, self.done, self.is_loaded = state["passes"], state["done"], True


class SkippingStream(Skipping, IterableDataset):
    pass


class SkippingLoader(Skipping, DataLoader):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(WantsCounts(range(3)), None),
        lambda: DataLoader(SkippingStream(), None),
        lambda: OwnIteration(SkippingStream(), None),
        lambda: StatefulDataLoader(SkippingStream(), None),
        lambda: SkippingLoader(range(3)),
    ],
)
@pytest.mark.parametrize("cut", [None, 2])
def test_data_with_a_state_is_exact_in_every_epoch(make, cut):
    def events(data):
        for _ in data.epochs(3):
            for batch in itertools.islice(data, cut and cut - data.position):
                yield batch, copy.deepcopy(data.state_dict())
            yield "tail", copy.deepcopy(data.state_dict())

    unbroken = list(events(tensorkeep.ResumableLoader(make())))
    assert cut or len(unbroken) == 12
    for done, (_, state) in enumerate(unbroken, 1):
        data = tensorkeep.ResumableLoader(make())
        data.load_state_dict(state)
        assert [event for event, _ in events(data)] == [event for event, _ in unbroken[done:]]


def test_a_loader_whose_replay_differs_goes_on_from_its_own_state():
    saved, fresh = (tensorkeep.ResumableLoader(SkippingLoader(range(3))) for _ in range(2))
    saved.loader.order, fresh.loader.order = lambda: 4, lambda: 7
    next(saved)
    fresh.load_state_dict(saved.state_dict())
    assert list(fresh) == [42, 43]


def test_webdatasets_clock_is_replaced_or_announced(monkeypatch):
    def shuffle(rows, rng=None):
        return (rng or random.SystemRandom()).sample(rows, len(rows))

    class Pipeline(IterableDataset):
        def __init__(self, **stage):
            self.stage = type("Stage", (), {"__module__": "webdataset.filters"})()
            vars(self.stage).update(stage)

        def __iter__(self):
            return iter(self.stage.f(range(50), **self.stage.kw))

    monkeypatch.setitem(sys.modules, "webdataset.filters", types.SimpleNamespace(_shuffle=shuffle))
    saved, fresh = (tensorkeep.ResumableLoader(DataLoader(Pipeline(f=shuffle, kw={}), 10)) for _ in range(2))
    first = next(saved)
    fresh.load_state_dict(saved.state_dict())
    assert sorted(torch.cat([first, *fresh]).tolist()) == list(range(50))
    with pytest.warns(tensorkeep.StateWarning, match="deterministic=True"):
        tensorkeep.ResumableLoader(DataLoader(Pipeline(deterministic=False)))
