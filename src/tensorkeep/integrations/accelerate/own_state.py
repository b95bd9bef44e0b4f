"""The part `accelerator`: its step counter, and the files that its save hooks write for its load hooks."""

from typing import Any

from tensorkeep.errors import StateWarning, warn
from tensorkeep.integrations.accelerate.hook_folder import (
    Files,
    gather_files,
    hook_folder,
    spread_files,
)
from tensorkeep.integrations.kit import CostlyPart, Job, agree, from_leader
from tensorkeep.messages import choices


class OwnState(CostlyPart):
    """Hooks are looked up at each save and resume, so they may be registered after this is tracked."""

    def __init__(self, accelerator: Any, job: Job) -> None:
        self.accelerator, self._job = accelerator, job

    def state_dict(self) -> dict[str, Any]:
        """Only rank 0 has the key for the files, so a resume gives them to it alone, on any number of ranks."""
        state = {"step": self.accelerator.step}
        return state | {"hook_files": None} if self._job.leads else state

    def for_save(self) -> dict[str, Any]:
        accelerator, team = self.accelerator, self._job.team
        state = {"step": accelerator.step}
        save_hooks = list(accelerator._save_model_state_pre_hook.values())
        if agree(team, bool(save_hooks or accelerator._load_model_state_pre_hook), any):
            weights = [accelerator.get_state_dict(model, unwrap=False) for model in self._unsharded_models()]
            models = list(accelerator._models)
            with hook_folder(team) as folder:
                for hook in save_hooks:
                    hook(models, weights, str(folder.path))
                files = gather_files(team, folder)
            if self._job.leads:
                state["hook_files"] = files
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        team, files = self._job.team, state.get("hook_files")
        self.accelerator.step = state["step"]
        has_load_hooks = agree(team, bool(self.accelerator._load_model_state_pre_hook), any)
        were_hooks_saved = from_leader(team, lambda: files is not None)
        if has_load_hooks and were_hooks_saved:
            self._call_load_hooks(files or {})
        elif has_load_hooks:
            warn(
                StateWarning(
                    "The checkpoint has nothing from the accelerator's save hooks: it was saved without them, or by "
                    "an earlier version of tensorkeep. The load hooks are not called, so what they restore, such as "
                    "an EMA, keeps its live value. Later checkpoints will have it."
                )
            )
        elif files:
            warn(
                StateWarning(
                    f"The accelerator's save hooks wrote {choices(files, 6)}, and there is no load hook to restore "
                    "that. Call register_load_state_pre_hook before the resume."
                )
            )

    def _call_load_hooks(self, files: Files) -> None:
        team, models = self._job.team, self._unsharded_models()
        with hook_folder(team) as folder:
            spread_files(team, folder, files)
            for hook in list(self.accelerator._load_model_state_pre_hook.values()):
                hook(models, str(folder.path))

    def _unsharded_models(self) -> list[Any]:
        """Under FSDP and DeepSpeed, Accelerate offers its hooks no weights to save and no models to load."""
        is_sharded = self.accelerator.distributed_type.name in ("FSDP", "DEEPSPEED")
        return [] if is_sharded else list(self.accelerator._models)
