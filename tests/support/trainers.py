"""Tiny fine-tunes with the trainers of Transformers and TRL."""

import os
import signal

import datasets
import peft
import tokenizers
import transformers
import trl

WORDS = ["<end>", *"abcdefghijklmnopqrstuvw"]


def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<end>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")


def base_model(kind="llama", **changes):
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"vocab_size": len(WORDS), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=2, attention_dropout=0.1, **sizes | tokens | changes
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def lora():
    return peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")


def sentence(number):
    return " ".join(WORDS[1 + (number * step + step) % 23] for step in range(1, 7))


class SignalAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


def settings(folder, **changes):
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "bf16": False, "dataloader_pin_memory": False}
    loop = {
        "max_steps": 8,
        "save_steps": 2,
        "logging_steps": 1,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.05,
    }
    return {"output_dir": str(folder), "optim": "adamw_torch", **quiet, **loop, **changes}


def plain(cls, folder, model=None, callbacks=None, **changes):
    rows = [dict.fromkeys(["input_ids", "labels"], tokenizer()(sentence(number))["input_ids"]) for number in range(12)]
    arguments = transformers.TrainingArguments(**settings(folder, **changes))
    data = {"train_dataset": rows, "eval_dataset": rows[:4]}
    return cls(model or base_model(), arguments, processing_class=tokenizer(), callbacks=callbacks, **data)


def sft(cls, folder, callbacks=None):
    """A higher loss counts as better, so that the best model is an early one."""
    best = {"load_best_model_at_end": True, "metric_for_best_model": "eval_loss", "greater_is_better": True}
    arguments = trl.SFTConfig(**settings(folder, eval_strategy="steps", eval_steps=2, save_total_limit=3, **best))
    rows = datasets.Dataset.from_dict({"text": [sentence(number) for number in range(12)]})
    data = {"train_dataset": rows, "eval_dataset": rows, "processing_class": tokenizer()}
    return cls(base_model(), arguments, peft_config=lora(), callbacks=callbacks, **data)


def dpo(cls, folder, callbacks=None):
    columns = {
        name: [sentence(number + shift) for number in range(12)]
        for shift, name in enumerate(["prompt", "chosen", "rejected"])
    }
    data = {"train_dataset": datasets.Dataset.from_dict(columns), "processing_class": tokenizer()}
    return cls(base_model(), args=trl.DPOConfig(**settings(folder)), peft_config=lora(), callbacks=callbacks, **data)


def reward(completions, **_):
    return [float(completion.count("a") + len(completion) % 3) for completion in completions]


def grpo(cls, folder, callbacks=None):
    entropy = {"use_adaptive_entropy": True, "entropy_target": 10.0, "entropy_coef": 0.01}
    arguments = trl.GRPOConfig(**settings(folder, num_generations=2, max_completion_length=4, **entropy))
    data = {"train_dataset": datasets.Dataset.from_dict({"prompt": [sentence(number) for number in range(6)]})}
    return cls(base_model(), reward, arguments, processing_class=tokenizer(), callbacks=callbacks, **data)


def trained(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def weights(trainer):
    return dict(trainer.model.state_dict())
