import pytest
import torch
from support import run_python, steps_of

from tensorkeep import Run


def sent_in_turn(folder, mirror, total, scores=(), pinned=(), **options):
    """The steps that the mirror holds at any time, when each upload ends before the next save."""
    seen = set()
    with Run(folder, save_every=1, keep_last=1, mirror=mirror, **options) as run:
        run.track(model=torch.nn.Linear(2, 2))
        for step in range(1, total + 1):
            run.save(step, metrics={"loss": -step} if step in scores else {}, pin="kept" if step in pinned else None)
            run.wait()
            run._job.mirror.wait()
            seen.update(steps_of(mirror))
    return sorted(seen | set(steps_of(mirror)))


def test_only_so_many_saves_are_sent_and_the_last(folder, place):
    assert sent_in_turn(f"{folder}-near", place, 12, mirror_every=5) == [5, 10, 12]
    assert steps_of(place) == [12]


def test_the_best_pins_and_milestones_are_sent_at_once(folder, tmp_path):
    options = {"mirror_every": "1h", "best": "loss:min", "keep_every": 7}
    assert sent_in_turn(folder, tmp_path / "far", 9, scores=[2], pinned=[4], **options) == [2, 4, 7, 9]


def test_the_last_save_of_a_script_that_never_closes_is_sent(folder, tmp_path):
    code = """
        import sys, tensorkeep
        tensorkeep.Run(sys.argv[1], mirror=sys.argv[2], mirror_every="1h").save(1, state={"value": 1})
    """
    run_python(code, folder, tmp_path / "far")
    assert steps_of(tmp_path / "far") == [1]


def test_the_end_of_steps_sends_the_last_save_without_waiting_for_close(folder, tmp_path):
    with Run(folder, mirror=tmp_path / "far", mirror_every="1h") as run:
        run.track(model=torch.nn.Linear(2, 2))
        list(run.steps(3))
        run._job.mirror.wait()
        assert steps_of(tmp_path / "far") == [3]


def test_it_needs_a_mirror(folder):
    with pytest.raises(ValueError, match="mirror_every= needs a mirror"):
        Run(folder, mirror_every=5)
    with pytest.raises(ValueError, match="mirror_every=0 must be a whole number"):
        Run(folder, mirror=f"{folder}-far", mirror_every=0)
