"""Say that a checkpoint has several values under one name, of which a load gives only one."""

from tensorkeep.errors import StateWarning, bullet_lines, warn
from tensorkeep.format.index import Root
from tensorkeep.format.tree import Node, Path, State, path_text, walk

GLOBAL_NAMES = (
    "Parameters that differ between ranks need names that differ: keep layers and experts in an nn.ModuleDict under "
    "their numbers in the whole model, or make each parameter a DTensor."
)


def warn_of_conflicts(root: Root, source: str, where: Path, wanted: Node) -> None:
    if not root.varies:
        return
    nodes = dict(walk(wanted, where))
    # An index without a union or a list of conflicts still shows which modules and optimized parameters vary.
    modules = [path for path, node in nodes.items() if isinstance(node, State) and node.kind == "module"]
    states = [node for _, node in walk(root.tree, depth=4) if isinstance(node, State)]
    optimized = [tuple(name.split("/")) for state in states for name, _, _ in state.parameters or () if name]
    lost = sorted(nodes.keys() & set(root.varies) & {*root.conflicts, *modules, *optimized})
    if lost:
        names = bullet_lines(map(path_text, lost), 6)
        warn(
            StateWarning(
                f"These differ between the ranks of {source}, and only rank 0's are read:{names}\n{GLOBAL_NAMES}"
            )
        )
