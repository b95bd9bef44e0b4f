"""Write a complete model folder, with its config and tokenizer, for `export` and `average`."""

import contextlib
import os
from collections.abc import Mapping

from tensorkeep.blocks.contents import Contents, Progress
from tensorkeep.format.model_folder import MODEL_FILE
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.failures import attempting
from tensorkeep.storage.locations import open_parent, write_small_file
from tensorkeep.tools.exporting.conversion import Conversion
from tensorkeep.tools.exporting.output import new_small_files
from tensorkeep.tools.exporting.safetensors import spool_safetensors, write_safetensors, write_shards
from tensorkeep.tools.model_folder import converted_tensors, folder_tensors, small_files
from tensorkeep.tools.scratch import put_scratch, scratch_file


def export_folder(opened: InRun, out: str, conversion: Conversion, shard_size: int | None, progress: Progress) -> None:
    weights = {name: converted_tensors(opened, tensors, conversion) for name, tensors in folder_tensors(opened).items()}
    write_folder(out, weights, small_files(opened), opened.source, shard_size, progress)


def write_folder(
    out: str,
    weights: Mapping[str, Contents],
    files: Mapping[str, bytes],
    source: str,
    shard_size: int | None,
    progress: Progress,
) -> None:
    """The keys of `weights` and `files` are names in the folder. One of `files` that `out` has already is kept."""
    # The source may be pruned meanwhile, and `out` must then stay as it was. So the other files of weights wait in
    # temporary files until the main one, which is sorted last, has been written.
    names = sorted(weights, key=lambda name: name == MODEL_FILE)
    with attempting(f"write {out}"), contextlib.ExitStack() as stack:
        lacking = new_small_files(out, weights, files, source)
        waiting = {name: stack.enter_context(scratch_file(out)) for name in names[:-1]}
        for name, file in waiting.items():
            spool_safetensors(weights[name], file, progress)
        if names:
            _write_weights(weights[names[-1]], f"{out}/{names[-1]}", shard_size, progress)
        for name, file in waiting.items():
            put_scratch(file, *open_parent(f"{out}/{name}"))
    for name, data in lacking.items():
        write_small_file(f"{out}/{name}", data)


def _write_weights(converted: Contents, file: str, shard_size: int | None, progress: Progress) -> None:
    folder, _, name = file.replace(os.sep, "/").rpartition("/")
    if shard_size and name == MODEL_FILE:
        write_shards(converted, folder, shard_size, progress)
    else:
        write_safetensors(converted, file, is_folder=False, progress=progress)
