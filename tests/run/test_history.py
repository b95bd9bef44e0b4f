import math

import numpy as np
import pytest
import torch
from support import bytes_in

import tensorkeep


def test_numbers_of_every_sort(folder):
    run, running = tensorkeep.Run(folder), torch.zeros((), requires_grad=False)
    for step in (1, 2):
        running += 1
        run.log(
            step,
            {"train/loss": running, "step": np.float32(0.5)},
            values=step,
            graph=torch.ones(1, requires_grad=True) * 2,
        )
    run.log(2, values=math.inf)
    run.save(2, state={"x": 1})
    expected = {"train/loss": [1, 2], "step": [0.5, 0.5], "values": [1, math.inf], "graph": [2, 2]}
    assert tensorkeep.Run(folder).history() == {name: ([1, 2], values) for name, values in expected.items()}


@pytest.mark.parametrize("value", ["0.1", None, torch.ones(2), [1.0], 1j])
def test_what_is_no_number_is_refused_at_once(folder, value):
    run = tensorkeep.Run(folder)
    for _ in range(2):
        with pytest.raises(TypeError, match="'loss' is a"):
            run.log(1, loss=value)
        run.log(1, loss=1.0)


def test_history_survives_pruning_and_restarts_and_is_not_written_again(folder):
    with tensorkeep.Run(folder, keep_last=1) as run:
        for step in range(1, 40_001):
            run.log(step, loss=1 / step)
        run.save(step, state={"x": 1})
    for step, resume in ((40_001, True), (40_002, False)):
        before = bytes_in(folder)
        with tensorkeep.Run(folder) as run:
            if resume:
                run.resume()
            run.log(step, loss=1 / step)
            run.save(step, state={"x": 1})
        assert bytes_in(folder) - before < 25_000
    assert tensorkeep.Run(folder).history() == {
        "loss": (list(range(1, 40_003)), [1 / step for step in range(1, 40_003)])
    }


def test_an_evaluators_scores_join_the_curves(folder):
    with tensorkeep.Run(folder, keep_last=1) as run:
        for step in (1, 2):
            run.save(step, state={"x": 1})
            run.latest.add_metrics({"bleu": step})
    assert run.history() == tensorkeep.Run(folder).history() == {"bleu": ([1, 2], [1, 2])}
