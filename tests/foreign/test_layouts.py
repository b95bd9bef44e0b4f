import gzip
import json
import math
import os
import shutil

import numpy as np
import pytest
import torch
from support import MIB, assert_same, bytes_in, cli, files_in, needs_torchscript, network, noise, steps_of, train_step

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
