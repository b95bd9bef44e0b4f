"""The reserved part from which a framework's model folder can be made."""

from tensorkeep.format.record import FOLDER_PART
from tensorkeep.format.tree import KeyPath

FILES, WEIGHTS = "files", "weights"
MODEL_FILE = "model.safetensors"
"""The one file of weights that its readers also accept as shards with an index."""
MODEL_INDEX = "model.safetensors.index.json"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"


def entry_of(path: KeyPath) -> tuple[str, str] | None:
    """The file and the key under which the array at this path is in the folder, if it is."""
    return (path[2], path[3]) if len(path) == 4 and path[:2] == (FOLDER_PART, WEIGHTS) else None
