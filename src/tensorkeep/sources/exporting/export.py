"""`export`: write a checkpoint for other tools to read."""

import os
import re
from collections.abc import Mapping

import torch

from tensorkeep.blocks.contents import Progress
from tensorkeep.blocks.suffixes import GENERIC_TORCH_SUFFIXES, SAFETENSORS, TORCH_SUFFIXES
from tensorkeep.errors import ConflictError
from tensorkeep.sources.checkpoint import Source, target_of
from tensorkeep.sources.exporting.conversion import Conversion
from tensorkeep.sources.exporting.safetensors import write_safetensors
from tensorkeep.sources.exporting.torch_file import write_torch_file
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.resolve import read_source
from tensorkeep.storage.locations import Location, stat_of

_OTHER_WEIGHTS = ("adapter_config.json", "diffusion_pytorch_model.safetensors")
_TORCH_SUFFIXES = (*TORCH_SUFFIXES, *GENERIC_TORCH_SUFFIXES)


def export(
    source: Source,
    out: Location,
    *,
    part: str | None = None,
    dtype: torch.dtype | str | None = None,
    rename: Mapping[str, str] | None = None,
    trim: Mapping[str, int] | None = None,
    max_shard_size: int | str | None = None,
) -> None:
    """Write plain safetensors or a `torch.save` file, atomically, so that `out` may be the source.

    `out` ends in `.safetensors`; in `.pt`, `.pth`, `.ckpt`, `.bin` or `.tar`; or is a folder, which gets
    `model.safetensors`, or shards and their index. `dtype` casts floating tensors, `rename` maps key prefixes, and
    `trim` keeps the first rows of the tensors whose new names match a glob.

        tensorkeep.export("runs/gpt2@best", "release/model.safetensors", part="model", dtype="bfloat16")
    """
    write_export(
        source, os.fspath(out), part, Conversion(dtype, rename or {}, trim or {}), max_shard_size, lambda _: None
    )


def write_export(
    source: Source,
    out: str,
    part: str | None,
    conversion: Conversion,
    max_shard_size: int | str | None,
    progress: Progress,
) -> None:
    shard_size, stat = None if max_shard_size is None else _byte_count(max_shard_size), stat_of(out)
    is_folder = bool(stat and stat.is_folder) or not os.path.splitext(out)[1]
    suffixes = SAFETENSORS, *_TORCH_SUFFIXES
    if not is_folder and (shard_size or not out.endswith(suffixes)):
        wanted = "for shards" if shard_size else f"or a file ending in {', '.join(suffixes)}"
        raise ValueError(f"Cannot export to {out}. Name a folder, as in {out}/, {wanted}.")

    if is_folder and stat and (rival := next((n for n in _OTHER_WEIGHTS if stat_of(f"{out}/{n}")), None)):
        raise ConflictError(
            f"{out} has {rival}, so its library would pass over the model.safetensors of an export. "
            "Use load_into on the model, and then its save_pretrained."
        )

    def write(opened: Opened) -> None:
        if not is_folder and out.endswith(_TORCH_SUFFIXES):
            write_torch_file(opened, part, conversion, out)
        else:
            write_safetensors(
                opened, part, conversion, out, is_folder=is_folder, shard_size=shard_size, progress=progress
            )

    read_source(target_of(source), write)


def _byte_count(size: int | str) -> int:
    match = re.fullmatch(r"(?i)\s*([0-9]+\.?[0-9]*)\s*(?:([kmgt])(i?))?b?\s*", str(size))
    count = match and float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower())
    if not count:
        raise ValueError(f"{size!r} is no shard size. Write '5GB', '500MB' or a number of bytes.")
    return int(count)
