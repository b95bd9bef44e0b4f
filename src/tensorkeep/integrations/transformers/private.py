"""Every use of the private API of Transformers and PEFT, which any release may change.

`Trainer` has no public hook for storage. So its private methods are overridden, and while it saves, the functions that
would write the weights or remove old checkpoints are replaced.
"""

import contextlib
import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import transformers

from tensorkeep.errors import CheckpointError
from tensorkeep.integrations.kit import do_nothing, replaced, require_names
from tensorkeep.integrations.transformers.stock_folders import load_converted

if TYPE_CHECKING:
    from tensorkeep.integrations.transformers.output_dir import OutputDir

TESTED = "5.6 to 5.27"
NAMES = (
    "transformers:Trainer.save_model(output_dir, _internal_call)",
    "transformers:Trainer._save(output_dir, state_dict, ...)",
    "transformers:Trainer._save_checkpoint(model, trial)",
    "transformers:Trainer._save_optimizer_and_scheduler(output_dir)",
    "transformers:Trainer._save_scaler(output_dir)",
    "transformers:Trainer._save_rng_state(output_dir)",
    "transformers:Trainer._push_from_checkpoint(checkpoint_folder)",
    "transformers:Trainer._maybe_log_save_evaluate(...)",
    "transformers:Trainer._determine_best_metric(...)",
    "transformers:Trainer._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)",
    "transformers:Trainer._load_from_checkpoint(resume_from_checkpoint, model)",
    "transformers:Trainer._load_optimizer_and_scheduler(checkpoint)",
    "transformers:Trainer._load_rng_state(checkpoint)",
    "transformers:Trainer._finalize_training(...)",
    "transformers:Trainer._load_best_model()",
    "transformers:Trainer._globalstep_last_logged",
    "transformers:Trainer._tr_loss",
    "transformers:Trainer._total_loss_scalar",
    "accelerate.optimizer:AcceleratedOptimizer._is_overflow",
    "transformers:TrainerState.save_to_json(...)",
    "transformers:PreTrainedTokenizerBase.save_pretrained(save_directory, ...)",
    "transformers.trainer:rotate_checkpoints(...)",
    "transformers.modeling_utils:safe_save_file(tensors, filename, metadata, ...)",
    "safetensors.torch:save_file(tensors, filename, metadata, ...)",
)
PEFT_TESTED = "0.18 to 0.22"
PEFT_NAMES = (
    "peft.peft_model:safe_save_file(tensors, filename, metadata, ...)",
    "peft.utils.save_and_load:check_file_exists_on_hf_hub(repo_id, filename)",
)

_WRITERS = {
    "transformers.modeling_utils": "safe_save_file",
    "peft.peft_model": "safe_save_file",
    "safetensors.torch": "save_file",
}
"""By module, the name under which it calls safetensors."""
_UPLOAD_SWITCHES = ("_log_model", "_log_artifacts", "_should_upload_checkpoint", "sync_checkpoints")
"""The attributes that tell the loggers which come with Transformers to upload each folder."""
_LOG_SUMS = ("_metrics", "_total_train_tokens")
"""What TRL's trainers add up for their next log. Their names are not checked, since not every trainer has them."""
_ROLLOUTS = ("_step", "_buffered_inputs")
_ROLLOUT_SETTINGS = (
    "world_size", "per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation",
    "num_generations", "num_iterations", "ignore_data_skip",
)  # fmt: skip
_OF_THIS_PROCESS = ("_last_loaded_step",)
"""It says which weights vLLM has, and a new process must send them again."""


def check() -> None:
    require_names(transformers, NAMES, tested=TESTED)
    if sys.modules.get("peft"):
        require_names(sys.modules["peft"], PEFT_NAMES, tested=PEFT_TESTED)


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
        self._store.after_update()
        super()._maybe_log_save_evaluate(*arguments, **options)
        self._store.end_step()

    def _determine_best_metric(self, *arguments: Any, **options: Any) -> bool:
        return self._store.rank(partial(super()._determine_best_metric, *arguments, **options))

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
        if self._store.source is None and not load_converted(self, resume_from_checkpoint):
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
        return self._store.held.finalize(partial(super()._finalize_training, *arguments, **options))

    def _load_best_model(self) -> None:
        if not (self._store.load_best() or load_converted(self, str(self.state.best_model_checkpoint))):
            super()._load_best_model()


# A save


def save_through(trainer: Any, save: Callable[[Any, Any], None]) -> None:
    """As an attribute, `save` comes before the methods of all classes, so it gets whatever any of them writes."""
    trainer._save_checkpoint = save


def save_as_the_class_does(trainer: Any, model: Any, trial: Any) -> None:
    type(trainer)._save_checkpoint(trainer, model, trial)


def write_model(trainer: Any, folder: str | None, state_dict: dict[str, Any] | None = None) -> None:
    if state_dict is None:
        trainer._save(folder)
    else:
        trainer._save(folder, state_dict=state_dict)


def push_to_hub(trainer: Any, folder: str) -> None:
    trainer._push_from_checkpoint(folder)


def reads_folder(callback: Any) -> bool:
    """Whether its `on_save` may read the new folder. Any does, except those of loggers that are not set to upload."""
    on_save = type(callback).on_save
    if on_save is transformers.TrainerCallback.on_save:
        return False
    if not on_save.__module__.startswith("transformers.integrations"):
        return True
    switches = [getattr(callback, name) for name in _UPLOAD_SWITCHES if hasattr(callback, name)]
    if not switches:  # It is new, or its switch was renamed. Only Trackio's is known to do nothing.
        return bool(on_save.__qualname__ != "TrackioCallback.on_save")
    return any(switch and getattr(switch, "value", switch) not in ("false", "end") for switch in switches)


@contextlib.contextmanager
def intercepting(
    trainer: Any,
    *,
    write_weights: Callable[..., None],
    write_tokenizer: Callable[..., None],
    ask_hub: Callable[..., bool | None],
) -> Iterator[None]:
    """The trainer's own saving neither removes folders nor writes its state, and calls these functions.

    Each gets the function that it stands in for, and then that one's arguments.
    """
    stand_ins = [
        (sys.modules["transformers.trainer"], "rotate_checkpoints", do_nothing),
        (trainer.state, "save_to_json", do_nothing),
        *((sys.modules.get(module), name, write_weights) for module, name in _WRITERS.items()),
        (sys.modules.get("peft.utils.save_and_load"), "check_file_exists_on_hf_hub", ask_hub),
    ]
    if hasattr(trainer.processing_class, "special_tokens_map"):
        stand_ins.append((trainer.processing_class, "save_pretrained", write_tokenizer))
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in stand_ins:
            if owner is None:  # PEFT may not be in use.
                continue
            if not hasattr(owner, name):
                check()  # This names the versions.
                raise CheckpointError(f"{owner!r} has no {name}, which tensorkeep replaces during a save.")
            stack.enter_context(replaced(owner, name, stand_in))
        yield


# What a trainer holds


def loop_state(trainer: Any) -> dict[str, Any]:
    """The sums for the next log, and the rollouts that TRL has generated and will train on in further steps."""
    state = {name: getattr(trainer, name) for name in _LOG_SUMS if hasattr(trainer, name)}
    if hasattr(trainer, "_tr_loss"):  # A subclass with a loop of its own may keep it elsewhere.
        state["loss"] = trainer._tr_loss.item()
        state["logged at"], state["total loss"] = trainer._globalstep_last_logged, trainer._total_loss_scalar
    settings = _rollout_settings(trainer)
    batches = (settings["steps_per_generation"] or 1) * (settings["num_iterations"] or 1)
    if getattr(trainer, "_buffered_inputs", None) is not None and getattr(trainer, "_step", 0) % batches:
        state["rollouts"] = {"settings": settings, **{name: getattr(trainer, name) for name in _ROLLOUTS}}
    return state


def restore_loop_state(trainer: Any, state: dict[str, Any]) -> None:
    if "loss" in state and hasattr(trainer, "_tr_loss"):
        trainer._tr_loss.fill_(state["loss"])
        trainer._globalstep_last_logged, trainer._total_loss_scalar = state["logged at"], state["total loss"]
    vars(trainer).update({name: state[name] for name in _LOG_SUMS if name in state and hasattr(trainer, name)})
    rollouts = state.get("rollouts", {})
    # Under other settings they belong to other batches than the next, and the trainer generates anew.
    if rollouts.get("settings") == _rollout_settings(trainer) and not trainer.args.ignore_data_skip:
        vars(trainer).update({name: rollouts[name] for name in _ROLLOUTS})


def total_loss(trainer: Any) -> float:
    return float(trainer._total_loss_scalar)


def attributes_of_subclass(trainer: Any) -> dict[str, Any]:
    """Those that neither `Trainer` nor `loop_state` deals with."""
    known = {*_names_in_trainer(), *_LOG_SUMS, *_ROLLOUTS, *_OF_THIS_PROCESS}
    return {name: value for name, value in vars(trainer).items() if name not in known and "_buffered_" not in name}


@cache
def _names_in_trainer() -> frozenset[str]:
    """The attributes that the methods of `Trainer` set."""
    methods = (inspect.unwrap(member) for member in vars(transformers.Trainer).values() if inspect.isfunction(member))
    instructions = (instruction for method in methods for instruction in dis.get_instructions(method))
    return frozenset(instruction.argval for instruction in instructions if instruction.opname == "STORE_ATTR")


def _rollout_settings(trainer: Any) -> dict[str, Any]:
    return {name: getattr(trainer.args, name, None) for name in _ROLLOUT_SETTINGS}


# A guard


@contextlib.contextmanager
def without_update(trainer: Any) -> Iterator[None]:
    """The step has no gradients, at which a loss scaler would raise. It counts for the schedule, but not in the log."""
    trainer._globalstep_last_logged += 1
    trainer.optimizer._is_overflow = False  # No checkpoint holds it, and it would stop the scheduler.
    with replaced(trainer.optimizer, "step", do_nothing), replaced(trainer.accelerator, "clip_grad_norm_", do_nothing):
        yield
