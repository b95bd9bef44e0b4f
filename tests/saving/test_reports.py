import contextlib
import dataclasses
import logging
import socket
import threading
import time

import pytest
import torch
from support import cli, files_in, full_disk, noise
from support.ranks import on_ranks

from tensorkeep import CheckpointError, Run


def test_each_save_is_reported_in_order_on_the_training_thread(folder, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tensorkeep")
    seen, parts = [], {"frozen": torch.nn.Embedding(1000, 256), "trained": torch.nn.Linear(100, 100)}

    def on_save(report):
        seen.append((report, threading.current_thread()))

    with Run(folder, save_every=1, on_save=on_save, mirror=tmp_path / "far") as run:
        run.track(**parts)
        for _ in run.steps(3):
            parts["trained"].weight.data += 1
    reports, threads = zip(*seen, strict=True)
    assert [(report.step, report.outcome) for report in reports] == [(step, "durable") for step in (1, 2, 3)]
    assert set(threads) == {threading.current_thread()}
    data = {name: size for name, size in files_in(folder).items() if name.endswith((".safetensors", ".index"))}
    assert sum(report.written for report in reports) == sum(data.values())
    assert reports[0].borrowed == 0 and reports[2].borrowed > 1_024_000 > reports[2].written > 40_000
    for report in reports:
        assert report.source == f"{folder}@#{report.step}" and report.mirror_lag >= 0
        assert all(seconds > 0 for seconds in report.phases.values()) and report.seconds > report.phases["write"]
        assert report.waited >= report.phases["capture"] + report.phases["freeze"]
        assert caplog.text.count(str(report)) == 1
    flat = reports[0].as_dict("save/")
    assert {type(value) for value in flat.values()} == {int, float}
    assert flat["save/written"] == reports[0].written and flat["save/write_seconds"] == reports[0].phases["write"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        reports[0].step = 5
    cost = cli("show", folder, "--json")["cost"]
    assert 0 < cost["waited"] <= cost["seconds"] and cost["slowest_host"] == socket.gethostname()


def test_a_save_that_is_given_up_is_reported_once(folder, clock):
    reports, weights = [], torch.nn.ParameterList([noise(1, 0)])
    with Run(folder, save_every=1, retry_for="1h", on_save=reports.append) as run:
        run.track(weights=weights)
        with full_disk():
            run.end_step(1)
            with contextlib.suppress(CheckpointError):
                run.wait()
        assert "The last save failed" in run.status()["problems"][0]
        run.end_step(2)
    assert [(report.step, report.outcome) for report in reports] == [(1, "failed"), (2, "durable")]
    assert reports[0].problem in str(reports[0]) and reports[0].as_dict()["failed"] == 1
    assert run.status()["problems"] == []


def test_a_tracker_that_fails_does_not_end_the_training(folder, caplog):
    with Run(folder, save_every=1, on_save=lambda _: 1 / 0) as run:
        run.track(model=torch.nn.Linear(2, 2))
        assert list(run.steps(2)) == [1, 2]
    assert caplog.text.count("ZeroDivisionError") == 2
    with pytest.raises(TypeError, match="on_save='print' must be a function"):
        Run(folder, on_save="print")


def test_the_phases_show_in_the_profiler(folder):
    reports = []
    with torch.profiler.profile(acc_events=True) as profile, Run(folder, on_save=reports.append) as run:
        run.save(1, state={"weights": torch.ones(3)}, block=True)
    assert {f"tensorkeep.{name}" for name in reports[0].phases} <= {event.name for event in profile.events()}


class SlowOnOneRank:
    def state_dict(self):
        time.sleep(1.0 if torch.distributed.get_rank() == 1 else 0)
        return {"value": 1}

    def load_state_dict(self, state):
        pass


def save_with_a_straggler(rank, folder):
    reports = []
    with Run(folder, on_save=reports.append) as run:
        run.track(slow=SlowOnOneRank())
        run.save(1)
    assert (reports[0].slowest_rank, reports[0].slowest_host) == (1, socket.gethostname())


def test_the_slowest_rank_is_named_on_all_ranks(folder):
    on_ranks(2, save_with_a_straggler, folder)
