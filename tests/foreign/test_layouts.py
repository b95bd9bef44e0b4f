import gzip
import json
import math
import os
import re
import shutil

import numpy as np
import pytest
import torch
from support import MIB, assert_same, bytes_in, cli, files_in, needs_torchscript, network, noise, steps_of, train_step
from support.other_tools import saved

import tensorkeep
from tensorkeep.errors import FallbackWarning


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").mkdir()
    return tmp_path / "old"


def trained(steps):
    model = network(0)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        train_step(model, optimizer)
    return model.state_dict(), optimizer.state_dict()


def assert_resumes(run, step, name="model"):
    model = network(9)
    optimizer = torch.optim.Adam(model.parameters())
    resuming = tensorkeep.Run(run)
    resuming.track(**{name: model}, optimizer=optimizer)
    assert resuming.resume() == step
    assert_same((model.state_dict(), optimizer.state_dict()), trained(step or 1))
    resuming.save(step + 1, block=True)


def cut(path):
    path.write_bytes(path.read_bytes()[:300])


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*jit")
@pytest.mark.filterwarnings("ignore:.*is not tracked now:tensorkeep.StateWarning")
def test_an_agent_file_and_its_fallbacks(old, folder):
    (weights, optimizer), path = trained(1), old / "agent"
    numbers = {"epsilon": 0.5, "state_size": np.int64(4), "action_size": 2, "hidden_size": None}
    torch.save({"policy_net": weights, "target_net": weights, **numbers, "optimizer": optimizer}, old / "agent.backup")
    torch.save({"policy_net": weights, "epsilon": 0.9}, path)
    os.utime(path, (1, 1))
    assert cli("import", path, folder, "--json")["imported"] == [0]
    assert_resumes(folder, 0, "policy_net")
    for name in ("policy", "target"):
        torch.jit.script(network(3)).save(old / f"agent.{name}.jit")
    (old / "agent.params.json").write_text(json.dumps(numbers, default=int))
    cut(old / "agent.backup")
    with pytest.warns(FallbackWarning, match="agent.backup"):
        assert tensorkeep.load(path)["epsilon"] == 0.9
        path.unlink()
        state = tensorkeep.load(path)
    assert list(state) == ["policy_net", "target_net", *numbers]
    assert_same(dict(state["policy_net"]), dict(network(3).state_dict()))


def test_anyone_elses_backup_is_not_taken_for_the_file(old):
    torch.save({"a": 1}, old / "x.pt")
    torch.save({"a": 2}, old / "x.pt.backup")
    os.utime(old / "x.pt", (1, 1))
    assert tensorkeep.load(old / "x.pt") == {"a": 1}


def write_stats(path, **histories):
    stats = {"train": {name: json.dumps({"history": history}) for name, history in histories.items()}}
    path.write_bytes(gzip.compress(json.dumps(json.dumps({"epoch": 0, "stats": stats})).encode()))


def test_epoch_triples(old, folder):
    for epoch in (0, 2, 3):
        for suffix, state in zip((".pth", "_opt.pth"), trained(epoch), strict=True):
            torch.save(state, old / f"model_epoch_{epoch:08d}{suffix}")
    cut(old / "model_epoch_00000002_opt.pth")
    write_stats(old / "model_epoch_00000003_stats.jgz", loss=[[4, 2], [], [math.nan], [1]])
    write_stats(old / "stats_test.jgz", psnr=[[1]])
    write_stats(old / "stats_test_2.jgz", psnr=[[30]])
    (old / "notes.txt").write_text("x")
    assert_same(tensorkeep.load(f"{old}@0")["model"], trained(0)[0])
    assert [row["step"] for row in cli("ls", old, "--json", status=1)["checkpoints"]] == [0, 2, 3]
    before, report = files_in(old), cli("import", old, folder, "--json", status=1)
    assert (report["imported"], report["not_carried"], files_in(old)) == ([0, 2, 3], ["notes.txt"], before)
    assert "00000002_opt.pth" in report["problems"][0]
    assert_same(tensorkeep.Run(folder).history()["train/loss"], ([0, 2, 3], [3.0, math.nan, 1.0]))
    assert tensorkeep.Checkpoint(folder).metrics == {"train/loss": 1, "train/psnr": 30}
    assert_resumes(folder, 3)


class OldConfig:
    def __init__(self):
        self.width, self.memo = 8, ["width"]


@pytest.mark.parametrize("form", ["npz", "mixed", "one file"])
def test_a_folder_of_components(old, folder, form):
    source, weights = old / "net.pth", network(0).state_dict()
    if form == "one file":
        torch.save({"encoder": weights, "activation": {}, "config": OldConfig()}, source)
    else:
        source.mkdir()
        for name, state in (("activation", {}), ("encoder", weights)):
            with open(source / name, "wb") as file:
                np.savez(file, **{key: value.numpy().copy("F") for key, value in state.items()})
        (source / "config").write_text('{"width": 8}')
    if form == "mixed":
        torch.save(OldConfig(), source / "config")
        torch.save(weights, source / "encoder")
    cli("import", source, folder)
    run = tensorkeep.Run(folder)
    model = network(1)
    run.track(encoder=model, activation=torch.nn.ReLU())
    assert (run.resume(), run.latest.config, sorted(run.latest.parts)) == (0, {"width": 8}, ["activation", "encoder"])
    assert_same(model.state_dict(), weights)


@pytest.mark.filterwarnings("ignore:.*is not tracked now:tensorkeep.StateWarning")
def test_latest_and_best(old, folder):
    for name, epoch in (("model_best.pth.tar", 2), ("model.pth.tar", 3)):
        weights, optimizer = trained(epoch)
        optimizer["state"] = {9000 - key: state for key, state in optimizer["state"].items()}
        optimizer["param_groups"][0]["params"] = [9000 - key for key in optimizer["param_groups"][0]["params"]]
        state = {"epoch": epoch, "state_dict": {f"module.{k}": v for k, v in weights.items()}, "optimizer": optimizer}
        torch.save(
            state | {"scores": {"top 1": torch.tensor([epoch / 4])}}, old / name, _use_new_zipfile_serialization=False
        )
    (old / "model_001.txt").write_text("top 1 tensor([0.1250], device='cuda:0')\r\nloss\t1e-05\r\n\r\n", "utf-8-sig")
    (old / "model_004.txt").write_text("top 1 nan\nloss 0,5\n")
    report = cli("import", old, folder, "--json", status=1)
    assert "step 4" in report["not_carried"][0] and "model_004.txt, line 2" in report["problems"][0]
    assert tensorkeep.Run(folder).history() == {"top 1": ([1, 2, 3], [0.125, 0.5, 0.75]), "loss": ([1], [1e-5])}
    assert (
        tensorkeep.Checkpoint(f"{folder}@imported-best").step == 2
        and "module.0.bias" in tensorkeep.load(folder)["model"]
    )
    assert_resumes(folder, 3)


def test_step_pairs(old, folder):
    for name in ("ckpt", "log"):
        (old / name).mkdir()
    for step, label in ((9, 9), (10, 10), (12, "final")):
        weights, optimizer = trained(step)
        torch.save(weights, old / f"ckpt/net_step_{label}.pt")
        torch.save({"step": step, "optimizer": optimizer}, old / f"ckpt/train_state_{label}.pt")
    for name, content in {
        "hps": {"lr": 1},
        "model": {"layers": 2},
        "git_info": {"sha": "abc", "is_dirty": True},
    }.items():
        (old / f"log/{name}.json").write_text(json.dumps(content))
    assert cli("import", old, folder, "--json")["imported"] == [9, 10, 12]
    latest = tensorkeep.Checkpoint(folder)
    assert (latest.config, latest.provenance.git) == (
        {"lr": 1, "model": {"layers": 2}},
        {"commit": "abc", "dirty": True},
    )
    assert_resumes(folder, 12)
    wider = tensorkeep.Run(folder)
    wider.track(optimizer=torch.optim.Adam(network(0, width=9).parameters()))
    with pytest.raises(tensorkeep.MismatchError, match=r"saved \(8, 4\), live \(9, 4\)"):
        wider.resume(12)


def test_numbered_files_share_blocks_and_import_again_without_duplicates(old, folder, tmp_path):
    for epoch in (1, 2, 10):
        torch.save({"frozen": noise(2, 0), "head": torch.full((2,), epoch)}, old / f"resnet50_{epoch}_0.9{epoch}.pt")
    last = old / "resnet50_10_0.910.pt"
    shutil.move(last, tmp_path / "later")
    cli("import", old, folder)
    shutil.move(tmp_path / "later", last)
    report = cli("import", old, folder, "--json")
    assert (report["already_there"], report["imported"], steps_of(folder)) == ([1, 2], [10], [1, 2, 10])
    assert bytes_in(folder) < 2.1 * MIB and tensorkeep.load(folder)["model"]["head"][0] == 10


@pytest.mark.parametrize("numbered", ["model_4999.pth", "model_0004999.pth", "model_0000000.pth"])
def test_a_final_checkpoint_ends_a_series_whether_or_not_its_steps_are_padded(old, folder, numbered):
    torch.save({"w": torch.tensor(1)}, old / numbered)
    torch.save({"w": torch.tensor(2)}, old / "model_final.pth")
    assert tensorkeep.load(old)["model"]["w"] == 2
    assert cli("import", old, folder, "--json")["not_carried"] == []
    assert tensorkeep.load(f"{folder}@imported-final")["model"]["w"] == 2


def test_numbered_folders_of_components_are_a_series(old, folder):
    for step in (20, 100):
        (old / f"net_{step}.pth").mkdir()
        (old / f"net_{step}.pth/config").write_text(json.dumps({"width": step}))
        with open(old / f"net_{step}.pth/encoder", "wb") as file:
            np.savez(file, weight=np.full(2, step))
    (old / "net_20.pth/notes.txt").write_text("x")
    report = cli("import", old, folder, "--json")
    assert (report["imported"], report["not_carried"]) == ([20, 100], ["net_20.pth/notes.txt"])
    assert tensorkeep.Checkpoint(f"{folder}@20").config == {"width": 20}
    assert_same(tensorkeep.load(folder), {"encoder": {"weight": torch.full((2,), 100)}})


def test_packed_files_join_a_series_only_if_they_are_named_like_it(old, folder):
    for name, step in {"net_1.pt.gz": 1, "net_2.pt.gz": 2}.items():
        (old / name).write_bytes(gzip.compress(saved({"w": torch.tensor(step)})))
    assert [row["step"] for row in cli("ls", old, "--json")["checkpoints"]] == [1, 2]
    torch.save({"w": torch.tensor(2)}, old / "net_2.pt")
    (old / "buffer_3.pkl.gz").write_bytes(gzip.compress(saved([])))
    np.save(old / "predictions_2.npy", np.ones(2))
    report = cli("import", old, folder, "--json")
    assert report["not_carried"] == ["buffer_3.pkl.gz", "net_2.pt.gz", "predictions_2.npy"]
    assert [tensorkeep.load(f"{folder}@{step}")["model"]["w"] for step in report["imported"]] == [1, 2]


@pytest.mark.parametrize(
    "array", [np.linspace(0, 1, 40, dtype="float32"), np.eye(3), torch.linspace(0, 1, 40).double(), [0.5] * 400]
)
@pytest.mark.parametrize("printed", [str, repr])
def test_a_score_that_is_an_array_is_skipped_with_a_note(old, folder, array, printed):
    scores = {"stored": array, "mAP": 0.5}
    torch.save({"epoch": 2, "state_dict": network(0).state_dict(), "scores": scores}, old / "model.pth.tar")
    (old / "model_001.txt").write_text(f"per class {printed(array)}\n5 0.125\nAP [0.5] 0.75\nmAP 0.25\n")
    notes = cli("import", old, folder, "--json")["not_carried"]
    assert notes == [f"the score {name!r} as a metric, since it is an array" for name in ("per class", "stored")]
    curves = {"5": ([1], [0.125]), "AP [0.5]": ([1], [0.75]), "mAP": ([1, 2], [0.25, 0.5])}
    assert tensorkeep.Run(folder).history() == curves


def test_a_curve_of_arrays_does_not_cost_the_other_curves(old, folder):
    torch.save(network(0).state_dict(), old / "model_epoch_00000000.pth")
    write_stats(old / "model_epoch_00000000_stats.jgz", iou=[[[1, 2]]], loss=[[3]])
    assert "'train/iou'" in cli("import", old, folder)
    assert tensorkeep.Checkpoint(folder).metrics == {"train/loss": 3}


@pytest.mark.parametrize(
    ("counters", "key", "step"),
    [
        ({"epoch": 3, "step": 8, "global_step": torch.tensor(20)}, "global_step", 20),
        ({"epoch": 3, "iteration": np.int64(20), "step": None}, "iteration", 20),
        ({"epoch": 3, "iter_num": 20.0, "global_step": -1}, "iter_num", 20),
        ({"epoch": 3, "step": 0.01, "iteration": True}, "epoch", 3),
    ],
)
def test_a_single_file_says_which_step_it_holds_and_takes_it_when_asked(old, tmp_path, counters, key, step):
    torch.save({"model": network(0).state_dict(), **counters}, source := old / "last.pt")
    said = cli("import", source, tmp_path / "default")
    assert f"{key} = {step}" in said and "--step auto" in said and steps_of(tmp_path / "default") == [0]
    assert f"from {key}" in cli("import", source, tmp_path / "auto", "--step", "auto")
    assert cli("import", source, tmp_path / "auto", "--step", step, "--json")["already_there"] == [step]


def test_a_step_that_cannot_be_used_is_refused(old, folder):
    for epoch in (1, 2):
        torch.save(network(0).state_dict(), old / f"epoch_{epoch}.pt")
    assert "--step N" in cli("import", old / "epoch_1.pt", folder, "--step", "auto", status=1)
    assert "whole number" in cli("import", old / "epoch_1.pt", folder, "--step", "-1", status=2)
    assert "for one checkpoint" in cli("import", old, folder, "--step", "5", status=2)
    assert not folder.exists()


def test_a_trainers_step_may_have_a_decimal_point_and_any_other_form_is_named(old):
    torch.save({"w": torch.ones(1)}, old / "pytorch_model.bin")
    (old / "trainer_state.json").write_text('{"global_step": 20.0, "log_history": [{"step": 20.0, "loss": 0.25}]}')
    checkpoint = tensorkeep.Checkpoint(old)
    assert_same((checkpoint.step, checkpoint.metrics), (20, {"loss": 0.25}))
    (old / "trainer_state.json").write_text('{"global_step": "20"}')
    with pytest.warns(tensorkeep.StateWarning, match="global_step in .*trainer_state.json is '20', and not a whole"):
        assert_same(tensorkeep.load(old)["model"], {"w": torch.ones(1)})
    (old / "trainer_state.json").write_text('{"global_step": 20, "log_history": [{"step": "20", "loss": 0.25}]}')
    with pytest.warns(tensorkeep.StateWarning, match="rows of log_history in .*trainer_state.json that have no whole"):
        assert_same(tensorkeep.load(old)["model"], {"w": torch.ones(1)})


def test_a_model_in_the_hugging_face_cache(tmp_path):
    cache = tmp_path / "models--someone--net"
    for name in ("blobs", "refs", "snapshots/aaa", "snapshots/bbb"):
        (cache / name).mkdir(parents=True)
    for revision, file in {"aaa": "pytorch_model.bin", "bbb": "weights.pth"}.items():
        torch.save({revision: torch.ones(1)}, cache / "blobs" / revision)
        (cache / "snapshots" / revision / file).symlink_to(f"../../blobs/{revision}")
    with pytest.raises(tensorkeep.NotFoundError, match="no refs/main.*'aaa', 'bbb'"):
        tensorkeep.load(cache)
    for revision in ("aaa", "bbb"):
        (cache / "refs/main").write_text(f"{revision}\r\n", "utf-8-sig")
        assert list(tensorkeep.load(cache)) == [revision]
    (cache / "refs/main").write_text("../..")
    with pytest.raises(tensorkeep.NotFoundError, match="not in the cache"):
        tensorkeep.load(cache)


def test_a_latest_file_that_is_not_utf_8_is_named_as_such(old):
    (old / "global_step1").mkdir()
    torch.save({"module": {}, "global_steps": 1}, old / "global_step1/mp_rank_00_model_states.pt")
    (old / "latest").write_text("global_step1\r\n", "utf-16")
    with pytest.raises(tensorkeep.CheckpointError, match="latest is not UTF-8"):
        tensorkeep.load(old)


@pytest.mark.parametrize("command", ["ls", "show", "verify"])
def test_an_empty_bucket_is_the_only_one_that_is_asked(minio, proxy, command):
    (minio.folder / "data/empty").mkdir(exist_ok=True)
    asked = set()
    proxy.fault = lambda method, path: asked.add(re.split("[/?]", path)[1])
    assert "holds no checkpoint" in cli(command, "s3://empty", status=1)
    assert asked == {"empty"}


class AttributeDict(dict):
    pass


def test_the_step_and_scores_are_found_in_subclasses_of_dict(old, folder, tmp_path):
    torch.save(AttributeDict(model=network(0).state_dict(), iteration=7), tmp_path / "last.pt")
    assert cli("import", tmp_path / "last.pt", folder, "--step", "auto", "--json")["imported"] == [7]
    torch.save({"epoch": 1, "state_dict": {}, "scores": AttributeDict(mAP=0.5)}, old / "model.pth.tar")
    assert tensorkeep.Checkpoint(old).metrics == {"mAP": 0.5}
