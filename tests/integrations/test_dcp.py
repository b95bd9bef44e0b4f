import inspect
import io
import re
import shutil
import subprocess
import sys
from fractions import Fraction

import pytest
import torch
import torch.distributed.checkpoint as stock
from support import (
    ROOT,
    assert_same,
    bytes_in,
    flip_bit,
    full_disk,
    largest_file,
    network,
    noise,
    start_python,
    steps_of,
    train_step,
)
from support.ranks import on_ranks
from torch.distributed.checkpoint.format_utils import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import tensorkeep
from tensorkeep.integrations import dcp

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")


class App:
    """As in torch's tutorial."""

    def __init__(self, seed, *, is_sharded=False):
        self.model = network(seed)
        if is_sharded:
            fully_shard(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1 + seed)
        train_step(self.model, self.optimizer)

    def state_dict(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def load_state_dict(self, state):
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def odd_values(seed):
    return {
        "app": App(seed),
        "step": seed,
        "values": {7: [seed, None], "pair": (torch.full((2,), seed), seed), "fraction": Fraction(seed, 3)},
        "lists": [torch.full((), seed), [{"deep": seed}], Fraction(seed, 5)],
        "long": [torch.full((2,), seed + number) for number in range(300)],
        "file": io.BytesIO(bytes([seed])),
    }


@pytest.mark.parametrize("name", ["save", "async_save", "load"])
def test_the_signatures_are_torchs(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (dcp, stock))
    assert all((ours[key].kind, ours[key].default) == (found.kind, found.default) for key, found in theirs.items())


@pytest.mark.parametrize("saver", [dcp, stock])
@pytest.mark.parametrize("make", [odd_values, lambda seed: network(seed).state_dict()])
def test_a_load_gives_what_torchs_own_save_and_load_give(tmp_path, saver, make):
    results = []
    for module, loader, folder in ((saver, dcp, tmp_path / "a/step-1"), (stock, stock, tmp_path / "b")):
        metadata, state = module.save(make(1), checkpoint_id=folder), make(2)
        loader.load(state, checkpoint_id=folder)
        if "app" in state:
            state |= {"app": state["app"].state_dict(), "file": state["file"].getvalue()}
        results.append((state, sorted(metadata.state_dict_metadata)))
    assert_same(*results)


def test_folders_share_their_bytes_and_deleting_one_frees_its_checkpoint(tmp_path):
    def state(step):
        return {"frozen": {"weight": noise(4, 0)}, "trained": {"weight": noise(2, step)}}

    for step in (10, 20, 30):
        dcp.save(state(step), storage_writer=stock.FileSystemWriter(tmp_path / f"step-{step}"))
    assert 10 << 20 < bytes_in(tmp_path) < 11 << 20 and (tmp_path / "step-30/.metadata").is_file()
    shutil.rmtree(tmp_path / "step-10")
    (tmp_path / "step-20").rename(tmp_path / "kept")
    dcp.save(state(40), checkpoint_id=tmp_path / "step-40")
    assert steps_of(tmp_path / "tensorkeep") == [20, 30, 40] and bytes_in(tmp_path) < 11 << 20
    loaded = state(0)
    dcp.load(loaded, storage_reader=stock.FileSystemReader(tmp_path / "kept"))
    assert_same(loaded, state(20))
    assert_same(tensorkeep.load(tmp_path / "step-30"), state(30))


def test_damage_and_a_missing_folder_raise_our_errors(tmp_path):
    dcp.save({"weight": noise(1, 0)}, checkpoint_id=tmp_path / "latest")
    flip_bit(largest_file(tmp_path / "tensorkeep", 1), 10_000)
    with pytest.raises(tensorkeep.DamagedError, match="weight"):
        dcp.load({"weight": noise(1, 1)}, checkpoint_id=tmp_path / "latest")
    with pytest.raises(tensorkeep.NotFoundError):
        dcp.load({}, checkpoint_id=tmp_path / "absent")


def test_a_future_has_the_outcome_and_the_next_save_begins_afresh(tmp_path):
    state = {"weight": noise(1, 0)}
    with full_disk(), pytest.raises(tensorkeep.CheckpointError, match="Could not save"):
        dcp.async_save(state, checkpoint_id=tmp_path / "step-1").result()
    future = dcp.async_save(state, checkpoint_id=tmp_path / "step-2")
    future.staging_completion.result()
    state["weight"].zero_()
    assert list(future.upload_completion.result().state_dict_metadata) == ["weight"]
    dcp.load(state, checkpoint_id=tmp_path / "step-2")
    assert state["weight"].equal(noise(1, 0)) and not (tmp_path / "step-1").exists()


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_two_jobs_may_save_into_one_parent(tmp_path):
    other_job = """
        import sys, torch
        from tensorkeep.catalog.lock import lock_run
        from tensorkeep.integrations import dcp
        from tensorkeep.storage.locations import open_storage
        dcp.save({"value": 2}, checkpoint_id=f"{sys.argv[1]}/b")
        print(flush=True), input()
        with lock_run(open_storage(f"{sys.argv[1]}/tensorkeep")):  # As in the middle of a save.
            print(flush=True), input()
    """
    dcp.save({"value": 1}, checkpoint_id=tmp_path / "a")
    process = start_python(other_job, tmp_path, stdin=subprocess.PIPE)
    for value, files in ((3, 0), (4, 1)):
        process.stdout.readline()
        dcp.save({"value": value}, checkpoint_id=tmp_path / "a")
        print(file=process.stdin, flush=True)
        assert len(list(tmp_path.glob("a/*.distcp"))) == files
        dcp.load(loaded := {"value": 0}, checkpoint_id=tmp_path / "a")
        assert loaded == {"value": value}
    process.communicate()
    assert tensorkeep.load(tmp_path / "b") == {"value": 2}


def test_another_planner_is_left_to_torch(tmp_path):
    planner = type("Planner", (stock.DefaultSavePlanner,), {})()
    dcp.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path / "own", planner=planner)
    assert list(tmp_path.glob("own/*.distcp")) and not (tmp_path / "tensorkeep").exists()


def test_torchs_own_load_reads_a_run(folder):
    saved, loaded, plain = App(1), App(2), App(3)
    with tensorkeep.Run(folder) as run:
        run.track(model=saved.model, optimizer=saved.optimizer)
        run.save(1)
    state = loaded.state_dict()
    stock.load(state, storage_reader=dcp.Reader(folder))
    loaded.load_state_dict(state)
    stock.load({"model": plain.model, "optimizer": plain.optimizer}, storage_reader=dcp.Reader(run, by_name=False))
    for app in (loaded, plain):
        assert_same(app.state_dict(), saved.state_dict())
    everything = {}
    stock.state_dict_loader._load_state_dict(
        everything, dcp.Reader(folder), no_dist=True, planner=_EmptyStateDictLoadPlanner()
    )
    assert_same(everything["model"], dict(saved.model.state_dict()))


def save_sharded(rank, folder):
    app = App(1, is_sharded=True)
    dcp.async_save({"app": app, "data": {f"rank_{rank}": rank}}, checkpoint_id=f"{folder}/ours/step-1").result()
    stock.save({"app": app}, checkpoint_id=f"{folder}/stock")


def load_sharded(rank, folder):
    apps, data = [App(seed, is_sharded=True) for seed in (2, 3)], {f"rank_{rank % 2}": None}
    dcp.load({"app": apps[0], "data": data}, checkpoint_id=f"{folder}/ours/step-1")
    dcp.load({"app": apps[1]}, checkpoint_id=f"{folder}/stock")
    ours, theirs = (
        [t for t in torch.utils._pytree.tree_leaves(app.state_dict()) if torch.is_tensor(t)] for app in apps
    )
    sharded = [
        (one.to_local(), other.to_local()) for one, other in zip(ours, theirs, strict=True) if hasattr(one, "to_local")
    ]
    assert (
        len(sharded) == 18
        and all(one.equal(other) for one, other in sharded)
        and data == {f"rank_{rank % 2}": rank % 2}
    )


def test_a_sharded_save_loads_on_another_number_of_ranks(folder):
    on_ranks(2, save_sharded, folder)
    on_ranks(3, load_sharded, folder)


TITAN = ROOT / ".tools/titan"


def train_with_torchtitan(rank, home):
    sys.path.append(str(TITAN))
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

    page = (ROOT / "docs/how-to/come-from-dcp.md").read_text()
    exec(re.search(r"```text\n(.*?)\n\n#", page, re.DOTALL)[1], {})

    def train(folder, seed, steps, mode):
        model = fully_shard(network(seed))
        optimizers = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", fused=False)]).build(
            model_parts=[model]
        )
        schedulers = LRSchedulersContainer.Config(warmup_steps=3).build(optimizers=optimizers, training_steps=9)
        config = CheckpointManager.Config(interval=1, keep_latest_k=2, async_mode=mode)
        parts = {"model_parts": [model], "optimizers": optimizers, "lr_schedulers": schedulers}
        manager = config.build(**parts, ema=None, extra_states={}, sd_adapter=None, base_folder=f"{home}/{folder}")
        assert manager.load() == (steps[0] > 1)
        for step in steps:
            torch.manual_seed(step)
            train_step(model, optimizers)
            schedulers.step()
            manager.save(step)
        manager.close()
        torch.distributed.barrier()
        return [parameter.to_local().detach() for parameter in model.parameters()]

    unbroken = train("unbroken", 0, range(1, 9), "disabled")
    train("broken", 0, range(1, 4), "async")
    assert_same(train("broken", 1, range(4, 9), "async"), unbroken)


@pytest.mark.skipif(not TITAN.exists(), reason="`make test` installs torchtitan")
def test_the_recipe_for_torchtitan_resumes_exactly(tmp_path):
    on_ranks(2, train_with_torchtitan, tmp_path)
    folder = tmp_path / "broken/checkpoint"
    assert sorted(path.name for path in folder.iterdir()) == ["step-7", "step-8", "tensorkeep"]
    assert steps_of(folder / "tensorkeep") in ([7, 8], [6, 7, 8])  # It deletes on a thread of its own.
