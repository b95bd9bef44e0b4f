import math
import shutil

import pytest
import torch
from support import steps_of

from tensorkeep import DivergedError, HealthWarning, Run


def train(folder, total, *, bad_from=math.inf, **options):
    """Each weight is the number of the step, or NaN. Returns the first step that was trained."""
    model, trained = torch.nn.Linear(2, 2), []
    with Run(folder, save_every=1, keep_last=1, **options) as run:
        run.track(model=model)
        for step in run.steps(total):
            trained.append(step)
            model.weight.data.fill_(math.nan if step >= bad_from else step)
    return trained[0]


def test_only_the_first_unhealthy_save_warns_and_the_last_healthy_one_stays(folder):
    with pytest.warns(HealthWarning, match="Step 3 of .* has NaN or infinity in model/weight") as caught:
        train(folder, 6, bad_from=3)
    assert len(caught) == 1 and steps_of(folder) == [2, 6]


def test_a_job_that_diverges_again_and_again_is_told_how_often(folder):
    for count in ("is saved, but", "This is the first time", "This has happened 2 times", "This has happened 3 times"):
        with pytest.warns(HealthWarning) as caught:
            first = train(folder, 5, bad_from=3)
        assert count in str(caught[0].message) and first == (1 if "saved" in count else 3)


@pytest.mark.filterwarnings("ignore:.*It is saved, but:tensorkeep.HealthWarning")
def test_an_empty_disk_gets_the_last_healthy_checkpoint_from_the_mirror(folder, tmp_path):
    train(folder, 5, bad_from=3, mirror=tmp_path / "far")
    shutil.rmtree(folder)
    with pytest.warns(HealthWarning, match="goes on from step 2, the last healthy one"):
        assert train(folder, 6, mirror=tmp_path / "far") == 3
    assert Run(tmp_path / "far").latest.step == 6


@pytest.mark.filterwarnings("ignore:.*It is saved, but:tensorkeep.HealthWarning")
@pytest.mark.parametrize("at", ["latest", 2])
def test_without_a_healthy_checkpoint_a_resume_raises_unless_one_is_named(folder, at):
    train(folder, 2, bad_from=1)
    model, run = torch.nn.Linear(2, 2), Run(folder)
    run.track(model=model)
    with pytest.raises(DivergedError, match="no healthy checkpoint"):
        run.resume()
    assert model.weight.isfinite().all()
    with pytest.warns(HealthWarning, match="which is resumed, has NaN"):
        assert run.resume(at) == 2
    assert model.weight.isnan().all()
