"""Transformers and TRL: a `Trainer` whose checkpoints go into a run, in `output_dir/tensorkeep`."""

from tensorkeep.integrations.transformers.trainer import TensorkeepMixin, TensorkeepTrainer, with_tensorkeep

__all__ = ["TensorkeepMixin", "TensorkeepTrainer", "with_tensorkeep"]
