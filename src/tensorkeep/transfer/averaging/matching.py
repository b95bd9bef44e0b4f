"""Refuse sources that are not of one model."""

from tensorkeep.errors import MismatchError
from tensorkeep.format.tree import Array, Node, path_text, stored_shape
from tensorkeep.messages import bullet_lines
from tensorkeep.transfer.averaging.summing import is_summable
from tensorkeep.transfer.averaging.weights import Weights


def check_tensors(first: Weights, second: Weights) -> None:
    lines = []
    for path in first.tensors | second.tensors:
        one, other = first.tensors.get(path), second.tensors.get(path)
        if one is None or other is None:
            lines.append(f"{path_text(path)}   only in the {'second' if one is None else 'first'}")
        elif stored_shape(one) != stored_shape(other):
            lines.append(f"{path_text(path)}   {stored_shape(one)} and {stored_shape(other)}")
        elif is_summable(one) != is_summable(other) or ("complex" in _kind(one)) != ("complex" in _kind(other)):
            lines.append(f"{path_text(path)}   {_kind(one)} and {_kind(other)}")
    if lines:
        raise _refusal(first, second, "tensors", lines, "Name checkpoints of one model, or a part in which they agree.")


def check_base(first: Weights, second: Weights) -> None:
    """Compare the frozen bases by fingerprints or hashes, and only without those by name: one base may have several."""
    lines = []
    if first.frozen and second.frozen:
        names = first.frozen | second.frozen
        lines = [name for name in names if first.frozen.get(name) != second.frozen.get(name)]
    elif first.stored_base and second.stored_base:
        theirs = second.stored_base
        lines = [path_text(path) for path, hashes in first.stored_base.items() if theirs.get(path, hashes) != hashes]
    elif first.base_name and second.base_name and first.base_name != second.base_name:
        lines = [f"base_model_name_or_path   {first.base_name!r} and {second.base_name!r}"]
    if lines:
        raise _refusal(first, second, "frozen bases", lines, "Name checkpoints that were trained on one base.")


def _kind(node: Node) -> str:
    return node.dtype if isinstance(node, Array) else "sparse, quantized or a subclass"


def _refusal(first: Weights, second: Weights, what: str, lines: list[str], remedy: str) -> MismatchError:
    names = f"{first.opened.source} and {second.opened.source}"
    return MismatchError(f"Cannot average {names}, because their {what} differ:{bullet_lines(lines)}\n{remedy}")
