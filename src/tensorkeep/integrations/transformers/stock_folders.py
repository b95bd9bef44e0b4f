"""Load the weights of a stock `checkpoint-N` whose keys `save_pretrained` has converted.

It writes a mixture of experts with a key for each expert, and some models under their former names. The stock Trainer
loads such a folder without converting it back, and goes on without those weights.
"""

import copy
from pathlib import Path
from typing import Any

import safetensors
import transformers

from tensorkeep.errors import MismatchError, StateWarning, warn
from tensorkeep.integrations.kit import MODEL_FILE, MODEL_INDEX
from tensorkeep.messages import bullet_lines


def load_converted(trainer: Any, folder: str) -> bool:
    """Returns False, and loads nothing, if the folder is one that the Trainer's own code loads rightly."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled  # They have files of their own.
    if is_sharded or not isinstance(model, transformers.PreTrainedModel) or not _is_converted(Path(folder), model):
        return False
    model_class: Any = type(model)
    widest = max((weight.dtype for weight in model.parameters()), key=lambda dtype: dtype.itemsize)
    try:
        converted, outcome = model_class.from_pretrained(
            folder, config=copy.deepcopy(model.config), dtype=widest, output_loading_info=True
        )
    except Exception as error:
        raise MismatchError(
            f"{folder} has other keys or shapes than the model, and {model_class.__name__}.from_pretrained could not "
            f"convert them: {error!r}\nMake the model as it was when that folder was saved."
        ) from error
    lacking = set(outcome["missing_keys"])
    weights = {key: value for key, value in converted.state_dict().items() if key not in lacking}
    unfilled = model.load_state_dict(weights, strict=False).missing_keys
    if unfilled:
        warn(StateWarning(f"{folder} lacks these, which keep their live values:{bullet_lines(unfilled, 6)}"))
    return True


def _is_converted(folder: Path, model: transformers.PreTrainedModel) -> bool:
    files = list(folder.glob("model-*.safetensors")) if (folder / MODEL_INDEX).exists() else []
    saved: dict[str, tuple[int, ...]] = {}
    for file in [folder / MODEL_FILE] if (folder / MODEL_FILE).exists() else files:
        with safetensors.safe_open(file, "pt") as opened:
            saved |= {key: tuple(opened.get_slice(key).get_shape()) for key in opened.keys()}  # noqa: SIM118
    live = {key: getattr(value, "shape", None) for key, value in model.state_dict().items()}
    is_renamed = bool(saved.keys() - live.keys() and live.keys() - saved.keys())
    return is_renamed or any(saved[key] != live[key] for key in saved.keys() & live.keys())
