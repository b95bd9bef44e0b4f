import itertools
import os
import random
import shutil
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState, PartialState
from support import assert_same, steps_of, zero
from support.ranks import on_ranks
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, Dataset

import tensorkeep
from tensorkeep.integrations.accelerate import track_accelerator

pytestmark = pytest.mark.filterwarnings("ignore:The batch size or the number of ranks")

if __name__ == "<run_path>":  # The ranks are forked from this process, which spares each of them a slow import.
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed  # noqa: F401


def forget_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def fresh_accelerator():
    yield
    forget_accelerator()


def new_accelerator(layout="plain", *, accumulation=1, **loading):
    """On a CPU, Accelerate must be talked into FSDP and DeepSpeed."""
    forget_accelerator()
    options = {
        "dataloader_config": accelerate.DataLoaderConfiguration(**loading),
        "gradient_accumulation_steps": accumulation,
    }
    if layout == "plain":
        return accelerate.Accelerator(cpu=True, **options)
    if layout == "fsdp":
        accelerator = accelerate.Accelerator(cpu=True, **options)
        accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
        PartialState._shared_state["distributed_type"] = accelerate.DistributedType.FSDP
        accelerator.state.distributed_type = accelerate.DistributedType.FSDP
        return accelerator
    zero.start()
    small = {"reduce_bucket_size": 100, "allgather_bucket_size": 100, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": int(layout[-1]), **small}}
    plugin = accelerate.DeepSpeedPlugin(config | {"gradient_accumulation_steps": accumulation})
    prepare = PartialState._prepare_backend
    with mock.patch.object(PartialState, "_prepare_backend", lambda self, cpu, *rest: prepare(self, True, *rest)):
        return accelerate.Accelerator(deepspeed_plugin=plugin, **options)


class Rows(Dataset):
    """Each sample is its index and a random number. It lists the samples that are loaded."""

    def __init__(self, length=23):
        self.length, self.loaded = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.tensor([index, random.random()])


def indices(batches):
    return [int(row[0]) for batch in batches for row in batch]


# Loaders


def read(folder, stop=None, *, batch_size=2, workers=0, **loading):
    """Up to `stop` batches of two epochs. Returns them, whether each ended its epoch, and the samples loaded."""
    accelerator, rows = new_accelerator(**loading), Rows()
    torch.manual_seed(0 if loading.get("use_seedable_sampler") else accelerator.process_index)
    loader = accelerator.prepare(DataLoader(rows, batch_size, shuffle=True, num_workers=workers))
    batches, ends = [], []
    with tensorkeep.Run(folder) as run:
        track_accelerator(run, accelerator)
        step = run.resume()
        for _ in range(loader.epoch, 2):
            for batch in loader:
                batches.append(batch.tolist())
                ends.append(accelerator.gradient_state.end_of_dataloader)
                if len(batches) == stop:
                    run.save(step + stop)
                    loader.set_epoch(2)  # This ends the workers now.
                    return batches, ends, rows.loaded
    return batches, ends, rows.loaded


def check_loader(folder, **options):
    unbroken, ends, _ = read(f"{folder}/unbroken", **options)
    epoch = len(unbroken) // 2
    assert ends == ([False] * (epoch - 1) + [True]) * 2
    assert indices(unbroken[:epoch]) != indices(unbroken[epoch:])
    done = 0
    for count in (2, epoch - 3, 1, 2, None):  # The third start has only the epoch's last batch.
        batches, resumed_ends, loaded = read(f"{folder}/run", count, **options)
        span = slice(done, count and done + count)
        assert (batches, resumed_ends) == (unbroken[span], ends[span])
        assert loaded == ([] if options.get("workers") else indices(batches))
        done += len(batches)
    return indices(unbroken[:epoch])


@pytest.mark.parametrize(
    "options", [{}, {"workers": 1}, {"use_seedable_sampler": True}, {"use_stateful_dataloader": True}], ids=str
)
def test_a_map_style_loader_resumes_without_loading_what_it_skips(folder, options):
    assert sorted(check_loader(folder, **options)) == list(range(23))


def test_another_batch_size_goes_on_from_the_same_sample(folder):
    before, _, _ = read(folder, 3)
    with pytest.warns(tensorkeep.StateWarning, match="carries over in samples"):
        after, ends, _ = read(folder, 4, batch_size=5)
    assert sorted(indices(before + after)) == list(range(23))
    assert ends == [False, False, False, True]


def test_a_loader_that_dispatches_is_replayed(folder):
    unbroken, _, _ = read(folder / "unbroken", dispatch_batches=True)
    before, _, _ = read(folder / "run", 3, dispatch_batches=True)
    assert before + read(folder / "run", dispatch_batches=True)[0] == unbroken


def test_batches_are_still_moved_to_the_device():
    prepared = new_accelerator().prepare(DataLoader(range(4), 2))
    prepared.device = torch.device("meta")
    assert [batch.device.type for batch in tensorkeep.ResumableLoader(prepared)] == ["meta", "meta"]


def test_an_epoch_that_the_first_release_began_ends_in_its_order(folder):
    """The position and the order are what that version gave."""
    position = {
        "seed": 900450186894289455,
        "epoch": 0,
        "batches": 3,
        "detail": {"generators": [], "length": 12},
        "kind": "replayed",
    }
    with tensorkeep.Run(folder) as run:
        run.track(accelerator=tensorkeep.Attributes(new_accelerator(), only=["step"]))
        run.save(3, state={"loader": position})
    first, _, _ = read(folder, 2)
    second, _, _ = read(folder, 8)
    assert indices(first + second[:-1]) == [12, 18, 7, 21, 2, 6, 5, 22, 1, 17, 11, 14, 9, 3, 0, 10, 20]
    rest, _, loaded = read(folder)
    assert loaded == indices(rest)
    assert sorted(indices(second[-1:] + rest)) == list(range(23))


# Hooks


class Job:
    """A training with an EMA, and hooks like those of diffusers' examples."""

    def __init__(self, layout="plain", *, seed=0, hooks=True):
        self.accelerator = accelerator = new_accelerator(layout, accumulation=2)
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(2, 5), nn.Dropout(0.2), nn.Linear(5, 3))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        if layout == "zero3":  # The engine takes over a scheduler of DeepSpeed's own.
            scheduler = zero.start().runtime.lr_schedules.WarmupLR(optimizer, 0.001, 0.01, 10)
        loader = DataLoader(Rows(), 2, shuffle=True)
        prepared = accelerator.prepare(model, optimizer, scheduler, loader)
        self.model, self.optimizer, self.scheduler, loader = prepared
        self.batches = itertools.chain.from_iterable(itertools.repeat(loader))
        self.ema, self.calls = torch.full((2000,), float(seed)), []
        if hooks:
            accelerator.register_save_state_pre_hook(self.save_hook)
            accelerator.register_load_state_pre_hook(self.load_hook)

    def save_hook(self, models, weights, folder):
        self.calls.append(("save", len(models), len(weights)))
        Path(folder, f"rank{self.accelerator.process_index}").write_text("here")
        if self.accelerator.is_main_process:
            os.makedirs(f"{folder}/unet/empty")
            torch.save(self.ema, f"{folder}/ema.pt")
            while weights:
                torch.save(weights.pop(), f"{folder}/unet/weights.pt")

    def load_hook(self, models, folder):
        self.calls.append(("load", len(models)))
        self.found = sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*"))
        self.ema = torch.load(f"{folder}/ema.pt")
        while models:
            models.pop().load_state_dict(torch.load(f"{folder}/unet/weights.pt"))

    def train(self, folder, stop, **options):
        with tensorkeep.Run(folder, **options) as run:
            track_accelerator(run, self.accelerator)
            for _ in run.steps(stop):
                self.update()
        return self

    def update(self):
        for batch in self.batches:
            with self.accelerator.accumulate(self.model):
                loss = self.model(batch).square().mean()
                self.accelerator.backward(loss)
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
            if self.accelerator.sync_gradients:
                self.ema = 0.9 * self.ema + self.accelerator.reduce(loss.detach())
                return


def trained(folder):
    return {name: part for name, part in tensorkeep.load(folder).items() if name != "accelerator"}


def test_hooks_are_called_once_for_each_save_and_resume(folder, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    unbroken = Job().train(tmp_path / "unbroken", 8)
    assert Job().train(folder, 4, save_every=2).calls == [("save", 1, 1)] * 2
    resumed = Job(seed=1).train(folder, 8)
    assert resumed.calls == [("load", 1), ("save", 1, 1)]
    assert resumed.found == ["ema.pt", "rank0", "unet", "unet/empty", "unet/weights.pt"]
    assert_same(resumed.ema, unbroken.ema)
    assert_same(trained(folder), trained(tmp_path / "unbroken"))
    assert not list(scratch.glob("tensorkeep*"))


def test_a_checkpoint_from_before_hooks_were_saved_resumes_with_a_warning(folder):
    old = Job()
    old.accelerator.step = 6
    with tensorkeep.Run(folder) as run:
        track_accelerator(run, old.accelerator)
        run.track(accelerator=tensorkeep.Attributes(old.accelerator, only=["step"]))
        run.save(3)
    new = Job(seed=1)
    with pytest.warns(tensorkeep.StateWarning, match="keeps its live value"):
        new.train(folder, 3)
    assert (new.calls, new.ema[0], new.accelerator.step) == ([], 1, 6)
    assert_same(new.model.state_dict(), old.model.state_dict())


def test_files_that_no_hook_loads_are_announced(folder):
    Job().train(folder, 1)
    with pytest.warns(tensorkeep.StateWarning, match="'ema.pt'.*no load hook"):
        Job(hooks=False).train(folder, 2)
    assert tensorkeep.load(folder)["accelerator"] == {"step": 4}


def test_hooks_may_be_registered_late_and_the_accelerator_tracked_again(folder):
    job = Job(hooks=False)
    with warnings.catch_warnings(), tensorkeep.Run(folder) as run:
        warnings.simplefilter("error")
        track_accelerator(run, job.accelerator)
        run.save(1)
        track_accelerator(run, job.accelerator)
        job.accelerator.register_save_state_pre_hook(job.save_hook)
        run.save(2)
    assert tensorkeep.load(folder)["accelerator"]["hook_files"]["rank0"] == b"here"


def test_a_hooks_pickle_is_given_back_as_bytes(folder):
    Job().train(folder, 1)
    with mock.patch("torch.load", side_effect=AssertionError), mock.patch("pickle.loads", side_effect=AssertionError):
        stored = tensorkeep.load(folder)["accelerator"]["hook_files"]["ema.pt"]
    assert type(stored) is bytes and b"data.pkl" in stored


def test_a_file_outside_of_the_hooks_folder_is_refused(folder, tmp_path):
    job = Job()
    with tensorkeep.Run(folder) as run:
        track_accelerator(run, job.accelerator)
        run.track(accelerator={"step": 0, "hook_files": {str(tmp_path / "stray"): b""}})
        run.save(1)
    with pytest.raises(tensorkeep.CheckpointError, match="outside of the hooks' folder"):
        Job().train(folder, 1)
    assert not (tmp_path / "stray").exists()


# Many ranks

LAYOUTS = ["plain", "fsdp", "zero2", "zero3"]


def live_values(job):
    """The whole weights and first moments, by name."""
    if job.accelerator.distributed_type.name == "DEEPSPEED":
        return dict(zero.full_weights(job.model)), zero.full_moments(job.model, "exp_avg")

    def whole(tensor):
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()

    parameters = dict(job.accelerator.unwrap_model(job.model).named_parameters())
    moments = {name: whole(job.optimizer.state[value]["exp_avg"]) for name, value in parameters.items()}
    return {name: whole(value) for name, value in parameters.items()}, moments


def resume_exactly(root, layout):
    unbroken = Job(layout).train(f"{root}/unbroken-{layout}", 5)
    assert isinstance(next(unbroken.model.parameters()), DTensor) == (layout == "fsdp")
    expected = live_values(unbroken), unbroken.ema, unbroken.scheduler.state_dict()
    Job(layout).train(f"{root}/{layout}", 2)
    job = Job(layout, seed=1).train(f"{root}/{layout}", 5)
    assert_same((live_values(job), job.ema, job.scheduler.state_dict()), expected)
    offered = int(layout == "plain")
    assert job.calls == [("load", offered), ("save", 1, offered)]
    assert {"rank0", "rank1"} < set(job.found)
    parts = tensorkeep.Checkpoint(f"{root}/{layout}").parts
    assert ("optimizer" in parts, "scheduler" in parts) == (layout in ("plain", "fsdp"), layout != "zero3")
    if dist.get_rank() == 0:
        torch.save(expected, f"{root}/{layout}.truth")


def use_own_temporary_directory(root):
    """As on a machine of its own."""
    tempfile.tempdir = tempfile.mkdtemp(dir=root)


def fail_in_a_hook(rank, root):
    job = Job()
    job.accelerator.register_save_state_pre_hook(lambda *_: 1 / (1 - rank))
    with pytest.raises(ZeroDivisionError if rank else tensorkeep.CheckpointError, match="division by zero"):
        job.train(f"{root}/failed", 1)


def save_on_rank_0_alone(rank, root):
    job = Job()
    if rank == 0:
        with tensorkeep.Run(f"{root}/alone", group=False) as run:
            track_accelerator(run, job.accelerator)
            run.save(1)
            assert run.resume() == 1
        assert job.calls == [("save", 1, 1), ("load", 1)]
    dist.barrier()


def on_two_ranks(rank, root):
    for name, options in {"dealt": {}, "split": {"split_batches": True, "batch_size": 4}}.items():
        shares = [None, None]
        dist.all_gather_object(shares, check_loader(f"{root}/{name}", **options))
        assert set(shares[0] + shares[1]) == set(range(23))  # The ranks' seeds differ, but they share one order.
    Path(root, f"read-{rank}").write_text(" ".join(map(str, indices(read(f"{root}/position", 2)[0]))))
    fail_in_a_hook(rank, root)
    save_on_rank_0_alone(rank, root)
    for layout in LAYOUTS:
        if layout == "fsdp":
            use_own_temporary_directory(root)
        resume_exactly(root, layout)


def on_three_ranks(rank, root):
    Path(root, f"read-later-{rank}").write_text(
        " ".join(map(str, indices(read(f"{root}/position", 3, batch_size=1)[0])))
    )
    for layout in LAYOUTS:
        job = Job(layout, seed=2)
        with pytest.warns(tensorkeep.StateWarning, match="saved by 2 ranks"):
            job.train(f"{root}/{layout}", 5)
        assert_same((live_values(job), job.ema, job.scheduler.state_dict()), torch.load(f"{root}/{layout}.truth"))
        job.train(f"{root}/{layout}", 6)


@pytest.fixture(scope="module")
def saved_by_two(tmp_path_factory):
    root = tmp_path_factory.mktemp("two")
    on_ranks(2, on_two_ranks, root, frameworks=True)
    return root


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_resumes_exactly_and_exports_its_model(saved_by_two, layout, file):
    (weights, _), *_ = torch.load(saved_by_two / f"{layout}.truth")
    tensorkeep.export(f"{saved_by_two}/{layout}@5", file)
    assert_same(dict(sorted(tensorkeep.load(file).items())), dict(sorted(weights.items())))


def test_one_process_resumes_what_two_ranks_sharded(saved_by_two):
    job = Job(seed=2, hooks=False)
    job.accelerator.register_load_state_pre_hook(lambda _, folder: job.load_hook([], folder))
    with pytest.warns(tensorkeep.StateWarning, match="saved by 2 ranks"):
        job.train(saved_by_two / "unbroken-fsdp", 5)
    assert_same((live_values(job), job.ema, job.scheduler.state_dict()), torch.load(saved_by_two / "fsdp.truth"))


def test_one_process_goes_on_in_the_order_of_two_ranks(saved_by_two, folder):
    shutil.copytree(saved_by_two / "position", folder)
    with pytest.warns(tensorkeep.StateWarning, match="saved by 2 ranks"):
        rest, _, _ = read(folder, 8)
    seen = [int(index) for rank in range(2) for index in (saved_by_two / f"read-{rank}").read_text().split()]
    assert sorted(seen + indices(rest)) == list(range(23))


@pytest.mark.slow
def test_three_ranks_resume_with_equal_values(saved_by_two):
    on_ranks(3, on_three_ranks, saved_by_two, frameworks=True)
    assert all(steps_of(saved_by_two / layout) == [2, 5, 6] for layout in LAYOUTS)
    seen = [index for path in saved_by_two.glob("read-*") for index in path.read_text().split()]
    # Eight samples do not divide among three ranks, so two of them come again.
    assert (len(seen), len(set(seen))) == (17, 15)


@pytest.mark.filterwarnings("ignore::tensorkeep.HealthWarning")
@pytest.mark.parametrize("poisoned", [2, 5])
def test_a_guard_drops_a_prepared_loaders_batch_at_the_next_start(tmp_path, poisoned):
    def train(name, numbers, guard):
        torch.manual_seed(0)
        accelerator, model = new_accelerator(), nn.Linear(1, 1)
        rows = torch.tensor([[torch.inf if number == poisoned else float(number)] for number in numbers])
        model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), DataLoader(rows))
        with tensorkeep.Run(tmp_path / name, save_every=2, guard=guard) as run:
            track_accelerator(run, accelerator)
            step = run.resume()
            for _ in loader.epochs(1):
                for inputs in loader:
                    accelerator.backward(loss := model(inputs).square().mean())
                    optimizer.step()
                    optimizer.zero_grad()
                    step += 1
                    run.log(step, loss=loss)
                    run.end_step(step)
        return model.state_dict()

    with pytest.raises(tensorkeep.DivergedError, match=f"at step {poisoned + 1}"):
        train("guarded", range(8), tensorkeep.Guard("loss"))
    clean = train("clean", [number for number in range(8) if number != poisoned], None)
    assert_same(train("guarded", range(8), tensorkeep.Guard("loss")), clean)
