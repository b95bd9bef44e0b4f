"""Run a trainer class's own saving, but keep the weights in memory, for the run to write in the background."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tensorkeep.integrations.kit import MODEL_FILE, MODEL_INDEX, ModelFolder
from tensorkeep.integrations.transformers import private
from tensorkeep.integrations.transformers.folders import ARGUMENTS_FILE, is_pointer_file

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
        ask_hub = partial(self._vocabulary.must_compare, getattr(trainer.model, "config", None))
        with private.intercepting(
            trainer, write_weights=self._hold_back, write_tokenizer=self._write_tokenizer, ask_hub=ask_hub
        ):
            save()
        if self._weights.get(MODEL_FILE):  # The weights are cut into other shards.
            (self._folder / MODEL_INDEX).unlink(missing_ok=True)
        files = self._tokenizer.files.copy() if self._has_tokenizer else {}
        unread = {path for path in self._folder.rglob("*") if not is_pointer_file(path) and path.name != ARGUMENTS_FILE}
        files |= _read_files(self._folder, unread)
        state = json.dumps(dataclasses.asdict(trainer.state), indent=2, sort_keys=True) + "\n"
        return ModelFolder(files, self._weights), state.encode()

    def save_model(self, output_dir: str | None) -> None:
        """Takes the place of `Trainer.save_model`, which would gather or copy the weights."""
        trainer = self._trainer
        if not any(map(_is_sharded, trainer.model.parameters())):
            private.write_model(trainer, output_dir)
            return
        stand_ins = _stand_ins(trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False))
        private.write_model(trainer, output_dir, dict(stand_ins))
        prefix = "model/module/" if trainer.is_deepspeed_enabled else "model/"
        names = {id(tensor): name for name, tensor in reversed(stand_ins.items())}
        for file, tensors in self._weights.items():
            if not all(id(tensor) in names for tensor in tensors.values()):
                # `save_pretrained` has reshaped some. `from_pretrained` also takes them as the model has them.
                tensors = {name: stand_ins[name] for name in names.values()}
            self._weights[file] = {key: prefix + names[id(tensor)] for key, tensor in tensors.items()}

    def _hold_back(
        self, write: Callable[..., None], tensors: dict[str, Any], filename: Any, metadata: Any = None, **options: Any
    ) -> None:
        """Stands in for safetensors' `write`, and keeps the weights that are meant for our folder in memory."""
        path = Path(os.path.abspath(filename))
        if not path.is_relative_to(self._folder) or metadata != {"format": "pt"}:
            write(tensors, filename, metadata, **options)
            return
        name = path.relative_to(self._folder).as_posix()
        self._weights.setdefault(MODEL_FILE if _SHARD.fullmatch(name) else name, {}).update(tensors)

    def _write_tokenizer(self, write: Callable[..., None], folder: Any, *arguments: Any, **options: Any) -> None:
        if Path(os.path.abspath(folder)) != self._folder or arguments or options:
            write(folder, *arguments, **options)
            return
        self._tokenizer.save(self._trainer.processing_class, write, self._folder)
        self._has_tokenizer = True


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
        # Under deterministic algorithms, `torch.empty` would fill the memory.
        untouched = torch.UntypedStorage(math.prod(shape) * tensor.itemsize, device=device)
        by_tensor.setdefault(id(tensor), torch.empty(0, dtype=tensor.dtype, device=device).set_(untouched).view(shape))
    return {name: by_tensor[id(value)] for name, value in state.items() if id(value) in by_tensor}


# The slow parts of a trainer's own saving that give the same result at every save


class TokenizerCache:
    """Writing a tokenizer takes longer than the rest of an adapter's save, and it seldom changes."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self._settings: object = None

    def save(self, tokenizer: Any, write: Callable[[str], object], folder: Path) -> None:
        settings = [len(tokenizer), tokenizer.chat_template, str(tokenizer.special_tokens_map), tokenizer.padding_side]
        if settings != self._settings:
            before = set(folder.rglob("*"))
            write(str(folder))
            self.files, self._settings = _read_files(folder, set(folder.rglob("*")) - before), settings


class VocabularyCache:
    """At every save, PEFT asks the Hub for the base model's config, and saves the embeddings if they were resized."""

    def __init__(self) -> None:
        self._base_sizes: dict[str, int] = {}

    def must_compare(self, config: Any, ask_hub: Callable[..., bool | None], base: str, file: str) -> bool | None:
        """Answers PEFT's question whether the Hub has that config. After False, PEFT takes the size as unchanged."""
        size = getattr(config, "vocab_size", None)
        if size and self._base_sizes.get(base) == size:
            return False
        exists = ask_hub(base, file)
        if size and exists and base not in self._base_sizes:
            self._base_sizes[base] = type(config).from_pretrained(base).vocab_size
        return exists


def _read_files(folder: Path, paths: set[Path]) -> dict[str, bytes]:
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(paths) if path.is_file()}
