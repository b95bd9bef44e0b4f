"""The `Trainer` methods that are overridden to save into a run."""

from typing import Any

import transformers

from tensorkeep import load_into
from tensorkeep.errors import CheckpointError
from tensorkeep.integrations.transformers.output_dir import OutputDir
from tensorkeep.run.pointers import pointer_at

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
        lacking = [name for name in _OVERRIDDEN if not hasattr(self._stock, name)]
        if lacking:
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
            self._store.engine.close()
        self._store.tidy(final=True)
        return output

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if trial is None:
            self._store.save()
        else:  # A hyperparameter search moves its folders about.
            self._stock._save_checkpoint(model, trial)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Our weights come with the optimizer, which does not exist yet."""
        if not pointer_at(resume_from_checkpoint):
            self._stock._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and pointer_at(checkpoint):
            self._store.restore(checkpoint)
        else:
            self._stock._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._store.random:
            self._store.random.restore()
        else:
            self._stock._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        self._store.engine.wait()
        trainer: Any = self
        if pointer_at(trainer.state.best_model_checkpoint):
            load_into(trainer.model, trainer.state.best_model_checkpoint, part="model")
        else:
            self._stock._load_best_model()


class TensorkeepTrainer(TensorkeepMixin, transformers.Trainer):
    """`transformers.Trainer`, with background saves, frozen weights stored once, and fallback past damage."""
