"""`export`: write a checkpoint for other tools to read."""

import os
from collections.abc import Iterable, Mapping

import torch

from tensorkeep.blocks.contents import Progress
from tensorkeep.errors import ConflictError, StateWarning, warn
from tensorkeep.format.suffixes import SAFETENSORS, WRITTEN_TORCH_SUFFIXES
from tensorkeep.format.tree import Node, Path, State, fields, path_text, walk
from tensorkeep.sources.checkpoint import Source, target_of
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.resolve import read_source
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.locations import Location, open_storage, stat_of
from tensorkeep.transfer.exporting.conversion import Conversion, convert
from tensorkeep.transfer.exporting.flat import find_weights, flatten
from tensorkeep.transfer.exporting.safetensors import replaced_files, write_safetensors, write_shards
from tensorkeep.transfer.exporting.torch_file import write_torch_file
from tensorkeep.transfer.model_folder import export_folder, has_model_folder
from tensorkeep.values.renaming import Rename
from tensorkeep.values.sizes import byte_count

_OTHER_WEIGHTS = ("adapter_config.json", "diffusion_pytorch_model.safetensors")


def export(
    source: Source,
    out: Location,
    *,
    part: str | None = None,
    dtype: torch.dtype | str | None = None,
    rename: Rename | None = None,
    trim: Mapping[str, int] | None = None,
    max_shard_size: int | str | None = None,
) -> None:
    """Write plain safetensors or a `torch.save` file, atomically, so that `out` may be the source.

    `out` ends in `.safetensors`; in `.pt`, `.pth`, `.ckpt`, `.bin` or `.tar`; or is a folder, which gets
    `model.safetensors`, or shards and their index. `dtype` casts floating tensors. `rename` maps key prefixes, or is
    a function of a key, where None drops it. `trim` keeps the first rows of the tensors whose new names match a glob,
    under all the names of a tied weight.

        tensorkeep.export("runs/gpt2@best", "release/model.safetensors", part="model", dtype="bfloat16")
    """
    conversion = Conversion(dtype, rename, trim or {})
    write_export(source, os.fspath(out), part, conversion, max_shard_size, progress=lambda _: None)


def write_export(
    source: Source,
    out: str,
    part: str | None,
    conversion: Conversion,
    max_shard_size: int | str | None,
    progress: Progress,
) -> None:
    shard_size = None if max_shard_size is None else byte_count(max_shard_size, "shard size")
    stat = stat_of(out)
    is_folder = bool(stat and stat.is_folder) or not os.path.splitext(out)[1]
    if not is_folder:
        _check_file_name(out, sharded=bool(shard_size))

    def write(opened: Opened) -> None:
        is_as_saved = part is None and not (conversion.rename or conversion.trim)
        if is_folder and is_as_saved and isinstance(opened, InRun) and has_model_folder(opened):
            opened.warn_of_conflicts((), opened.tree)
            export_folder(opened, out, conversion, shard_size, progress)
            return
        _check_nothing_is_lost(opened, out, is_folder=is_folder)
        is_torch_file = not is_folder and out.endswith(WRITTEN_TORCH_SUFFIXES)
        if part:
            path, tree = opened.part(part)
        else:
            path, tree = ((), opened.tree) if is_torch_file else find_weights(opened)
        opened.warn_of_conflicts(path, tree)
        warn_of_absent_base(opened.source, path, tree)
        if is_torch_file:
            write_torch_file(convert(opened.contents, path, tree, conversion), out)
            return
        flat = flatten(opened.source, path, tree)
        converted = convert(opened.contents, path, flat, conversion, all_arrays=True)
        if is_folder and stat:
            _check_no_other_weights(out)
            _check_no_adapter_beside_base(out, fields(converted.tree))
        if shard_size:
            write_shards(converted, out, shard_size, progress)
        else:
            write_safetensors(converted, out, is_folder=is_folder, progress=progress)

    read_source(target_of(source), write)


def _check_nothing_is_lost(opened: Opened, out: str, *, is_folder: bool) -> None:
    """An export may replace its source only if all of that was read."""
    for location, unread in opened.unread().items():
        if location and any(_is_same_file(location, file) for file in replaced_files(out, is_folder=is_folder)):
            raise ConflictError(f"An export to {out} would replace its source, and lose {unread}. Choose another name.")


def _is_same_file(first: str, second: str) -> bool:
    """The inode also sees through a file system that ignores case."""
    stats = stat_of(first), stat_of(second)
    if stats[0] and stats[1] and stats[0].inode:
        return stats[0].inode == stats[1].inode
    return open_storage(first).identity == open_storage(second).identity


def _check_file_name(out: str, *, sharded: bool) -> None:
    suffixes = (SAFETENSORS, *WRITTEN_TORCH_SUFFIXES)
    if sharded or not out.endswith(suffixes):
        wanted = "for shards" if sharded else f"or a file ending in {', '.join(suffixes)}"
        raise ValueError(f"Cannot export to {out}. Name a folder, as in {out}/, {wanted}.")


def _check_no_other_weights(folder: str) -> None:
    for name in _OTHER_WEIGHTS:
        if stat_of(f"{folder}/{name}"):
            raise ConflictError(
                f"{folder} has {name}, so its library would pass over the model.safetensors of an export. "
                "Use load_into on the model, and then its save_pretrained."
            )


def _check_no_adapter_beside_base(folder: str, keys: Iterable[str]) -> None:
    if any(key.startswith("base_model.model.") for key in keys) and stat_of(f"{folder}/config.json"):
        raise ConflictError(
            f"These are the keys of a PEFT model, which from_pretrained would pass over in {folder}, and so give "
            "random weights. Use load_into on the PEFT model, and then its save_pretrained or merge_and_unload."
        )


def warn_of_absent_base(source: str, path: Path, tree: Node) -> None:
    for inner, node in walk(tree, path, depth=3):
        if isinstance(node, State) and node.frozen:
            warn(
                StateWarning(
                    f"The base of {path_text(inner)} is absent from {source}, and so from this export: "
                    f"{len(node.frozen)} frozen tensors, such as {next(iter(node.frozen))}."
                )
            )
