"""Transformers: a `Trainer` whose checkpoints go into a run, in `output_dir/tensorkeep`."""

import dataclasses
import json
import shutil
import warnings
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from tensorkeep.errors import CheckpointError, ConflictError, DamagedError, warn
from tensorkeep.integrations.accelerate import require_supported
from tensorkeep.run.named_files import RUN_NAME
from tensorkeep.run.run import Run
from tensorkeep.sources.checkpoint import Checkpoint, load
from tensorkeep.sources.pointer import POINTER_IN_FOLDER, read_pointer, write_pointer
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
                f"Transformers {transformers.__version__} has no Trainer.{lacking[0]}. tensorkeep is tested with 5.27."
            )
        super().__init__(*arguments, **options)
        self._store = _Store(self)

    @property
    def _stock(self) -> Any:
        return super()

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        folder = self._store.open(resume_from_checkpoint)
        with self._store.run:
            output = self._stock.train(folder, *arguments, **options)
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


class _Store:
    """The run is the truth. A `checkpoint-N` folder holds the Trainer's state and a pointer, and can be made again."""

    run: Run

    def __init__(self, trainer: Any) -> None:
        require_supported(trainer.accelerator)
        if trainer.args.push_to_hub and trainer.args.hub_strategy != "end":
            raise CheckpointError(
                "push_to_hub uploads checkpoint folders, which hold no weights here. Set hub_strategy='end'."
            )
        self._trainer, self.random = trainer, None

    @property
    def _output(self) -> Path:
        return Path(self._trainer.args.output_dir)

    def open(self, resume: Any) -> Any:
        """Returns the folder for the Trainer to resume from."""
        limit, self.random = max(self._trainer.args.save_total_limit or 0, 0), None
        self.run = Run(self._output / RUN_NAME, keep_last=limit or None, best="best_step:max")
        checkpoints = self.run.checkpoints()
        if checkpoints and not resume:
            raise ConflictError(
                f"{self._output} holds a run at step {checkpoints[-1].step}. "
                "Pass resume_from_checkpoint=True, or use another output_dir."
            )
        folder = self._newest_whole(checkpoints) if resume is True and checkpoints else resume
        self.tidy()
        self._trainer.accelerator.wait_for_everyone()
        return folder

    def resume(self, folder: str) -> None:
        checkpoint, pointer = Checkpoint(folder), read_pointer(folder)
        assert pointer
        own = Path(pointer.run) == (self._output / RUN_NAME).resolve()
        run = self.run if own else Run(pointer.run)
        run.track(**self._parts())
        run.resume(checkpoint.source.rpartition("@")[2], missing_ok=["optimizer", "scheduler", "scaler"])
        self.random = generators.global_state()  # type: ignore[assignment]

    def save(self) -> None:
        trainer, state = self._trainer, self._trainer.state
        self.run.wait()
        self.tidy()
        trainer.store_flos()
        is_best = state.best_global_step == state.global_step
        if is_best:
            state.best_model_checkpoint = str(self._folder(state.global_step))
        callbacks: dict[str, list[Any]] = {}
        for callback in [*trainer.callback_handler.callbacks, trainer.control]:
            if isinstance(callback, ExportableState):
                callbacks.setdefault(type(callback).__name__, []).append(callback.state())
        state.stateful_callbacks |= {
            name: states if len(states) > 1 else states[0] for name, states in callbacks.items()
        }
        text = json.dumps(dataclasses.asdict(state), indent=2, sort_keys=True).encode()
        logged = {
            name: value
            for row in state.log_history
            if row.get("step") == state.global_step
            for name, value in row.items()
        }
        metrics = {name: value for name, value in logged.items() if type(value) is float}
        if is_best:
            metrics["best_step"] = state.global_step
        with warnings.catch_warnings():  # a resume without some parts has not restored them, as was asked
            warnings.filterwarnings("ignore", ".*tracked after the resume")
            self.run.track(**self._parts())
        self.run.save(
            state.global_step, state={"trainer_state": text if trainer.args.should_save else None}, metrics=metrics
        )
        self._write_folder(state.global_step, str(state.global_step), text)

    def tidy(self, *, final: bool = False) -> None:
        """As in the Trainer, the best counts towards the limit. Only folders with our pointer are ever removed."""
        if not self._trainer.args.should_save:
            return
        checkpoints, best, limit = self.run.checkpoints(), self.run.best, self._trainer.args.save_total_limit or 0
        spared = [best] if final and best and limit == 1 else [best, *checkpoints[-1:]]
        surplus = [checkpoint for checkpoint in checkpoints if checkpoint not in spared and not checkpoint.pins]
        for checkpoint in surplus[: max(0, len(checkpoints) - limit)] if limit > 0 else ():
            checkpoint.delete()
            checkpoints.remove(checkpoint)
        kept = {self._folder(checkpoint.step) for checkpoint in checkpoints}
        for pointer in self._output.glob(f"checkpoint-*/{POINTER_IN_FOLDER}"):
            if pointer.parent not in kept:
                shutil.rmtree(pointer.parent)

    def _newest_whole(self, checkpoints: list[Checkpoint]) -> str:
        """The Trainer reads its step before it makes the optimizer, so a fallback cannot wait for the resume."""
        for checkpoint in reversed(checkpoints):
            try:
                checkpoint.verify()
            except DamagedError as error:
                warn(f"{error}\nResuming from an earlier checkpoint.")
                continue
            self._write_folder(
                checkpoint.step,
                checkpoint.source.rpartition("@")[2],
                load(checkpoint, only="trainer_state")["trainer_state"],
            )
            return str(self._folder(checkpoint.step))
        raise DamagedError(
            f"Every checkpoint of {self._output} is damaged. Restore it from a copy, or use another output_dir."
        )

    def _parts(self) -> dict[str, Any]:
        trainer = self._trainer
        rest = {
            "optimizer": getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            "scheduler": trainer.lr_scheduler,
        }
        rest["scaler"] = trainer.accelerator.scaler
        return {"model": trainer.model_wrapped} | {
            n: part for n, part in rest.items() if part and not trainer.args.save_only_model
        }

    def _folder(self, step: int | None) -> Path:
        return self._output / f"checkpoint-{step}"

    def _write_folder(self, step: int | None, at: str, trainer_state: bytes) -> None:
        if self._trainer.args.should_save:
            write_pointer(self._folder(step) / POINTER_IN_FOLDER, f"../{RUN_NAME}", at)
            (self._folder(step) / "trainer_state.json").write_bytes(trainer_state)
