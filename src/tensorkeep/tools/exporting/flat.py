"""Choose the tensors of a safetensors export, and give them the flat names that the format needs."""

from tensorkeep.errors import CheckpointError, StateWarning, UnsupportedValueError, warn
from tensorkeep.format.datafile import NEWER_DTYPES, SAFETENSORS_DTYPES
from tensorkeep.format.tree import (
    Array,
    Entries,
    KeyPath,
    Node,
    children,
    dict_node,
    is_state_dict,
    path_text,
    unwrap,
    walk,
)
from tensorkeep.messages import choices
from tensorkeep.sources.opened import Opened
from tensorkeep.tools.exporting.conversion import bare_name

_USUAL_PATHS = ((), ("model",), ("state_dict",))


def find_weights(opened: Opened) -> tuple[KeyPath, Node]:
    """The part to export when the user names none: a state dict in a usual place, or else the only state dict."""
    found = [(path, node) for path, node in walk(opened.tree, depth=2) if is_state_dict(node)]
    for path, node in found:
        if path in _USUAL_PATHS:
            return path, node
    for path, node in found:
        if path == ("module",):  # This is DeepSpeed's name for the model.
            return path, node
    if len(found) == 1:
        return found[0]
    parts = ["/".join(path) for path, _ in found] or opened.parts
    raise CheckpointError(f"Say which part of {opened.source} to export: {choices(parts)}.")


def flatten(source: str, path: KeyPath, tree: Node) -> Entries:
    """One dict of all the arrays in `tree`, under their paths joined with dots. Warns of the values it leaves out."""
    tensors: dict[str, Node] = {}
    left_out = []
    for inner, node in walk(tree):
        name = ".".join(inner) or bare_name(path)
        node = unwrap(node)
        obstacle = _obstacle(node, name, tensors)
        if obstacle:
            raise UnsupportedValueError(
                f"{path_text((*path, *inner))} of {source} {obstacle}, which safetensors cannot hold. "
                "Export to a .pt file."
            )
        if isinstance(node, Array):
            tensors[name] = node
        elif next(children(node), None) is None:
            left_out.append(name)
    if left_out:
        warn(StateWarning(f"safetensors holds only tensors, so these are left out: {choices(left_out, 6)}."))
    return dict_node(tensors)


def _obstacle(node: Node, name: str, taken: dict[str, Node]) -> str | None:
    """Why a tensor cannot go into a safetensors file, if it cannot."""
    if isinstance(node, Entries) and node.kind in ("sparse", "quantized"):
        return f"is {node.kind}"
    if not isinstance(node, Array):
        return None
    if node.dtype not in SAFETENSORS_DTYPES | NEWER_DTYPES:
        return f"is {node.dtype}"
    if name in taken or name == "__metadata__":
        return "has a name that is taken"
    return None
