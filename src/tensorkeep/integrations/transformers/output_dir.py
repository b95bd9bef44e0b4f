"""A Transformers `Trainer`'s folder: a run, and beside it the `checkpoint-N` folders that the Trainer expects."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers.trainer_callback import ExportableState

from tensorkeep import Checkpoint, load
from tensorkeep.errors import CheckpointError, ConflictError, FallbackWarning, NotFoundError, UsageWarning, warn
from tensorkeep.integrations.accelerate.prepared import require_supported
from tensorkeep.run.engine import Engine
from tensorkeep.run.exactness import RandomState
from tensorkeep.run.options import Options
from tensorkeep.run.pointers import PointerFolder, at_of, pin_for, pointer_at, pointer_inside

_FOLDER = re.compile(r"checkpoint-(\d+)")
_STATE_FILE = "trainer_state.json"


class OutputDir:
    """The run is the truth. A `checkpoint-N` folder holds the Trainer's state and a pointer, and can be made again."""

    engine: Engine

    def __init__(self, trainer: Any) -> None:
        require_supported(trainer.accelerator)
        if trainer.args.push_to_hub and trainer.args.hub_strategy != "end":
            raise CheckpointError(
                "push_to_hub uploads checkpoint folders, which hold no weights here. Set hub_strategy='end'."
            )
        self._trainer = trainer
        self.random: RandomState | None = None
        """As it was restored. The Trainer wants it back once it has skipped the batches that are done."""

    def open(self, resume: Any) -> Any:
        """Takes the Trainer's `resume_from_checkpoint`, and returns the folder to resume from."""
        self.random = None
        self.engine = Engine(self._pointers.run, Options.checked(keep_last=self._limit, best="best_step:max"))
        has_checkpoints = bool(self.engine.checkpoints())
        stock = _last(filter(_is_stock, self._output.glob("checkpoint-*")))
        if (has_checkpoints or stock) and not resume:
            raise ConflictError(
                f"{self._output} holds checkpoints. Pass resume_from_checkpoint=True, or use another output_dir."
            )
        if resume and resume is not True and self._was_killed(Path(resume)):
            warn(FallbackWarning(f"The save of {resume} never finished. Going on from before it."))
            resume = True
        if resume is True and has_checkpoints:
            # The Trainer reads its step before it makes the optimizer, so a fallback cannot wait for the restore.
            resume = self.engine.first_sound(self._prepare_folder)
        elif resume is True:  # With nothing there it starts, so that one script serves a job and its requeue.
            resume = str(stock) if stock else None
        self._trainer.accelerator.wait_for_everyone()
        self.tidy()
        self._trainer.accelerator.wait_for_everyone()
        return resume

    def restore(self, folder: str) -> None:
        pointer = pointer_at(folder)
        assert pointer
        engine = self.engine if self._pointers.holds(pointer) else Engine(pointer.run, Options.checked())
        engine.restore(self._parts(), at_of(Checkpoint(folder)), missing_ok=["optimizer", "scheduler", "scaler"])
        self.random = RandomState.now()

    def save(self) -> None:
        trainer, state = self._trainer, self._trainer.state
        step = state.global_step
        self.engine.wait()
        self.tidy()
        trainer.store_flos()
        metrics: dict[str, float] = {}
        for row in state.log_history:
            if row.get("step") == step:
                metrics.update((name, value) for name, value in row.items() if type(value) is float)
        if state.best_global_step == step:
            state.best_model_checkpoint = str(self._folder(step))
            metrics["best_step"] = float(step)
        state.stateful_callbacks |= _callback_states(trainer)
        text = json.dumps(dataclasses.asdict(state), indent=2, sort_keys=True).encode()
        extra = {"trainer_state": text if trainer.args.should_save else None}
        self.engine.save(step, self._parts(), extra=extra, metrics=metrics)
        self._write_folder(step, str(step), text)

    def tidy(self, *, final: bool = False) -> None:
        """As in the Trainer, the best counts towards the limit. Only folders with our pointer are ever removed."""
        if not self._trainer.args.should_save:
            return
        folders = [folder for folder in self._output.glob("*") if pointer_inside(folder).exists()]
        own = {folder for folder in folders if _FOLDER.fullmatch(folder.name)}
        for folder in set(folders) - own:
            _pin_copied_folder(folder)
        if self._limit and len(self.engine.checkpoints()) > self._limit:
            self.engine.tidy(at_most=self._limit)
        if final and self._limit == 1:
            self._keep_only_the_best()
        for folder in own - {self._folder(checkpoint.step) for checkpoint in self.engine.checkpoints()}:
            shutil.rmtree(folder)

    @property
    def _output(self) -> Path:
        return Path(self._trainer.args.output_dir)

    @property
    def _pointers(self) -> PointerFolder:
        return PointerFolder(self._output)

    @property
    def _limit(self) -> int | None:
        limit: int | None = self._trainer.args.save_total_limit
        return limit if limit and limit > 0 else None

    def _keep_only_the_best(self) -> None:
        """With a limit of one, the Trainer ends by removing the latest checkpoint, which a prune would never do."""
        best = self.engine.best()
        for checkpoint in self.engine.checkpoints():
            if best and checkpoint != best and not checkpoint.pins:
                checkpoint.delete()

    def _was_killed(self, folder: Path) -> bool:
        """A folder appears before its checkpoint does, so `get_last_checkpoint` may find one that has none."""
        last = _last(self._output.glob("checkpoint-*"))
        if last and last.resolve() == folder.resolve() and pointer_at(folder):
            try:
                Checkpoint(folder)
            except NotFoundError:
                return True
        return False

    def _prepare_folder(self, checkpoint: Checkpoint) -> str:
        checkpoint.verify()
        self._write_folder(checkpoint.step, at_of(checkpoint), load(checkpoint, only="trainer_state")["trainer_state"])
        return str(self._folder(checkpoint.step))

    def _parts(self) -> dict[str, Any]:
        trainer = self._trainer
        parts = {"model": trainer.model_wrapped}
        if not trainer.args.save_only_model:
            optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
            others = {"optimizer": optimizer, "scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
            parts.update((name, part) for name, part in others.items() if part)
        return parts

    def _folder(self, step: int | None) -> Path:
        return self._output / f"checkpoint-{step}"

    def _write_folder(self, step: int | None, at: str, trainer_state: bytes) -> None:
        if not self._trainer.args.should_save:
            return
        folder = self._folder(step)
        if _is_stock(folder):  # Its weights would pass for this checkpoint's.
            aside = folder.rename(folder.with_name(f"replaced-{os.urandom(4).hex()}-{folder.name}"))
            warn(UsageWarning(f"{folder} held another training's files, which are now in {aside}."))
        self._pointers.point(pointer_inside(folder), at)
        (folder / _STATE_FILE).write_bytes(trainer_state)


def _callback_states(trainer: Any) -> dict[str, Any]:
    """By class name, in the Trainer's own form: one state, or a list if there are several callbacks of that class."""
    by_class: dict[str, list[Any]] = defaultdict(list)
    for callback in [*trainer.callback_handler.callbacks, trainer.control]:
        if isinstance(callback, ExportableState):
            by_class[type(callback).__name__].append(callback.state())
    return {name: states if len(states) > 1 else states[0] for name, states in by_class.items()}


def _pin_copied_folder(folder: Path) -> None:
    """A folder that someone has copied or renamed is theirs, and was meant to keep its checkpoint."""
    with contextlib.suppress(NotFoundError):
        checkpoint = Checkpoint(folder)
        if not checkpoint.pins:
            checkpoint.pin(pin_for("folder", folder.name))


def _last(folders: Iterable[Path]) -> Path | None:
    by_step = {}
    for folder in folders:
        match = _FOLDER.fullmatch(folder.name)
        if match:
            by_step[int(match[1])] = folder
    return by_step[max(by_step)] if by_step else None


def _is_stock(folder: Path) -> bool:
    return (folder / _STATE_FILE).exists() and not pointer_inside(folder).exists()
