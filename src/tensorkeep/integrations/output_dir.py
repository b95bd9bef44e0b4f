"""A Transformers `Trainer`'s folder: a run, and beside it the `checkpoint-N` folders that the Trainer expects."""

import contextlib
import dataclasses
import json
import re
import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers.trainer_callback import ExportableState

from tensorkeep.catalog.names import random_id
from tensorkeep.catalog.select import as_pin_name, current_line
from tensorkeep.errors import CheckpointError, ConflictError, DamagedError, NotFoundError, warn
from tensorkeep.integrations.accelerate import require_supported
from tensorkeep.run.run import Run
from tensorkeep.sources.checkpoint import Checkpoint, load
from tensorkeep.sources.pointer import POINTER_IN_FOLDER, RUN_NAME, read_pointer, write_pointer
from tensorkeep.sources.resolve import find_run
from tensorkeep.sources.stored import InRun
from tensorkeep.state import generators

_FOLDER = re.compile(r"checkpoint-(\d+)")


class OutputDir:
    """The run is the truth. A `checkpoint-N` folder holds the Trainer's state and a pointer, and can be made again."""

    run: Run

    def __init__(self, trainer: Any) -> None:
        require_supported(trainer.accelerator)
        if trainer.args.push_to_hub and trainer.args.hub_strategy != "end":
            raise CheckpointError(
                "push_to_hub uploads checkpoint folders, which hold no weights here. Set hub_strategy='end'."
            )
        self._trainer = trainer
        self.random: dict[str, Any] | None = None

    @property
    def _output(self) -> Path:
        return Path(self._trainer.args.output_dir)

    def open(self, resume: Any) -> Any:
        """Returns the folder for the Trainer to resume from."""
        limit, self.random = max(self._trainer.args.save_total_limit or 0, 0), None
        self.run = Run(self._output / RUN_NAME, keep_last=limit or None, best="best_step:max")
        checkpoints = self._by_preference()
        stock = _last(filter(_is_stock, self._output.glob("checkpoint-*")))
        if (checkpoints or stock) and not resume:
            raise ConflictError(
                f"{self._output} holds checkpoints. Pass resume_from_checkpoint=True, or use another output_dir."
            )
        if resume and resume is not True and self._was_killed(Path(resume)):
            warn(f"The save of {resume} never finished. Going on from before it.")
            resume = True
        if resume is True and checkpoints:
            resume = self._newest_whole(checkpoints)
        elif resume is True:  # with nothing there it starts, so that one script serves a job and its requeue
            resume = stock and str(stock)
        self._trainer.accelerator.wait_for_everyone()
        self.tidy()
        self._trainer.accelerator.wait_for_everyone()
        return resume

    def _by_preference(self) -> list[Checkpoint]:
        """Newest first, but with those that a rollback left behind at the end."""
        catalog = find_run(str(self._output / RUN_NAME))
        entries = catalog.entries() if catalog else []
        ordered = dict.fromkeys([*reversed(current_line(entries)), *reversed(entries)])
        return [Checkpoint._of(InRun(catalog.storage, entry)) for entry in ordered] if catalog else []

    def _was_killed(self, folder: Path) -> bool:
        """A folder appears before its checkpoint does, so `get_last_checkpoint` may find one that has none."""
        last = _last(self._output.glob("checkpoint-*"))
        if last and last.resolve() == folder.resolve() and read_pointer(folder):
            try:
                Checkpoint(folder)
            except NotFoundError:
                return True
        return False

    def resume(self, folder: str) -> None:
        checkpoint, pointer = Checkpoint(folder), read_pointer(folder)
        assert pointer
        own = Path(pointer.run) == (self._output / RUN_NAME).resolve()
        run = self.run if own else Run(pointer.run)
        run.track(**self._parts())
        run.resume(checkpoint.source.rpartition("@")[2], missing_ok=["optimizer", "scheduler", "scaler"])
        self.random = generators.global_state()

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
        folders = self._own_folders()
        checkpoints, best, limit = self.run.checkpoints(), self.run.best, self._trainer.args.save_total_limit or 0
        spared = [best] if final and best and limit == 1 else [best, *checkpoints[-1:]]
        surplus = [checkpoint for checkpoint in checkpoints if checkpoint not in spared and not checkpoint.pins]
        for checkpoint in surplus[: max(0, len(checkpoints) - limit)] if limit > 0 else ():
            checkpoint.delete()
            checkpoints.remove(checkpoint)
        for folder in set(folders) - {self._folder(checkpoint.step) for checkpoint in checkpoints}:
            shutil.rmtree(folder)

    def _own_folders(self) -> list[Path]:
        """A folder that someone has copied or renamed is theirs, and was meant to keep its checkpoint."""
        own = []
        for folder in (pointer.parent for pointer in self._output.glob(f"*/{POINTER_IN_FOLDER}")):
            if _FOLDER.fullmatch(folder.name):
                own.append(folder)
                continue
            with contextlib.suppress(NotFoundError):
                if not (checkpoint := Checkpoint(folder)).pins:
                    checkpoint.pin(as_pin_name(f"folder-{folder.name}"))
        return own

    def _newest_whole(self, checkpoints: list[Checkpoint]) -> str:
        """The Trainer reads its step before it makes the optimizer, so a fallback cannot wait for the resume."""
        for checkpoint in checkpoints:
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
        if not self._trainer.args.should_save:
            return
        folder = self._folder(step)
        if _is_stock(folder):  # its weights would pass for this checkpoint's
            aside = folder.rename(folder.with_name(f"replaced-{random_id()[:8]}-{folder.name}"))
            warn(f"{folder} held another training's files, which are now in {aside}.")
        write_pointer(folder / POINTER_IN_FOLDER, f"../{RUN_NAME}", at)
        (folder / "trainer_state.json").write_bytes(trainer_state)


def _last(folders: Iterable[Path]) -> Path | None:
    by_step = {int(match[1]): folder for folder in folders if (match := _FOLDER.fullmatch(folder.name))}
    return by_step[max(by_step)] if by_step else None


def _is_stock(folder: Path) -> bool:
    return (folder / "trainer_state.json").exists() and not (folder / POINTER_IN_FOLDER).exists()
