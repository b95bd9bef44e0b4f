"""Read the model folder of a source: a checkpoint of the Transformers integration, or a stock Hugging Face folder."""

from tensorkeep.foreign.folder import Folder
from tensorkeep.format.model_folder import ADAPTER_CONFIG, ADAPTER_FILE, DIFFUSERS_FILE, MODEL_FILE
from tensorkeep.format.tree import Node, dict_node
from tensorkeep.sources.foreign import InForeign
from tensorkeep.sources.opened import Opened
from tensorkeep.sources.stored import InRun
from tensorkeep.storage.locations import open_storage, stat_of
from tensorkeep.tools.exporting.flat import find_weights
from tensorkeep.tools.model_folder import folder_tensors, has_model_folder, small_file, small_files
from tensorkeep.values.config import read_json_object

_MODEL_SUFFIXES = (".json", ".txt", ".model", ".tiktoken", ".spm", ".codes", ".jinja", ".md", ".py")
"""The suffixes of configs, tokenizers, model cards and a model's own code."""
_NOT_THE_MODELS = (".index.json", "trainer_state.json", "zero_to_fp32.py")


def folder_weights(opened: Opened) -> dict[str, Node]:
    """A dict of tensors for each file of weights. Empty if the source has no model folder."""
    if isinstance(opened, InRun) and has_model_folder(opened):
        return {name: dict_node(dict(tensors)) for name, tensors in folder_tensors(opened).items()}
    folder = _stock_folder(opened)
    return {_weights_file(folder): find_weights(opened)[1]} if folder else {}


def folder_files(opened: Opened) -> dict[str, bytes]:
    """What `from_pretrained` needs beside the weights."""
    if isinstance(opened, InRun):
        return small_files(opened)
    folder = _stock_folder(opened)
    assert folder
    names = [name for name in folder.names() if name.endswith(_MODEL_SUFFIXES) and not name.endswith(_NOT_THE_MODELS)]
    return {name: folder.small_file(name) for name in names if folder.is_file(name)}


def adapter_base(opened: Opened) -> str | None:
    """The name of the model that the source is an adapter for, if it is one and says so."""
    folder = _stock_folder(opened)
    text = None
    if folder and folder.is_file(ADAPTER_CONFIG):
        text = folder.small_file(ADAPTER_CONFIG)
    elif isinstance(opened, InRun):
        text = small_file(opened, ADAPTER_CONFIG)
    config = read_json_object(text, f"{ADAPTER_CONFIG} of {opened.source}") if text else {}
    return config.get("base_model_name_or_path") or None


def _stock_folder(opened: Opened) -> Folder | None:
    """The source's folder, if it is one that `save_pretrained` wrote."""
    if not isinstance(opened, InForeign):
        return None
    stat = stat_of(opened.found.place)
    if not (stat and stat.is_folder):
        return None
    folder = Folder(open_storage(opened.found.place))
    return folder if folder.is_file("config.json") or folder.is_file(ADAPTER_CONFIG) else None


def _weights_file(folder: Folder) -> str:
    """The name under which the folder's library looks for safetensors."""
    if folder.is_file(ADAPTER_CONFIG):
        return ADAPTER_FILE
    if any(name.startswith("diffusion_pytorch_model") for name in folder.names()):
        return DIFFUSERS_FILE
    return MODEL_FILE
