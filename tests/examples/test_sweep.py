import re
import runpy

import torch
from support import KILLED_IN_A_SAVE, ROOT, assert_same, run_python, steps_of

import tensorkeep

EXAMPLE = ROOT / "examples/sweep.py"
KILLED_IN_THE_DECAY = KILLED_IN_A_SAVE.replace('f"/data/', 'f"/decay/data/')


def test_a_sweep_a_decay_phase_that_is_killed_and_an_average(tmp_path):
    run_python(KILLED_IN_THE_DECAY, 4, EXAMPLE, tmp_path, status=-9)
    assert steps_of(tmp_path / "decay")[-1] == 140
    output = run_python(EXAMPLE, tmp_path)

    best = tmp_path / "rates/lr-0.01"
    assert tensorkeep.Checkpoint(tmp_path / "decay").provenance.started_from.source.startswith(f"{best}@")
    runpy.run_path(str(EXAMPLE))["train"](tmp_path / "unbroken", 0.01, start_from=str(best))
    assert_same(tensorkeep.load(tmp_path / "decay"), tensorkeep.load(tmp_path / "unbroken"))
    last = [tensorkeep.load(f"{tmp_path}/decay@{step}")["model"] for step in (160, 170, 180)]
    for key, averaged in tensorkeep.load(tmp_path / "averaged.safetensors").items():
        torch.testing.assert_close(averaged, sum(weights[key] for weights in last) / 3)
    scores = {name: float(score) for name, score in re.findall(r"^([a-z ]+): ([0-9.]+)$", output, re.MULTILINE)}
    assert scores["averaged"] < scores["best of the sweep"]
