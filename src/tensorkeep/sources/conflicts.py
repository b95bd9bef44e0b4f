"""Say that a checkpoint has several values under one name, of which a load gives only one."""

from tensorkeep.errors import MismatchError, StateWarning, warn
from tensorkeep.format.index import Root
from tensorkeep.format.tree import Array, KeyPath, Node, State, arrays, path_text, visible_paths, walk
from tensorkeep.messages import bullet_lines

GLOBAL_NAMES = (
    "Parameters that differ between ranks need names that differ: keep layers and experts in an nn.ModuleDict under "
    "their numbers in the whole model, or make each parameter a DTensor."
)


def warn_of_conflicts(source: str, paths: list[KeyPath]) -> None:
    if paths:
        names = bullet_lines(map(path_text, paths), 6)
        message = f"These differ between the ranks of {source}, and only rank 0's are read:{names}\n{GLOBAL_NAMES}"
        warn(StateWarning(message))


def require_agreement(source: str, paths: list[KeyPath]) -> None:
    if paths:
        raise MismatchError(
            f"These differ between the ranks of {source}, and an output would hold only rank 0's, so nothing was "
            f"written:{bullet_lines(map(path_text, paths), 6)}\n{GLOBAL_NAMES} Or name a part without them. If rank "
            "0's are all that you want, save what tensorkeep.load gives."
        )


def conflicts_in(root: Root, where: KeyPath, wanted: Node) -> list[KeyPath]:
    """The weights in `wanted`, which lies at `where`, for which the ranks saved different values."""
    if not root.varies:
        return []
    nodes = dict(walk(wanted, where)) | {path: array for array, path in arrays(wanted, where).items()}
    # An index without a list of conflicts still shows which parameters were optimized.
    states = [node for _, node in walk(root.tree, depth=4) if isinstance(node, State)]
    optimized = [tuple(name.split("/")) for state in states for name, _, _ in state.parameters or () if name]
    parameters = {*root.conflicts, *optimized}
    lost = [path for path in root.varies if path in nodes and (path in parameters or _may_be_weights(path, nodes))]
    return list(dict.fromkeys(map(visible_paths(root.tree), lost)))


def _may_be_weights(path: KeyPath, nodes: dict[KeyPath, Node]) -> bool:
    """True of a module, and of a floating tensor of some other object, whose state dict does not say what it is."""
    node = nodes[path]
    if not isinstance(node, Array):
        return any(isinstance(inner, State) and inner.kind == "module" for _, inner in walk(node))
    ancestors = [nodes.get(path[:length]) for length in range(len(path))]
    owners = [ancestor.kind for ancestor in ancestors if isinstance(ancestor, State)]
    return owners[-1:] == ["object"] and "float" in node.dtype and bool(node.shape)
