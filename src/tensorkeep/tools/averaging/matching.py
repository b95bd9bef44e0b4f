"""Refuse sources that are not of one model, or whose weights have no mean."""

import xxhash

from tensorkeep.blocks.contents import StoredBytes
from tensorkeep.blocks.payload import windows
from tensorkeep.errors import MismatchError
from tensorkeep.format.tree import Array, KeyPath, Node, arrays, path_text, stored_shape
from tensorkeep.messages import bullet_lines
from tensorkeep.sources.opened import Opened
from tensorkeep.tools.averaging.summing import is_summable
from tensorkeep.tools.averaging.weights import Weights, read_or_report
from tensorkeep.values.compare import changed_values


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


def check_quantized(first: Weights, second: Weights) -> None:
    """What cannot be averaged is copied. For weights, that is right only if they are the same in all sources."""

    def differs(path: KeyPath) -> bool:
        return not _is_same(first, second, path)

    lines = []
    for path, node in first.tensors.items():
        if not isinstance(node, Array):
            is_unfit = differs(path)
        elif not is_summable(node):
            is_unfit = _is_quantized(first, path, node) and differs(path)
        else:  # The mean of products is not the product of means.
            is_unfit = node.dtype.startswith("float8") and any(map(differs, _scales(first, path))) and differs(path)
        if is_unfit:
            lines.append(f"{path_text(path)}   {_kind(node)}")
    if lines:
        remedy = "A mean of those would be wrong. Average the dense floating weights, and quantize the result."
        raise _refusal(first, second, "quantized or sparse weights", lines, remedy)


def _is_quantized(weights: Weights, path: KeyPath, array: Array) -> bool:
    """Tell weights from counters, masks and indices. Only names, dtypes and shapes show which is which."""
    name = path[-1].rpartition(".")[2].lower() if path else ""
    if array.dtype.startswith("float"):
        return True
    if not array.dtype.startswith(("int", "uint")) or not array.shape or name == "zero_point":
        return False
    if "weight" in name or (array.dtype == "int8" and len(array.shape) > 1):
        return True
    return array.dtype != "int64" and bool(_scales(weights, path))


def _scales(weights: Weights, path: KeyPath) -> list[KeyPath]:
    """The scales in the tensor's own module, or below its own name."""
    if not path:
        return []
    module = path[-1].rpartition(".")[0]
    return [scale for owner in (module, path[-1]) for scale in weights.scales.get((*path[:-1], owner), ())]


def _is_same(first: Weights, second: Weights, path: KeyPath) -> bool:
    one, other = first.tensors[path], second.tensors[path]
    ours, theirs = arrays(one), arrays(other)
    if changed_values(one, other) or [(a.dtype, a.shape) for a in ours] != [(a.dtype, a.shape) for a in theirs]:
        return False
    return all(_digest(first.opened, a) == _digest(second.opened, b) for a, b in zip(ours, theirs, strict=True))


def _digest(source: Opened, array: Array) -> bytes:
    def read(opened: Opened) -> bytes:
        digest = xxhash.xxh3_128()
        for window in windows(StoredBytes(opened.contents, array)):
            digest.update(window)
        return digest.digest()

    return read_or_report(source, read)


def check_base_model(first: Weights, second: Weights) -> None:
    """Compare the frozen bases by fingerprints or hashes, and only without those by name: one base may have several."""
    lines = []
    if first.frozen and second.frozen:
        names = first.frozen | second.frozen
        lines = [name for name in names if first.frozen.get(name) != second.frozen.get(name)]
    elif first.stored_base_model and second.stored_base_model:
        theirs = second.stored_base_model
        lines = [
            path_text(path) for path, hashes in first.stored_base_model.items() if theirs.get(path, hashes) != hashes
        ]
    elif first.base_model_name and second.base_model_name and first.base_model_name != second.base_model_name:
        lines = [f"base_model_name_or_path   {first.base_model_name!r} and {second.base_model_name!r}"]
    if lines:
        raise _refusal(first, second, "frozen bases", lines, "Name checkpoints that were trained on one base.")


def _kind(node: Node) -> str:
    return node.dtype if isinstance(node, Array) else "sparse, quantized or a subclass"


def _refusal(first: Weights, second: Weights, what: str, lines: list[str], remedy: str) -> MismatchError:
    names = f"{first.opened.source} and {second.opened.source}"
    return MismatchError(f"Cannot average {names}, because their {what} differ:{bullet_lines(lines)}\n{remedy}")
