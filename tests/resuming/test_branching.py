"""`resume(start_from=...)` begins a run from another checkpoint, and the same command can be requeued."""

import contextlib
import hashlib
import shutil
import warnings

import pytest
import torch
from support import assert_same, cli, flip_bit, largest_file, network, steps_of, train_step
from support.ranks import on_ranks
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import tensorkeep


def build(seed=0, lr=0.1, schedule=lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9), width=8):
    model = network(seed, width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    data = tensorkeep.ResumableLoader(DataLoader(range(50), shuffle=True))
    return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer), "data": data}


def train(place, total, parts=None, options=None, **resuming):
    parts = parts or build()
    with tensorkeep.Run(place, save_every=2, **options or {}) as run:
        run.track(**parts)
        run.resume(**resuming)
        for step in run.steps(total):
            rate = float(parts["optimizer"].param_groups[0]["lr"])
            run.log(step, lr=rate, batch=next(parts["data"]), loss=train_step(parts["model"], parts["optimizer"]))
            parts["scheduler"].step()
    return run


@pytest.fixture
def main(tmp_path):
    train(tmp_path / "main", 8)
    return tmp_path / "main"


def fingerprint(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


def test_a_branch_goes_on_as_its_source_did_and_leaves_it_alone(main, place):
    before = fingerprint(main)
    run = train(place, 8, build(seed=1), start_from=f"{main}@4")
    assert steps_of(place) == [4, 6, 8]
    assert_same(tensorkeep.load(place), tensorkeep.load(main))
    assert run.history() == tensorkeep.Run(main).history()
    assert fingerprint(main) == before


def test_a_requeued_command_needs_no_source_and_keeps_its_provenance(main, folder, tmp_path):
    command = {"start_from": f"{main}@4", "fresh": "scheduler"}
    train(tmp_path / "unbroken", 8, **command)
    train(folder, 4, **command)
    source = tensorkeep.Checkpoint(f"{main}@4").source
    shutil.rmtree(main)
    train(folder, 6, **command)
    run = train(folder, 8, **command)
    assert_same(tensorkeep.load(folder), tensorkeep.load(tmp_path / "unbroken"))
    for checkpoint in run.checkpoints():
        started = checkpoint.provenance.started_from
        assert (started.source, started.step, list(started.fresh)) == (source, 4, ["scheduler"])


def test_the_mirror_wins_over_the_source(main, folder, tmp_path):
    options = {"mirror": tmp_path / "mirror"}
    train(folder, 6, options=options, start_from=f"{main}@2")
    shutil.rmtree(folder)
    assert train(folder, 8, options=options, start_from=f"{main}@2").resumed_from.step == 6


def test_it_shares_the_sources_files(tmp_path, folder):
    train(tmp_path / "main", 2, build(width=60_000))
    train(folder, 2, build(seed=1, width=60_000), start_from=tensorkeep.Run(tmp_path / "main").latest)
    assert sum(path.stat().st_size for path in folder.glob("data/*") if path.stat().st_nlink == 1) < 50_000
    shutil.rmtree(tmp_path / "main")
    cli("verify", folder)


SCHEDULES = {
    "linear": lambda optimizer: lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 4),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=10),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1)),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)], [2]
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_a_fresh_scheduler_keeps_the_scripts_rates(main, folder, tmp_path, schedule):
    alone, parts = build(lr=0.02, schedule=schedule), build(lr=0.02, schedule=schedule)
    expected = train(tmp_path / "alone", 4, alone).history()["lr"][1]
    train(folder, 6, build(lr=0.02, schedule=schedule), start_from=f"{main}@4", fresh="scheduler")
    run = train(folder, 8, parts, start_from=f"{main}@4", fresh="scheduler")
    assert run.history()["lr"][1][4:] == expected
    assert parts["optimizer"].state_dict()["param_groups"] == alone["optimizer"].state_dict()["param_groups"]
    assert all(state["step"] == 8 for state in parts["optimizer"].state.values())


def test_a_tensor_rate_stays_the_same_tensor(tmp_path, folder):
    train(tmp_path / "main", 2, build(lr=torch.tensor(0.1)))
    parts = build(lr=torch.tensor(0.02))
    rate = parts["optimizer"].param_groups[0]["lr"]
    train(folder, 2, parts, start_from=tmp_path / "main", fresh="scheduler")
    assert parts["optimizer"].param_groups[0]["lr"] is rate
    assert rate == torch.tensor(0.02)


def test_a_fresh_optimizer_follows_the_restored_scheduler(main, folder):
    run = train(folder, 8, (parts := build()), start_from=f"{main}@4", fresh="optimizer")
    assert run.history()["lr"] == tensorkeep.Run(main).history()["lr"]
    assert all(state["step"] == 4 for state in parts["optimizer"].state.values())


def test_a_fine_tune_starts_at_step_0_without_the_curves(main, folder):
    run = train(folder, 2, build(seed=1), start_from=main, fresh=["step", "optimizer", "scheduler", "data"])
    assert steps_of(folder) == [0, 2]
    assert run.history()["lr"] == ([1, 2], [0.1, 0.1 * 0.9])
    assert_same(tensorkeep.load(f"{folder}@0")["model"], tensorkeep.load(main)["model"])


def test_from_another_tools_file(main, folder, tmp_path):
    saved = tensorkeep.load(main)
    weights = {f"module.{key}": value for key, value in saved["model"].items()}
    old = {"step": 8, "state_dict": weights, "opt": saved["optimizer"], "lr_sched": saved["scheduler"]}
    torch.save(old, tmp_path / "old.pt")
    train(folder, 8, build(seed=1), start_from=tmp_path / "old.pt", fresh="data")
    assert steps_of(folder) == [8]
    for part in ("model", "optimizer", "scheduler"):
        assert_same(tensorkeep.load(folder)[part], saved[part])


@pytest.mark.parametrize("write", [torch.save, tensorkeep.save])
def test_from_bare_weights(folder, file, write):
    write(network(5).state_dict(), file)
    with pytest.raises(tensorkeep.MismatchError, match=r"add \['optimizer', 'scheduler', 'data'\] to fresh="):
        train(folder, 0, start_from=file)
    with pytest.warns(tensorkeep.StateWarning, match="names no step"):
        train(folder, 0, start_from=file, fresh=["optimizer", "scheduler", "data"])
    assert_same(tensorkeep.load(folder)["model"], network(5).state_dict())


def test_a_file_in_which_two_states_fit_is_refused(folder, tmp_path):
    torch.save({"net": network(1).state_dict(), "ema": network(2).state_dict()}, tmp_path / "two.pt")
    with pytest.raises(tensorkeep.MismatchError, match="'net', 'ema'"):
        train(folder, 0, start_from=tmp_path / "two.pt", fresh=["optimizer", "scheduler", "data"])


def test_mistakes_are_refused_and_nothing_is_saved(main, folder):
    flip_bit(largest_file(main, 1))
    for resuming, error, words in [
        ({"start_from": f"{main}@5"}, tensorkeep.NotFoundError, "Its steps: 2, 4, 6, 8"),
        ({"start_from": main, "fresh": "sheduler"}, ValueError, "'scheduler'"),
        ({"fresh": "scheduler"}, ValueError, "start_from"),
        ({"start_from": f"{main}@2"}, tensorkeep.DamagedError, "@#1 is damaged"),
    ]:
        with pytest.raises(error, match=words):
            train(folder, 8, **resuming)
    with pytest.raises(tensorkeep.MismatchError, match=r"add \['extra'\] to fresh="):
        train(folder, 8, build() | {"extra": {"count": 0}}, start_from=main)
    assert steps_of(folder) == []


def test_a_part_that_is_left_behind_is_named(main, folder):
    with tensorkeep.Run(folder) as run, pytest.warns(tensorkeep.StateWarning, match="'optimizer', 'scheduler', 'data'"):
        run.track(model=network(1))
        run.resume(start_from=main)


def sharded_branch(rank, folder):
    from torch.distributed.fsdp import fully_shard

    warnings.simplefilter("error", tensorkeep.CheckpointWarning)
    for name, resuming in (("main", {}), ("branch", {"start_from": f"{folder}/main@2"})):
        torch.manual_seed(len(name))
        model = fully_shard(torch.nn.Linear(4, 6))
        torch.manual_seed(rank + len(name))
        with tensorkeep.Run(f"{folder}/{name}", save_every=2) as run:
            run.track(model=model, optimizer=(optimizer := torch.optim.AdamW(model.parameters())))
            run.resume(**resuming)
            for _ in run.steps(4):
                train_step(model, optimizer)


def test_on_several_ranks(tmp_path):
    on_ranks(2, sharded_branch, tmp_path)
    assert_same(tensorkeep.load(tmp_path / "branch"), tensorkeep.load(tmp_path / "main"))


@pytest.mark.parametrize(
    ("name", "values", "step"),
    [
        ("step-200.pt", {}, 200),
        ("resnet50_iter_0200.pt", {"epoch": 3}, 200),
        ("step-200.pt", {"global_step": 199}, 199),
        ("checkpoint-200/model.pt", {}, 200),
        ("checkpoint_4.pt", {"epoch": 3}, 3),
        *((name, {}, 0) for name in ("resnet50.pt", "step-10k.pt", "timestep50.pt", "step200-sweep/model.pt")),
    ],
)
def test_a_name_may_give_the_step(folder, tmp_path, name, values, step):
    file = tmp_path / "old" / name
    file.parent.mkdir(parents=True)
    torch.save({"model": network(1).state_dict(), **values}, file)
    with tensorkeep.Run(folder) as run:
        run.track(model=network(2))
        with contextlib.nullcontext() if step else pytest.warns(tensorkeep.StateWarning, match="names no step"):
            assert run.resume(start_from=file) == step
