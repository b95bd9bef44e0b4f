"""What the name of an output asks for, and which outputs are refused."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from tensorkeep.errors import ConflictError
from tensorkeep.format.model_folder import ADAPTER_CONFIG, DIFFUSERS_FILE
from tensorkeep.format.suffixes import SAFETENSORS, WRITTEN_TORCH_SUFFIXES
from tensorkeep.sources.opened import Opened
from tensorkeep.storage.locations import open_storage, stat_of
from tensorkeep.transfer.exporting.safetensors import replaced_files

_OTHER_WEIGHTS = (ADAPTER_CONFIG, DIFFUSERS_FILE)


@dataclass(frozen=True)
class Output:
    """A folder, a `torch.save` file, or else a safetensors file."""

    location: str
    is_folder: bool
    exists: bool

    @property
    def is_torch_file(self) -> bool:
        return not self.is_folder and self.location.endswith(WRITTEN_TORCH_SUFFIXES)


def checked_output(out: str, action: str, *, sharded: bool = False) -> Output:
    """A name without a suffix is a folder. `action`, such as "export", is for the message that refuses a name."""
    stat = stat_of(out)
    is_folder = bool(stat and stat.is_folder) or not os.path.splitext(out)[1]
    suffixes = (SAFETENSORS, *WRITTEN_TORCH_SUFFIXES)
    if not is_folder and (sharded or not out.endswith(suffixes)):
        wanted = "for shards" if sharded else f"or a file ending in {', '.join(suffixes)}"
        raise ValueError(f"Cannot {action} to {out}. Name a folder, as in {out}/, {wanted}.")
    return Output(out, is_folder, exists=stat is not None)


def check_nothing_is_lost(opened: Opened, output: Output) -> None:
    """An export may replace its source only if all of that was read."""
    out = output.location
    for location, unread in opened.unread().items():
        if location and any(_is_same_file(location, file) for file in replaced_files(out, is_folder=output.is_folder)):
            raise ConflictError(f"An export to {out} would replace its source, and lose {unread}. Choose another name.")


def check_folder_will_load(folder: str, keys: Iterable[str]) -> None:
    """Refuse a folder whose library would ignore the exported weights."""
    for name in _OTHER_WEIGHTS:
        if stat_of(f"{folder}/{name}"):
            raise ConflictError(
                f"{folder} has {name}, so its library would pass over the model.safetensors of an export. "
                "Use load_into on the model, and then its save_pretrained."
            )
    if any(key.startswith("base_model.model.") for key in keys) and stat_of(f"{folder}/config.json"):
        raise ConflictError(
            f"These are the keys of a PEFT model, which from_pretrained would pass over in {folder}, and so give "
            "random weights. Use load_into on the PEFT model, and then its save_pretrained or merge_and_unload."
        )


def _is_same_file(first: str, second: str) -> bool:
    """The inode also sees through a file system that ignores case."""
    first_stat, second_stat = stat_of(first), stat_of(second)
    if first_stat and second_stat and first_stat.inode:
        return first_stat.inode == second_stat.inode
    return open_storage(first).identity == open_storage(second).identity
