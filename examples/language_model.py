"""Train a language model on Python's standard library. Kill it at any moment, start it again, and it goes on.

python examples/language_model.py runs/small
torchrun --nproc-per-node 2 examples/language_model.py runs/two
python examples/language_model.py runs/lora --model distilbert/distilgpt2 --lora    # needs transformers and peft
"""

import argparse
import os
import sysconfig
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

import tensorkeep

CONTEXT = 64


class ByteTransformer(nn.Module):
    def __init__(self, width=128, layers=3):
        super().__init__()
        self.embedding, self.position = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, layers, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=tokens.device)
        return self.head(self.layers(self.embedding(tokens) + self.position.weight, mask, is_causal=True))


def read_text():
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py"))
    return "".join(module.read_text(encoding="utf-8") for module in modules)[:500_000]


def build(args):
    """The model, and the text as rows of its tokens."""
    if args.model:
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(args.model).train()
        tokens = transformers.AutoTokenizer.from_pretrained(args.model)(read_text(), verbose=False)["input_ids"]
        if args.lora:
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    else:
        model, tokens = ByteTransformer(), list(read_text().encode())
    return model, torch.tensor(tokens).unfold(0, CONTEXT + 1, CONTEXT)


def loss_on(model, rows):
    output = model(rows[:, :-1])
    return functional.cross_entropy(getattr(output, "logits", output).flatten(0, 1), rows[:, 1:].flatten())


@torch.no_grad()
def evaluate(model, rows):
    loss = loss_on(model.eval(), rows).item()
    model.train()
    return loss


def train(args):
    torch.manual_seed(0)
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    model, rows = build(args)
    model.to(device)
    distributed = "RANK" in os.environ
    if distributed:
        torch.distributed.init_process_group()
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=args.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    held_out, rows = rows[: 2 * args.batch].to(device), rows[2 * args.batch :]
    sampler = DistributedSampler(rows) if distributed else RandomSampler(rows)
    data = tensorkeep.ResumableLoader(DataLoader(rows, args.batch, sampler=sampler))

    settings = {name: value for name, value in vars(args).items() if name not in ("run", "mirror")}

    with tensorkeep.Run(
        args.run, save_every=args.save_every, keep_last=3, best="val_loss:min", config=settings, mirror=args.mirror
    ) as run:
        run.track(model=model, optimizer=optimizer, scheduler=scheduler, data=data)
        for step in run.steps(args.steps):
            loss = loss_on(model, next(data).to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            run.log(step, loss=loss)
            if step % args.save_every == 0:
                val_loss = evaluate(model, held_out)
                run.log(step, val_loss=val_loss)
                if os.environ.get("RANK", "0") == "0":
                    print(f"step {step}: loss {loss.item():.3f}, val_loss {val_loss:.3f}", flush=True)
    if distributed:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="where the checkpoints go")
    parser.add_argument("--model", help="a Hugging Face model to fine-tune, instead of a small new one")
    parser.add_argument("--lora", action="store_true", help="train adapters on the frozen --model")
    parser.add_argument("--mirror", help="a second place for the checkpoints, such as s3://bucket/run")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--lr", type=float, help="default: 3e-3 for the small model, 1e-4 for a --model")
    arguments = parser.parse_args()
    if arguments.lora and not arguments.model:
        parser.error("--lora needs a --model")
    arguments.lr = arguments.lr or (1e-4 if arguments.model else 3e-3)
    train(arguments)
