"""Run a trainer class's own saving, but keep the weights in memory, for the run to write in the background."""

import contextlib
import dataclasses
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tensorkeep.integrations.kit import MODEL_FILE, MODEL_INDEX, ModelFolder
from tensorkeep.integrations.transformers.caches import TokenizerCache, VocabularyCache, read_files
from tensorkeep.integrations.transformers.folders import ARGUMENTS_FILE, is_pointer_file

_WRITERS = {
    "transformers.modeling_utils": "safe_save_file",
    "peft.peft_model": "safe_save_file",
    "safetensors.torch": "save_file",
}
"""By module, the name under which it calls safetensors."""
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


class Staging:
    """One save into one folder."""

    def __init__(self, trainer: Any, folder: Path, tokenizer: TokenizerCache, vocabulary: VocabularyCache) -> None:
        self._trainer, self._folder = trainer, folder
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._weights: dict[str, dict[str, Any]] = {}
        self._has_tokenizer = False

    def run(self, save: Callable[[], None]) -> tuple[ModelFolder, bytes]:
        """Returns what belongs in the folder, and the trainer's state, which must appear there last."""
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            for name, function in _WRITERS.items():
                if name in sys.modules:
                    writer = self._holding_back(getattr(sys.modules[name], function))
                    stack.enter_context(_replaced(sys.modules[name], function, writer))
            stack.enter_context(_replaced(sys.modules["transformers.trainer"], "rotate_checkpoints", _nothing))
            stack.enter_context(_replaced(trainer.state, "save_to_json", _nothing))
            if hasattr(trainer.processing_class, "special_tokens_map"):
                stack.enter_context(self._caching(trainer.processing_class))
            stack.enter_context(self._sparing_the_hub())
            save()
        if self._weights.get(MODEL_FILE):  # The weights are cut into other shards.
            (self._folder / MODEL_INDEX).unlink(missing_ok=True)
        files = self._tokenizer.files.copy() if self._has_tokenizer else {}
        unread = {path for path in self._folder.rglob("*") if not is_pointer_file(path) and path.name != ARGUMENTS_FILE}
        files |= read_files(self._folder, unread)
        state = json.dumps(dataclasses.asdict(trainer.state), indent=2, sort_keys=True) + "\n"
        return ModelFolder(files, self._weights), state.encode()

    def save_model(self, output_dir: str | None) -> None:
        """Takes the place of `Trainer.save_model`, which would gather or copy the weights."""
        trainer = self._trainer
        if not any(map(_is_sharded, trainer.model.parameters())):
            trainer._save(output_dir)
            return
        stand_ins = _stand_ins(trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False))
        trainer._save(output_dir, state_dict=dict(stand_ins))
        prefix = "model/module/" if trainer.is_deepspeed_enabled else "model/"
        names = {id(tensor): name for name, tensor in reversed(stand_ins.items())}
        for file, tensors in self._weights.items():
            if not all(id(tensor) in names for tensor in tensors.values()):
                # `save_pretrained` has reshaped some. `from_pretrained` also takes them as the model has them.
                tensors = {name: stand_ins[name] for name in names.values()}
            self._weights[file] = {key: prefix + names[id(tensor)] for key, tensor in tensors.items()}

    def _holding_back(self, write: Callable[..., None]) -> Callable[..., None]:
        """A stand-in for safetensors' writer, which keeps the weights that are meant for our folder in memory."""

        def hold_back(tensors: dict[str, Any], filename: Any, metadata: dict[str, str] | None = None) -> None:
            path = Path(os.path.abspath(filename))
            if not path.is_relative_to(self._folder) or metadata != {"format": "pt"}:
                write(tensors, filename, metadata)
                return
            name = path.relative_to(self._folder).as_posix()
            self._weights.setdefault(MODEL_FILE if _SHARD.fullmatch(name) else name, {}).update(tensors)

        return hold_back

    def _caching(self, tokenizer: Any) -> contextlib.AbstractContextManager[None]:
        write = tokenizer.save_pretrained

        def save_pretrained(folder: Any, *arguments: Any, **options: Any) -> None:
            if Path(os.path.abspath(folder)) != self._folder or arguments or options:
                write(folder, *arguments, **options)
                return
            self._tokenizer.save(tokenizer, write, self._folder)
            self._has_tokenizer = True

        return _replaced(tokenizer, "save_pretrained", save_pretrained)

    def _sparing_the_hub(self) -> contextlib.AbstractContextManager[None]:
        module = sys.modules.get("peft.utils.save_and_load")
        ask_hub = getattr(module, "check_file_exists_on_hf_hub", None)
        if ask_hub is None:
            return contextlib.nullcontext()
        config = getattr(self._trainer.model, "config", None)
        return _replaced(module, "check_file_exists_on_hf_hub", partial(self._vocabulary.must_compare, config, ask_hub))


def has_adapters(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def _is_sharded(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "device_mesh") or hasattr(parameter, "ds_shape")


def _stand_ins(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A state dict without data, from which `save_pretrained` still works out its keys."""
    by_tensor: dict[int, torch.Tensor] = {}
    # PEFT would take all meta tensors of one size for tied ones. Memory that is never touched costs nothing either.
    device = "cpu" if has_adapters(model) else "meta"
    state = model.state_dict(keep_vars=True)
    for tensor in filter(torch.is_tensor, state.values()):
        shape = getattr(tensor, "ds_shape", tensor.shape)
        by_tensor.setdefault(id(tensor), torch.empty(shape, dtype=tensor.dtype, device=device))
    return {name: by_tensor[id(value)] for name, value in state.items() if id(value) in by_tensor}


def _nothing(*arguments: Any, **options: Any) -> None:
    pass


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    attributes = vars(owner)
    had_own, before = name in attributes, attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if had_own:
            attributes[name] = before
        else:
            del attributes[name]
