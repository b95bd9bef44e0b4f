import json
import os

import peft
import pytest
import torch
import transformers
from support import cli
from support.trainers import base_model, lora, plain

import tensorkeep
from tensorkeep.integrations.transformers import TensorkeepTrainer, with_tensorkeep

pytestmark = pytest.mark.filterwarnings("ignore", "error::tensorkeep.CheckpointWarning")
either_trainer = pytest.mark.parametrize("cls", [TensorkeepTrainer, transformers.Trainer])
pretrained = transformers.AutoModelForCausalLM.from_pretrained


def assert_is_average(open_folder, out, folder, steps):
    states = [open_folder(folder / f"checkpoint-{step}").state_dict() for step in steps]
    expected = {key: torch.stack([state[key] for state in states]).mean(0) for key in states[0]}
    torch.testing.assert_close(dict(open_folder(out).state_dict()), expected)
    assert transformers.AutoTokenizer.from_pretrained(out)("a b")["input_ids"] == [1, 2]
    assert not {"trainer_state.json", "optimizer.pt", "checkpoint.tensorkeep"} & set(os.listdir(out))


@either_trainer
def test_a_trainers_checkpoints_give_a_model_folder(folder, tmp_path, cls):
    scoring = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = plain(cls, folder, base_model(tie_word_embeddings=True), **scoring)
    trainer.train()
    trainer.save_model()
    cli("average", folder, "--last", 3, "-o", tmp_path / "last")
    assert_is_average(pretrained, tmp_path / "last", folder, [4, 6, 8])
    model = pretrained(tmp_path / "last")
    assert model.lm_head.weight is model.model.embed_tokens.weight

    scores = {row["step"]: row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row}
    by = [] if cls is TensorkeepTrainer else ["--by", "eval_loss:max"]
    cli("average", folder, "--best", 2, *by, "-o", tmp_path / "best")
    assert_is_average(pretrained, tmp_path / "best", folder, sorted(scores, key=scores.get)[-2:])
    if cls is TensorkeepTrainer:  # In a sweep it ranks by its metric, and not by the step of its best.
        sweep = tensorkeep.Sweep(folder)
        assert sweep.best.step == sweep.table()[0]["best_step"] == max(scores, key=scores.get)
        assert cli("ls", folder, folder, "--json")["runs"][0]["best"] == "eval_loss:max"
    assert "Choose another name" in cli("average", folder, "--last", 2, "-o", folder / "checkpoint-8", status=1)


@either_trainer
def test_adapters_give_an_adapter_folder(folder, tmp_path, cls):
    plain(cls, folder, peft.get_peft_model(base_model(), lora()), max_steps=4).train()
    tensorkeep.average(folder.glob("checkpoint-*"), tmp_path / "out")
    assert_is_average(lambda path: peft.PeftModel.from_pretrained(base_model(), path), tmp_path / "out", folder, [2, 4])


def test_each_of_several_adapters_is_averaged(folder, tmp_path):
    model = peft.get_peft_model(base_model(), lora())
    model.add_adapter("other", lora())
    model.base_model.set_adapter(["default", "other"])
    plain(TensorkeepTrainer, folder, model, max_steps=4).train()
    cli("average", folder, "--last", 2, "-o", tmp_path / "out")
    for inner in ("", "other"):
        assert_is_average(
            lambda path, inner=inner: peft.PeftModel.from_pretrained(base_model(), path / inner),
            tmp_path / "out",
            folder,
            [2, 4],
        )


@pytest.mark.parametrize("store_frozen", [True, False])
def test_adapters_of_other_bases_are_refused(tmp_path, store_frozen):
    cls = with_tensorkeep(transformers.Trainer, store_frozen=store_frozen)
    for name, scale in (("a", 1), ("b", 2)):
        base = base_model()
        base.lm_head.weight.data *= scale
        plain(cls, tmp_path / name, peft.get_peft_model(base, lora()), max_steps=2).train()
        peft.get_peft_model(base_model(), lora()).save_pretrained(tmp_path / f"stock-{name}")
        config = tmp_path / f"stock-{name}" / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": name}))
    with pytest.raises(tensorkeep.MismatchError, match="frozen bases differ:\n.*lm_head.weight"):
        tensorkeep.average([tmp_path / "a", tmp_path / "b"], tmp_path / "out")
    with pytest.raises(tensorkeep.MismatchError, match="frozen bases differ:\n.*'a' and 'b'"):
        tensorkeep.average([tmp_path / "stock-a", tmp_path / "stock-b"], tmp_path / "out")
