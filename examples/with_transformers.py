"""A small GPT-2 under Transformers' Trainer, in full or, with `lora` after the folder, with LoRA.

python examples/with_transformers.py runs/transformers
"""

import inspect
import sys

import transformers

from tensorkeep.integrations.transformers import TensorkeepTrainer


def train(folder, lora=False, trainer_class=TensorkeepTrainer, resume=True):
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=256, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    if lora:
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, lora_dropout=0.1)
        )
    text = list(inspect.getsource(inspect).encode())
    rows = [dict.fromkeys(["input_ids", "labels"], text[at : at + 32]) for at in range(0, 3200, 32)]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=24,
        learning_rate=3e-3,
        eval_strategy="steps",
        eval_steps=4,
        save_steps=4,
        save_total_limit=3,
        load_best_model_at_end=True,
    )
    trainer = trainer_class(model, arguments, train_dataset=rows[:80], eval_dataset=rows[80:])
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    train(sys.argv[1], lora="lora" in sys.argv[2:])
