"""The private methods of `Trainer` that are overridden, since it has no public hook for storage."""

from typing import TYPE_CHECKING, Any

import transformers

if TYPE_CHECKING:
    from tensorkeep.integrations.transformers.output_dir import OutputDir

OVERRIDDEN = (
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
    "_save_scaler",
    "_save_rng_state",
    "_push_from_checkpoint",
    "_maybe_log_save_evaluate",
    "_prepare_for_training",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_finalize_training",
    "_load_best_model",
)


class StorageHooks(transformers.Trainer):
    """Each does what `Trainer` does, unless the checkpoint at hand is the run's."""

    _store: "OutputDir"

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self._store.staging and _internal_call:
            self._store.staging.save_model(output_dir)
        else:
            super().save_model(output_dir, _internal_call)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._store.staging:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if not self._store.staging:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if not self._store.staging:
            super()._save_rng_state(output_dir)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._store.staging:  # Otherwise it is called again when the folder is complete.
            super()._push_from_checkpoint(checkpoint_folder)

    def _maybe_log_save_evaluate(self, *arguments: Any, **options: Any) -> None:
        super()._maybe_log_save_evaluate(*arguments, **options)
        self._store.end_step()

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        # The Trainer would ask DeepSpeed to load the folder.
        withheld = self._store.source is not None and self.is_deepspeed_enabled
        prepared = super()._prepare_for_training(  # type: ignore[no-untyped-call]
            max_steps, train_dataloader, None if withheld else resume_from_checkpoint
        )
        if withheld:
            self._load_optimizer_and_scheduler(resume_from_checkpoint)
        self._store.begin()
        return prepared

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The run's weights come with the optimizer, which may not exist yet."""
        if self._store.source is None:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self._store.source is None:
            super()._load_optimizer_and_scheduler(checkpoint)
        else:
            self._store.restore()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._store.random:
            self._store.random.restore()
        else:
            super()._load_rng_state(checkpoint)

    def _finalize_training(self, *arguments: Any, **options: Any) -> Any:
        self._store.end_training()
        return super()._finalize_training(*arguments, **options)  # type: ignore[no-untyped-call]

    def _load_best_model(self) -> None:
        if not self._store.load_best():
            super()._load_best_model()
