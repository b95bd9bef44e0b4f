import pytest
from support import cli, network, steps_of

import tensorkeep

OPTIONS = {"keep_last": 1, "best": "loss:min", "thin_to": "model", "keep_full": 1}


@pytest.fixture
def trained(folder):
    """The best is step 2, and the latest step 4."""
    with tensorkeep.Run(folder, config={"data": "first"}, **OPTIONS) as run:
        run.track(model=network(0), head=network(1))
        for step in range(1, 5):
            run.save(step, metrics={"loss": 10 + abs(step - 2)})
    return folder


def no_resume(run):
    run.track(model=network(0), head=network(1))


def resume(run):
    no_resume(run)
    run.resume()


def late_part(run):
    run.track(model=network(0))
    run.resume()
    run.track(head=network(1))


def dropped_part(run):
    run.track(model=network(0))
    run.resume()


def rebuilt_part(run):
    resume(run)
    run.track(head=network(2))


def go_on(folder, begin, data, steps):
    with tensorkeep.Run(folder, config={"data": data}, **OPTIONS) as run:
        begin(run)
        for step in steps:
            run.save(step, metrics={"loss": 1 / step})


@pytest.mark.parametrize(
    ("begin", "data"),
    [(no_resume, "first"), (resume, "second"), (late_part, "first"), (dropped_part, "first"), (rebuilt_part, "first")],
)
def test_the_latest_and_the_best_outlive_a_break(trained, begin, data):
    with pytest.warns(tensorkeep.CheckpointWarning, match="latest and the best checkpoint from before this are kept"):
        go_on(trained, begin, data, [5, 6, 7])
    assert steps_of(trained) == [2, 4, 7]
    kept = tensorkeep.Checkpoint(f"{trained}@4")
    assert (kept.parts, kept.pins) == (["model", "head"], [])


@pytest.mark.filterwarnings("ignore::tensorkeep.ConfigChanged")
def test_they_last_through_restarts_and_prunes_until_the_config_changes_again(trained):
    go_on(trained, resume, "second", [5, 6])
    go_on(trained, resume, "second", [7, 8])
    assert "last before the config changed" in cli("prune", trained)
    assert steps_of(trained) == [2, 4, 8]
    go_on(trained, resume, "third", [9, 10])
    assert steps_of(trained) == [8, 10]
    tensorkeep.Checkpoint(f"{trained}@8").delete()
    assert steps_of(trained) == [10]


def test_another_experiment_that_tracks_nothing_is_a_break_too(trained):
    with pytest.warns(tensorkeep.ConfigChanged), tensorkeep.Run(trained, config={"data": "2nd"}, keep_last=1) as run:
        run.save(5, state={"x": 1}, metrics={"loss": 0})
    assert steps_of(trained) == [2, 4, 5]


def test_an_ordinary_resume_is_no_break(trained):
    go_on(trained, resume, "first", [5, 6])
    assert steps_of(trained) == [6]
