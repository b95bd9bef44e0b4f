import math

import numpy as np
import pytest
from support import cli

import tensorkeep
from tensorkeep.viewing.charts import lay_out
from tensorkeep.viewing.curves import Curve


def chart_of(values, *, log=False, smooth=False):
    return lay_out([Curve("run", "loss", list(range(len(values))), list(values), [], None, [])], log=log, smooth=smooth)


def falling(**spikes):
    values = np.linspace(2, 1, 1000)
    for place, value in spikes.items():
        values[{"early": 3, "late": 900}[place]] = value
    return values


@pytest.mark.parametrize("log", [False, True])
def test_only_an_early_spike_is_cut_off(log):
    chart = chart_of(falling(early=1e6), log=log)
    assert 2 < chart.top < 2.5 and chart.notes == ["off the chart: 1e+06 at step 3"]
    for values in (falling(), falling(late=1e6), falling(early=1e-9), [5.0, 1, 1, 1, 1]):
        chart = chart_of(values, log=log)
        assert (chart.bottom, chart.top, chart.notes) == (None, None, [])


def test_a_log_axis_shows_a_steep_descent_whole():
    assert chart_of(1 / np.arange(1, 1000), log=True).top is None


def test_a_spike_downwards():
    assert 0.5 < chart_of(falling(early=-1e6)).bottom < 1


def test_smoothing_takes_the_noise_and_does_not_lag():
    noise = np.random.default_rng(0).normal(0, 0.1, 1000)
    steps, values = chart_of(falling(early=1e30) + noise, smooth=True).lines[0].points
    assert np.abs(values - (2 - steps / 1000)).max() < 0.08
    assert chart_of([3.0, 1, 2], smooth=True).lines[0].points.values.tolist() == [3, 1, 2]


def test_what_a_log_axis_cannot_show_is_said():
    assert chart_of([0.0, 1, math.nan], log=True).notes == ["not finite at step 2", "without 1 value of 0 or less"]
    assert not chart_of([-1.0, -2], log=True).log


def test_odd_curves_are_drawn(folder, tmp_path):
    with tensorkeep.Run(folder, best="loss:min") as run:
        for step, loss in enumerate(falling(early=1e6)[:100]):
            run.log(step, loss=loss, nan=math.nan, zero=0.0, constant=1.0)
        run.save(step, state={"x": 1}, metrics={"once": 2})
    for options in ([], ["--log", "--smooth"]):
        text = cli("plot", folder, *options)
        assert text.count("★") == 4 + 1 and "best loss 1.9009 at step 99" in text and "off the chart" in text
        cli("plot", folder, *options, "-o", tmp_path / "chart.svg")
        assert "mathdefault" not in (tmp_path / "chart.svg").read_text()
    assert "Leave out --log" in cli("plot", folder, "--log", "-o", tmp_path / "curves.csv", status=2)
    assert not (tmp_path / "curves.csv").exists()


def test_the_best_of_many_runs_are_named(tmp_path):
    for trial in range(11):
        with tensorkeep.Run(tmp_path / f"trial-{trial}", best="score:max") as run:
            run.save(1, state={"x": 1}, metrics={"score": trial})
    text = cli("plot", tmp_path)
    assert "trial-10:" in text and "trial-1:" not in text and "2 more runs" in text
