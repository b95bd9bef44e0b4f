"""What a restore asks about a single stored node."""

from tensorkeep.format.tree import Array, Entries, Node


def is_tensor_node(node: Node) -> bool:
    return isinstance(node, Array) and node.kind in ("tensor", "parameter")


def is_custom(node: Node) -> bool:
    """Whether this was stored through the `encode=` of a registered class."""
    return isinstance(node, Entries) and node.kind == "custom"


def is_reference(node: Node) -> bool:
    """Whether only a name was stored, for code or for an object that is stored elsewhere in the tree."""
    return isinstance(node, Entries) and node.kind == "reference"
