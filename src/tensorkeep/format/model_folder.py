"""The reserved part from which a framework's model folder can be made."""

from typing import NamedTuple

from tensorkeep.format.record import FOLDER_PART
from tensorkeep.format.tree import KeyPath

FILES, WEIGHTS = "files", "weights"
MODEL_FILE = "model.safetensors"
"""The one file of weights that its readers also accept as shards with an index."""
MODEL_INDEX = "model.safetensors.index.json"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"


class FileGroup(NamedTuple):
    """Arrays that lie whole in data files of their own, each under the last key of its path."""

    name: str
    may_be_sharded: bool


def file_group_of(path: KeyPath) -> FileGroup | None:
    """Each file of weights is a group, so that the folder can have it as a hard link."""
    if len(path) == 4 and path[:2] == (FOLDER_PART, WEIGHTS):
        return FileGroup(path[2], may_be_sharded=path[2] == MODEL_FILE)
    return None
