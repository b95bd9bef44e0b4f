"""Transformers: a `Trainer` whose checkpoints go into a run, in `output_dir/tensorkeep`."""

from tensorkeep.integrations.transformers.trainer import TensorkeepMixin, TensorkeepTrainer

__all__ = ["TensorkeepMixin", "TensorkeepTrainer"]
