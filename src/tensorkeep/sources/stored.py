"""Sources in tensorkeep's own format: a checkpoint of a run, and a single file."""

from functools import cached_property

from tensorkeep.blocks.contents import Progress
from tensorkeep.blocks.damage import Damage
from tensorkeep.blocks.fetch import Fetcher
from tensorkeep.blocks.reader import BlockContents
from tensorkeep.blocks.singlefile import PROBE_BYTES, open_single_file
from tensorkeep.catalog.by_name import is_removed, is_wiped
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.stored import open_record, run_fetcher, source_name
from tensorkeep.errors import MismatchError, NotFoundError, StateWarning, warn
from tensorkeep.format.index import Root
from tensorkeep.format.notes import Entry
from tensorkeep.format.record import ABOUT_PART, Health
from tensorkeep.format.tree import (
    Array,
    KeyPath,
    Node,
    State,
    arrays,
    dict_node,
    fields,
    find,
    narrowed,
    path_text,
    visible_paths,
    walk,
)
from tensorkeep.messages import bullet_lines
from tensorkeep.sources.opened import Opened
from tensorkeep.storage.failures import attempting
from tensorkeep.storage.interface import Storage, read_range

GLOBAL_NAMES = (
    "Parameters that differ between ranks need names that differ: keep layers and experts in an nn.ModuleDict under "
    "their numbers in the whole model, or make each parameter a DTensor."
)


class InRun(Opened):
    def __init__(self, storage: Storage, entry: Entry, fetcher: Fetcher | None = None, rank: int = 0) -> None:
        self.storage, self.entry, self._rank = storage, entry, rank
        self.fetcher = fetcher or run_fetcher(storage)
        self.source = source_name(storage, entry.number)
        self.step, self.time, self.metrics = entry.record.step, entry.record.time, entry.metrics
        self.record, self.pins = entry.record, entry.pins
        self.stored_health = Health(entry.record.finite, entry.record.unhealthy)

    @property
    def identity(self) -> str:
        return self.storage.identity

    @cached_property
    def contents(self) -> BlockContents:
        return open_record(self.entry.record, self.fetcher, self._rank)

    @cached_property
    def tree(self) -> Node:
        stored = fields(self.contents.tree)
        return dict_node({part: stored[part] for part in self.entry.user_parts})

    @property
    def parts(self) -> list[str]:
        return self.entry.user_parts

    @property
    def nbytes(self) -> int:
        return self.entry.nbytes

    def reserved(self, part: str) -> Node:
        return fields(self.contents.tree)[part] if part in self.entry.parts else None

    def about_node(self, name: str) -> Node:
        return fields(self.reserved(ABOUT_PART)).get(name)

    def find_damage(self, progress: Progress | None = None) -> dict[str, str]:
        return _descriptions(self.contents.find_damage(self.entry.parts, progress))

    def warn_of_conflicts(self, path: KeyPath, node: Node) -> None:
        warn_of_conflicts(self.source, self._conflicts(path, node))

    def require_agreement(self, path: KeyPath, node: Node) -> None:
        require_agreement(self.source, self._conflicts(path, node))

    def _conflicts(self, path: KeyPath, node: Node) -> list[KeyPath]:
        if path and find(self.tree, "/".join(path)) is None:  # The index knows a submodule's keys with their prefix.
            path, node = (), narrowed(self.tree, [path])
        return conflicts_in(self.contents.index.root, path, node)

    def afresh(self) -> "InRun":
        return InRun(self.storage, self.entry)

    def is_gone(self) -> bool:
        # A follower meets this often, so the usual answer comes without a listing.
        with attempting(f"read {self.source}"):
            if is_removed(self.storage, self.entry.number) or is_wiped(self.storage, self.entry.record):
                return True
        now = Catalog(self.storage).refresh()
        entry = now.entry(self.entry.number)
        return self.entry.number in now.removed or (entry is not None and entry.parts != self.entry.parts)


class InFile(Opened):
    def __init__(self, storage: Storage, name: str, source: str, first_bytes: bytes) -> None:
        self.source, self._storage, self._name, self._first_bytes = source, storage, name, first_bytes
        self._contents, self._about = open_single_file(storage, name, source)
        self.time = self._about.time
        self.metrics = {name: float(value) for name, value in self._about.metrics.items()}
        if self._about.finite is not None:
            self.stored_health = Health(self._about.finite, self._about.unhealthy)

    @property
    def contents(self) -> BlockContents:
        return self._contents

    def about_node(self, name: str) -> Node:
        return self._about.config if name == "config" else None

    def find_damage(self, progress: Progress | None = None) -> dict[str, str]:
        return _descriptions(self._contents.find_damage(None, progress))

    def files(self) -> dict[str, str]:
        has_more = self._about.config is not None or self.metrics
        return {f"{self._storage.identity}/{self._name}": "its config and metrics" if has_more else ""}

    def afresh(self) -> "InFile":
        if self.is_gone():
            raise NotFoundError(f"{self.source} has been removed or replaced since it was opened.")
        return InFile(self._storage, self._name, self.source, self._first_bytes)

    def is_gone(self) -> bool:
        try:
            return first_bytes(self._storage, self._name) != self._first_bytes
        except FileNotFoundError:
            return True


def first_bytes(storage: Storage, name: str) -> bytes:
    """These tell whether a file is ours, and whether it has been replaced."""
    return bytes(read_range(storage, name, 0, min(PROBE_BYTES, storage.size(name))))


def _descriptions(by_tensor: dict[str, Damage]) -> dict[str, str]:
    return {tensor: damage.description for tensor, damage in by_tensor.items()}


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
