import math
import shutil
import signal

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from support import assert_same, cli
from support.ranks import on_ranks
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import tensorkeep
from tensorkeep import DivergedError, Guard, HealthWarning
from tensorkeep.integrations.lightning import ExactResume, TensorkeepCheckpointIO, with_tensorkeep

pytestmark = pytest.mark.filterwarnings("ignore")

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Killed(BaseException):
    pass


class Poisoned(lightning.LightningModule):
    """`poisons` has what is wrong with a batch, by its number in the whole training. Six batches are an epoch."""

    def __init__(self, poisons):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 12), torch.nn.Dropout(0.2), torch.nn.Linear(12, 1))
        self.register_buffer("center", torch.zeros(1))
        self.poisons, self.trained_on = poisons, {}

    def training_step(self, inputs, index):
        number = 6 * self.current_epoch + index + 1
        self.trained_on[number], poison = inputs.tolist(), self.poisons.get(number)
        loss = self.net(inputs).square().mean()
        if poison == "kill":
            raise Killed
        if poison == "signal":
            signal.raise_signal(signal.SIGTERM)
        if poison == "gradient":
            loss.register_hook(lambda gradient: gradient * math.nan)
        if poison == "buffer":
            self.center.fill_(math.nan)
        loss = loss + {"loss": math.nan, "spike": 1000}.get(poison, 0)
        self.log("train_loss", loss)
        return {"loss": loss, "size": len(inputs)}

    def on_train_batch_end(self, outputs, *_):
        assert outputs["size"] == 4

    def validation_step(self, inputs):
        self.log("val_loss", -float(self.global_step))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def train_dataloader(self):
        ranks = self.trainer.world_size
        rows = torch.randn(24 * ranks, 8, generator=torch.Generator().manual_seed(0))
        return tensorkeep.ResumableLoader(
            DataLoader(rows, 4, sampler=DistributedSampler(rows, ranks, self.global_rank))
        )

    def val_dataloader(self):
        return DataLoader(torch.ones(4, 8), 4)


def fit(folder, poisons, *, start="last", saving=None, options=None, callbacks=(), cls=Poisoned, **arguments):
    lightning.seed_everything(0)
    saving = {"every_n_train_steps": 3, "save_last": True} if saving is None else saving
    reading = LambdaCallback(on_train_batch_end=lambda trainer, module, outputs, *_: outputs["size"])
    if "strategy" not in arguments or arguments["strategy"] == "ddp":
        arguments["plugins"] = [TensorkeepCheckpointIO(**options or {})]
    callbacks = [ModelCheckpoint(folder, **saving), ExactResume(), reading, *callbacks]
    trainer = lightning.Trainer(callbacks=callbacks, **{"max_epochs": 2} | QUIET | arguments)
    trainer.fit(module := cls(poisons), ckpt_path=start)
    return module


def guarded(folder, poisons, guard=None, options=None, **arguments):
    return fit(folder, poisons, options={"guard": guard or Guard("loss"), **(options or {})}, **arguments)


def recoveries(folder):
    return [(found["step"], found["length"]) for found in cli("ls", folder, "--json")["recoveries"]]


@pytest.mark.parametrize("way", ["last", "file", "link", "mirror"])
def test_each_way_to_restart_takes_the_last_healthy_checkpoint_and_counts(folder, tmp_path, way):
    options = {"keep_last": 1, "mirror": tmp_path / "mirror" if way == "mirror" else None}
    saving = {"every_n_train_steps": 3, "save_last": "link" if way == "link" else True}

    def restart(poisons):
        if way == "mirror":
            shutil.rmtree(folder)
        return fit(
            folder, poisons, start=folder / "last.ckpt" if way == "file" else "last", saving=saving, options=options
        )

    with pytest.warns(HealthWarning, match=r"Step 9 .* NaN or infinity in .*net\.0\.weight.*It is saved") as caught:
        fit(folder, {8: "gradient"}, saving=saving, options=options)
    assert len([found for found in caught if found.category is HealthWarning]) == 1
    for count in ("the first time", "happened 2 times"):
        with pytest.warns(HealthWarning, match=f"goes on from step 6.*{count}") as caught:
            restart({8: "gradient"})
        assert len([found for found in caught if "goes on from" in str(found.message)]) == 1
    assert_same(restart({}).state_dict(), fit(tmp_path / "clean", {}).state_dict())
    assert len(list(folder.glob("*.ckpt"))) <= 4
    assert not restart({}).trained_on


def test_a_save_of_weights_only_does_not_push_out_the_last_healthy_state(folder):
    def train(poisons):
        best = ModelCheckpoint(folder, "best", "val_loss", save_weights_only=True)
        return fit(
            folder, poisons, saving={"save_last": True}, callbacks=[best], options={"keep_last": 1}, max_epochs=3
        )

    train({8: "gradient"})
    assert min(train({}).trained_on) == 7


def test_an_unhealthy_checkpoint_can_still_be_named(folder):
    saving = {"every_n_train_steps": 3, "save_last": True, "save_top_k": -1}
    fit(folder, {1: "gradient"}, saving=saving, max_steps=9)
    with pytest.raises(DivergedError, match="no healthy checkpoint.*tensorkeep@latest"):
        fit(folder, {})
    for name, first in {f"{folder}@latest": 10, folder / "epoch=0-step=3.ckpt": 4}.items():
        assert min(fit(folder, {}, start=name, saving=saving).trained_on) == first


@pytest.mark.parametrize(
    ("batch", "step", "left_out", "arguments"),
    [
        (1, 1, [1], {"saving": {"save_last": "link"}}),
        (6, 6, [6], {"saving": {"every_n_train_steps": 3}}),
        (9, 5, [9, 10], {"accumulate_grad_batches": 2}),
        (8, 8, [8], {"saving": {"save_last": True, "save_on_exception": True}}),
        (12, 12, [12], {}),
    ],
)
def test_a_guard_ends_the_fit_and_the_next_one_leaves_the_step_out(folder, tmp_path, batch, step, left_out, arguments):
    with pytest.raises(DivergedError, match=f'at step {step}, .*again with ckpt_path="last"'):
        guarded(folder, {batch: "gradient"}, **arguments)
    recovered, clean = guarded(folder, {batch: "gradient"}, **arguments), fit(tmp_path / "clean", {}, **arguments)
    first = int(cli("ls", folder, "--json")["recoveries"][0]["back_to"]) * len(left_out) + 1
    assert recovered.trained_on == {n: clean.trained_on[n] for n in range(first, 13) if n not in left_out}
    assert recoveries(folder) == [(step, 1)] and tensorkeep.Checkpoint(folder).healthy
    assert tensorkeep.Checkpoint(folder).step == recovered.global_step == clean.global_step


def test_a_recovery_is_the_same_wherever_it_is_stopped(tmp_path):
    poisons, guard = {5: "gradient"}, Guard("loss", skip=2)
    for name in ("unbroken", "killed", "signalled", "new"):
        with pytest.raises(DivergedError):
            guarded(tmp_path / name, poisons, guard, {"mirror": tmp_path / "mirror"} if name == "new" else {})
    shutil.rmtree(tmp_path / "new")
    unbroken = guarded(tmp_path / "unbroken", poisons, guard)
    assert list(unbroken.trained_on) == [4, *range(7, 13)]
    for step in (4, 7):
        with pytest.raises(Killed):
            guarded(tmp_path / "killed", poisons | {step: "kill"}, guard)
    with pytest.raises(tensorkeep.Preempted):
        guarded(tmp_path / "signalled", poisons | {4: "signal"}, guard, {"signals": [signal.SIGTERM]})
    for name, options in {"killed": {}, "signalled": {}, "new": {"mirror": tmp_path / "mirror"}}.items():
        assert_same(guarded(tmp_path / name, poisons, guard, options).state_dict(), unbroken.state_dict(), name)


def test_a_broken_buffer_is_traced_to_its_batch_by_the_replay(folder):
    arguments = {"callbacks": [OnExceptionCheckpoint(folder)]}
    for step in (9, 7):
        with pytest.raises(DivergedError, match=f"at step {step}"):
            guarded(folder, {7: "buffer"}, **arguments)
    assert list(guarded(folder, {7: "buffer"}, **arguments).trained_on) == [8, 9, 10, 11, 12]


def test_a_step_that_raises_at_nan_is_no_crash_loop(folder):
    class Sampling(Poisoned):
        def training_step(self, inputs, index):
            torch.multinomial(self.net(inputs).flatten().softmax(0), 1)
            return super().training_step(inputs, index)

    with pytest.raises(DivergedError, match="at step 4") as raised:
        guarded(folder, {4: "gradient"}, cls=Sampling)
    assert "probability tensor" in str(raised.value.__context__)
    assert min(guarded(folder, {4: "gradient"}, cls=Sampling).trained_on) == 5


def test_a_plain_loader_gets_past_a_poisoned_batch_too(folder):
    """Lightning begins the loader again in the middle of an epoch, so the batch comes at another step."""
    rows = torch.ones(6, 4, 8)
    rows[4] = math.inf

    def train():
        saving = ModelCheckpoint(folder, every_n_train_steps=2, save_last=True)
        plugins = [TensorkeepCheckpointIO(guard=Guard("loss"))]
        trainer = lightning.Trainer(max_epochs=2, plugins=plugins, callbacks=[saving], **QUIET)
        trainer.fit(Poisoned({}), DataLoader(rows, None), ckpt_path="last")

    for step in (5, 11):
        with pytest.raises(DivergedError, match=f"at step {step}"):
            train()
    train()
    assert tensorkeep.Checkpoint(folder).healthy and tensorkeep.Checkpoint(folder).step == 12


def test_a_logged_metric_is_watched_until_no_try_is_left(folder):
    for message in ("train_loss was not finite at step 4.*try 1", "at step 5.*try 2", "used its 2", "used its 2"):
        with pytest.raises(DivergedError, match=message):
            guarded(folder, dict.fromkeys(range(4, 13), "loss"), Guard("train_loss", tries=2))


def test_a_script_that_takes_the_furthest_file_recovers_from_a_spike(folder):
    arguments = {"guard": Guard("loss", spike=True), "saving": {"every_n_train_steps": 20}, "max_epochs": 4}
    with pytest.raises(DivergedError, match="loss spiked .* at step 22"):
        guarded(folder, {22: "spike"}, **arguments)
    assert list(guarded(folder, {22: "spike"}, start=folder / "epoch=3-step=20.ckpt", **arguments).trained_on) == [
        21,
        23,
        24,
    ]


def test_two_optimizers_under_manual_optimization(folder):
    class Manual(Poisoned):
        automatic_optimization = False

        def training_step(self, inputs, index):
            outputs = super().training_step(inputs, index)
            self.manual_backward(outputs["loss"])
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
            return outputs

        def configure_optimizers(self):
            return [torch.optim.AdamW(self.net[at].parameters()) for at in (0, 2)]

    with pytest.raises(DivergedError, match="at step 10"):
        guarded(folder, {5: "gradient"}, Guard("train_loss"), cls=Manual)
    recovered = guarded(folder, {5: "gradient"}, Guard("train_loss"), cls=Manual)
    assert list(recovered.trained_on) == [4, *range(6, 13)] and recovered.global_step == 24


def test_a_guard_that_cannot_work_says_so(folder):
    with pytest.warns(tensorkeep.UsageWarning, match="'misspelt' has had no value"):
        guarded(folder, {}, Guard("misspelt"), max_steps=3)
    plugin = TensorkeepCheckpointIO(guard=Guard("loss"))
    with pytest.raises(tensorkeep.CheckpointError, match="guard= needs a ModelCheckpoint"):
        lightning.Trainer(plugins=[plugin], enable_checkpointing=False, **QUIET).fit(Poisoned({}))
    with pytest.warns(tensorkeep.UsageWarning, match="guard= has no effect"):
        plugin.save_checkpoint({"step": 1}, folder / "fabric" / "a.ckpt")
    with pytest.raises(TypeError, match="guard= needs a Trainer"):
        with_tensorkeep(lightning.fabric.strategies.FSDPStrategy, guard=Guard("loss"))


class Sharded(Poisoned):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def one_rank_is_poisoned(rank, root):
    def train(kind, poisons, guard):
        if kind == "ddp":
            return guarded(f"{root}/{len(poisons)}-{guard.skip}", poisons, guard, strategy="ddp", devices=2)
        strategy = with_tensorkeep(ModelParallelStrategy, guard=guard)(data_parallel_size=2, tensor_parallel_size=1)
        return fit(f"{root}/{kind}", poisons, cls=Sharded, strategy=strategy, devices=2)

    for kind in ("ddp", "fsdp2"):
        poisons, guard = dict.fromkeys([2, 3, 4], "loss") if rank else dict.fromkeys([2, 3, 4]), Guard("loss", skip=3)
        with pytest.raises(DivergedError, match="at step 2"):
            train(kind, poisons, guard)
        assert list(train(kind, poisons, guard).trained_on) == [1, *range(5, 13)]

    for step in (9, 7):  # Only rank 0 saves, and so learns of this.
        with pytest.raises(DivergedError, match=f"at step {step}"):
            train("ddp", {7: "buffer"}, Guard("loss"))
    assert list(train("ddp", {7: "buffer"}, Guard("loss")).trained_on) == [8, 9, 10, 11, 12]


def test_all_ranks_go_back_for_one(folder):
    on_ranks(2, one_rank_is_poisoned, folder, frameworks=True)
