"""Transformers: a `Trainer` whose checkpoints go into a run, in `output_dir/tensorkeep`."""

import warnings
from typing import Any

import transformers

from tensorkeep.errors import CheckpointError
from tensorkeep.integrations.output_dir import OutputDir
from tensorkeep.sources.pointer import read_pointer
from tensorkeep.state import generators
from tensorkeep.state.load_into import load_into

__all__ = ["TensorkeepMixin", "TensorkeepTrainer"]

_OVERRIDDEN = (
    "_save_checkpoint",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_load_best_model",
)


class TensorkeepMixin:
    """Put it before a `Trainer` class: `class Mine(TensorkeepMixin, Seq2SeqTrainer)`.

    There is no public hook for storage, so the five private methods below are all that it overrides but `train`.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        if lacking := [name for name in _OVERRIDDEN if not hasattr(self._stock, name)]:
            raise CheckpointError(
                f"Transformers {transformers.__version__} has no Trainer.{lacking[0]}. Use one from 5.20 to 5.27."
            )
        super().__init__(*arguments, **options)
        self._store = OutputDir(self)

    @property
    def _stock(self) -> Any:
        return super()

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        folder = self._store.open(resume_from_checkpoint)
        try:
            output = self._stock.train(folder, *arguments, **options)
        finally:
            with warnings.catch_warnings():  # `best_step` is ours, and the Trainer may well have no best
                warnings.filterwarnings("ignore", "best='best_step")
                self._store.run.close()
        self._store.tidy(final=True)
        return output

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if trial is None:
            self._store.save()
        else:  # a hyperparameter search moves its folders about
            self._stock._save_checkpoint(model, trial)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Our weights come with the optimizer, which does not exist yet."""
        if not read_pointer(resume_from_checkpoint):
            self._stock._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and read_pointer(checkpoint):
            self._store.resume(checkpoint)
        else:
            self._stock._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._store.random:
            generators.set_global_state(self._store.random)
        else:
            self._stock._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        self._store.run.wait()
        trainer: Any = self
        if read_pointer(trainer.state.best_model_checkpoint):
            load_into(trainer.model, trainer.state.best_model_checkpoint, part="model")
        else:
            self._stock._load_best_model()


class TensorkeepTrainer(TensorkeepMixin, transformers.Trainer):
    """`transformers.Trainer`, with background saves, frozen weights stored once, and fallback past damage."""
