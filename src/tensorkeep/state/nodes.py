"""What a restore asks about a single stored node."""

from tensorkeep.format.tree import TENSOR_KINDS, Array, Entries, Node, State


def is_tensor_node(node: Node) -> bool:
    return isinstance(node, Array) and node.kind in TENSOR_KINDS


def is_custom(node: Node) -> bool:
    """Whether this was stored through the `encode=` of a registered class."""
    return isinstance(node, Entries) and node.kind == "custom"


def is_reference(node: Node) -> bool:
    """Whether only a name was stored, for code or for an object that is stored elsewhere in the tree."""
    return isinstance(node, Entries) and node.kind == "reference"


def is_host_scalar(array: Array) -> bool:
    """Whether this may be a counter, which should stay on the host, where reading it does not wait for the GPU."""
    return array.shape == () and array.device == "cpu"


def saved_settings(node: Node) -> dict[str, str]:
    """What was noted of a live object beside its state, such as its class. Other tools' files have nothing."""
    return (node.settings or {}) if isinstance(node, State) else {}
