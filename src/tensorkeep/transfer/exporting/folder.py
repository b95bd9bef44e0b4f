"""Write a complete model folder, with its config and tokenizer, for `export` and `average`."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tensorkeep.blocks.contents import Contents, Progress
from tensorkeep.errors import StateWarning, warn
from tensorkeep.format.model_folder import MODEL_FILE
from tensorkeep.messages import choices
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.failures import attempting
from tensorkeep.storage.locations import open_parent, open_storage, stat_of, write_small_file
from tensorkeep.transfer.exporting.conversion import Conversion
from tensorkeep.transfer.exporting.safetensors import write_safetensors, write_shards
from tensorkeep.transfer.model_folder import converted_tensors, folder_tensors, small_files
from tensorkeep.transfer.scratch import put_scratch, scratch_folder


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
        waiting = {}
        for name in names[:-1]:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=scratch_folder(out)))
            waiting[name] = Path(scratch, "waiting.safetensors")
            write_safetensors(weights[name], str(waiting[name]), is_folder=False, progress=progress)
        if names:
            _write_weights(weights[names[-1]], f"{out}/{names[-1]}", shard_size, progress)
        for name, path in waiting.items():
            put_scratch(stack.enter_context(path.open("rb")), *open_parent(f"{out}/{name}"))
    differing = []
    for name, data in files.items():
        if not stat_of(f"{out}/{name}"):
            write_small_file(f"{out}/{name}", data)
        elif open_storage(out).read(name) != data:
            differing.append(name)
    if differing:
        warn(StateWarning(f"{out} keeps its own {choices(differing)}, which differ from those of {source}."))


def _write_weights(converted: Contents, file: str, shard_size: int | None, progress: Progress) -> None:
    folder, _, name = file.replace(os.sep, "/").rpartition("/")
    if shard_size and name == MODEL_FILE:
        write_shards(converted, folder, shard_size, progress)
    else:
        write_safetensors(converted, file, is_folder=False, progress=progress)
