"""What becomes of each rank's own state when a run resumes on another number of ranks."""

from collections.abc import Collection, Iterable

from tensorkeep.errors import MismatchError, StateWarning, bullet_lines
from tensorkeep.format.tree import Node, Path, State, children, fields, path_text
from tensorkeep.sources.stored import InRun


def settle_rank_state(
    opened: InRun, ranks: int, tracked: Collection[str], missing_ok: Collection[str]
) -> tuple[set[str], list[Warning]]:
    """The parts to leave as they are, and the warnings to give."""
    change = f"{opened.source} was saved by {opened.entry.record.ranks} ranks and is resumed by {ranks}"
    buffers, stuck = [], []
    for path in opened.contents.index.root.varies:
        if path[0] in tracked:
            owners = list(_owners(opened.tree, path))
            if any(owner.kind == "module" for owner in owners):
                buffers.append(path_text(path))
            elif not any(map(_is_distributed_loader, owners)):
                stuck.append(path)
    refused = sorted({path[0] for path in stuck} - set(missing_ok))
    if refused:
        raise MismatchError.before_any_change(
            f"{change}, and these differ between its ranks",
            f"{bullet_lines(path_text(path) for path in stuck if path[0] in refused)}\n"
            f"Resume on as many ranks as before, or start these afresh with resume(missing_ok={refused!r}).",
        )
    notices = [
        f"{change}. Each rank's random generators are seeded anew, so the run is not bit-identical to an unbroken one."
    ]
    if buffers:
        notices.append(
            f"{change}. These differ between its ranks, and all now have rank 0's:{bullet_lines(buffers, 4)}"
        )
    return {path[0] for path in stuck}, [StateWarning(notice) for notice in notices]


def _owners(node: Node, path: Path) -> Iterable[State]:
    for name in path:
        node = dict(children(node)).get(name)
        if isinstance(node, State):
            yield node


def _is_distributed_loader(owner: State) -> bool:
    """Its position carries over in samples."""
    return fields(owner).get("kind") == "indexed" and fields(fields(owner).get("detail")).get("replicas") is not None
