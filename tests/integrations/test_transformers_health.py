import contextlib
import math
import shutil
import warnings

import pytest
import torch
import transformers
from support import assert_same, cli, sharding_tools, slow, steps_of
from support.ranks import on_ranks
from support.trainer_layouts import LAYOUTS, patches_for
from support.trainers import SignalAt, plain, trained, weights
from transformers.trainer_utils import get_last_checkpoint

import tensorkeep
from tensorkeep import DivergedError, Guard, HealthWarning
from tensorkeep.integrations.transformers import with_tensorkeep

pytestmark = pytest.mark.filterwarnings(
    "ignore",
    "error::tensorkeep.CheckpointWarning",
    "ignore::tensorkeep.HealthWarning",
    "ignore::tensorkeep.ConfigChanged",
)


class Killed(BaseException):
    pass


class Poisoned(transformers.Trainer):
    """`poisons` has, by step, what is wrong with that step's batches."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.poisons, self.trained_on = {}, {}

    def compute_loss(self, model, inputs, *arguments, **options):
        result, step = super().compute_loss(model, inputs, *arguments, **options), self.state.global_step + 1
        if not model.training:
            return result
        self.trained_on.setdefault(step, []).append(inputs["input_ids"].tolist())
        poison = self.poisons.get(step)
        if poison == "kill":
            raise Killed
        if poison == "gradient":
            result.register_hook(lambda gradient: gradient * math.nan)
        return result + {"loss": math.nan, "spike": 1000}.get(poison, 0)


def trainer_for(folder, poisons, options=None, **changes):
    trainer = plain(with_tensorkeep(Poisoned, **options or {}), folder, **changes)
    trainer.poisons = poisons
    return trainer


def guarded(folder, poisons, guard=None, resume=True, options=None, **changes):
    settings = {"max_steps": 10, "save_steps": 3, "logging_steps": 5, "save_total_limit": 1} | changes
    return trained(
        trainer_for(folder, poisons, {"guard": guard or Guard("loss"), **(options or {})}, **settings), resume
    )


def recoveries(folder):
    return [(found["step"], found["length"]) for found in cli("ls", folder, "--json")["recoveries"]]


@pytest.mark.parametrize("way", ["true", "last folder", "mirror"])
def test_each_way_to_restart_takes_the_last_healthy_checkpoint_and_counts(folder, tmp_path, way):
    options = {"mirror": tmp_path / "mirror"} if way == "mirror" else {}

    def restart(poisons):
        if way == "mirror":
            shutil.rmtree(folder)
        resume = get_last_checkpoint(folder) if way == "last folder" else True
        return trained(trainer_for(folder, poisons, options, save_total_limit=1), resume)

    with pytest.warns(HealthWarning, match=r"Step 4 .* NaN or infinity in model/.*weight.*It is saved") as caught:
        trained(trainer_for(folder, {3: "gradient"}, options, save_total_limit=1))
    assert len([found for found in caught if found.category is HealthWarning]) == 1
    assert sorted(path.name for path in folder.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-8"]
    with pytest.warns(HealthWarning, match="goes on from step 2.*the first time"):
        restart({3: "gradient"})
    with pytest.warns(HealthWarning, match="goes on from step 2.*happened 2 times"):
        cured = restart({})
    assert_same(weights(cured), weights(trained(plain(transformers.Trainer, tmp_path / "stock"))))


def test_an_unhealthy_checkpoint_can_still_be_named(folder):
    trained(trainer_for(folder, {1: "gradient"}))
    with pytest.raises(DivergedError, match="no healthy checkpoint.*tensorkeep@latest"):
        trained(trainer_for(folder, {}), get_last_checkpoint(folder))
    for name, first in {f"{folder}@8": 9, str(folder / "checkpoint-6"): 7}.items():
        with pytest.warns(HealthWarning, match="which is resumed, has NaN"):
            assert min(trained(trainer_for(folder, {}, max_steps=9), name).trained_on) == first


@pytest.mark.parametrize(
    ("step", "changes"),
    [(1, {}), (5, {"gradient_accumulation_steps": 2}), (6, {"eval_strategy": "steps", "eval_steps": 2}), (10, {})],
)
def test_a_guard_ends_the_training_and_the_next_start_leaves_the_step_out(folder, tmp_path, step, changes):
    with pytest.raises(DivergedError, match=f"at step {step}, .*again with resume_from_checkpoint=True"):
        guarded(folder, {step: "gradient"}, **changes)
    recovered = guarded(folder, {step: "gradient"}, resume=get_last_checkpoint(folder), **changes)
    clean = trained(trainer_for(tmp_path / "clean", {}, max_steps=10, **changes))
    assert recovered.trained_on == {n: clean.trained_on[n] for n in range((step - 1) // 3 * 3 + 1, 11) if n != step}
    assert (
        recoveries(folder) == [(step, 1)]
        and tensorkeep.Checkpoint(folder).healthy
        and steps_of(folder / "tensorkeep")[-1] == 10
    )
    assert {int(state["step"]) for state in recovered.optimizer.state.values()} == {9}


def test_a_recovery_is_the_same_wherever_it_is_stopped(tmp_path):
    poisons, guard = {5: "gradient"}, Guard("loss", skip=2)
    with pytest.raises(DivergedError):
        guarded(tmp_path / "unbroken", poisons, guard, options={"mirror": tmp_path / "mirror"})
    for name in ("killed", "signalled"):
        shutil.copytree(tmp_path / "unbroken", tmp_path / name)
    unbroken = guarded(tmp_path / "unbroken", poisons, guard)
    assert list(unbroken.trained_on) == [4, 7, 8, 9, 10]
    for step in (4, 7):
        with pytest.raises(Killed):
            guarded(tmp_path / "killed", poisons | {step: "kill"}, guard)
    for step in (4, 5):
        with pytest.raises(tensorkeep.Preempted):
            guarded(tmp_path / "signalled", poisons, guard, callbacks=[SignalAt(step)])
    for name, options in {"killed": {}, "signalled": {}, "new": {"mirror": tmp_path / "mirror"}}.items():
        assert_same(weights(guarded(tmp_path / name, poisons, guard, options=options)), weights(unbroken), name)


def test_a_loss_that_the_trainers_log_hides_is_seen_until_no_try_is_left(folder):
    poisons, guard = dict.fromkeys(range(4, 11), "loss"), Guard("loss", tries=2)
    for message in ("loss was not finite at step 4.*try 1", "at step 5.*try 2", "used its 2 tries", "used its 2 tries"):
        with pytest.raises(DivergedError, match=message) as raised:
            guarded(folder, poisons, guard)
    assert "ResumableLoader" not in str(raised.value)


def test_a_spike_is_seen_although_its_checkpoint_is_healthy(folder):
    settings = {"guard": Guard("loss", spike=True), "max_steps": 25, "save_steps": 20, "logging_steps": 1}
    with pytest.raises(DivergedError, match="loss spiked .* at step 23"):
        guarded(folder, {23: "spike"}, **settings)
    guarded(folder, {23: "spike"}, resume=get_last_checkpoint(folder), **settings)
    steps, losses = tensorkeep.Run(folder / "tensorkeep").history()["loss"]
    assert steps == [step for step in range(1, 26) if step != 23] and 0 < min(losses) < max(losses) < 10


def test_the_best_model_is_loaded_although_the_guard_went_back_to_it(folder):
    """A higher loss counts as better, so that the best model is an early one."""
    best = {"load_best_model_at_end": True, "metric_for_best_model": "eval_loss", "greater_is_better": True}
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 2, **best}
    with pytest.raises(DivergedError, match="back to step 2"):
        guarded(folder, {3: "gradient"}, **settings)
    at_step_2 = dict(tensorkeep.load(folder / "checkpoint-2")["model"])
    assert_same(weights(guarded(folder, {3: "gradient"}, **settings)), at_step_2)


def test_a_guard_that_finds_nothing_changes_nothing(folder, tmp_path):
    stock = trained(plain(transformers.Trainer, tmp_path / "stock", max_steps=10))
    assert_same(weights(guarded(folder, {})), weights(stock))


def test_a_branch_recovers_under_the_same_command(folder, tmp_path):
    trained(trainer_for(tmp_path / "source", {}, max_steps=4))
    with pytest.raises(DivergedError, match="back to step 4"):
        guarded(folder, {5: "gradient"}, resume=f"{tmp_path}/source@4")
    assert min(guarded(folder, {5: "gradient"}, resume=f"{tmp_path}/source@4").trained_on) == 6


def test_a_step_is_left_out_under_a_loss_scaler(folder):
    def train():
        trainer = trainer_for(folder, {5: "loss"}, {"guard": Guard("loss", skip=2)}, save_steps=4, max_steps=25)
        trainer.poisons = dict.fromkeys(range(5, 25), "loss") if not folder.joinpath("tensorkeep").exists() else {}
        trainer.accelerator.scaler, trainer.accelerator.native_amp = torch.amp.GradScaler("cpu", 4.0), True
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(type(trainer.accelerator), "mixed_precision", "fp16")
            return trained(trainer, True)

    with pytest.raises(DivergedError, match="at step 5"):
        train()
    assert min(train().trained_on) == 7


def test_a_trainers_guard_watches_only_the_loss():
    with pytest.raises(ValueError, match="cannot watch 'eval_loss'"):
        with_tensorkeep(transformers.Trainer, guard=Guard("eval_loss"))


def one_rank_is_poisoned(rank, folder, layout):
    warnings.simplefilter("error", tensorkeep.CheckpointWarning)
    warnings.simplefilter("ignore", HealthWarning)
    poisons = dict.fromkeys([2, 3, 4], "loss") if rank else {}
    with patches_for(layout):
        for outcome in (pytest.raises(DivergedError, match="at step 2"), contextlib.nullcontext()):
            sharding_tools.reset_accelerate()
            transformers.integrations.deepspeed.unset_hf_deepspeed_config()
            with outcome:
                trainer = guarded(
                    folder, poisons, Guard("loss", skip=3), max_steps=6, ddp_backend="gloo", **LAYOUTS[layout]
                )
    assert list(trainer.trained_on) == [1, 5, 6]


@pytest.mark.parametrize("layout", [name if name == "ddp" else slow(name) for name in LAYOUTS])
def test_all_ranks_go_back_for_one(folder, layout):
    on_ranks(2, one_rank_is_poisoned, folder, layout, frameworks=True)
    assert recoveries(folder) == [(2, 3)] and tensorkeep.Checkpoint(folder).healthy
