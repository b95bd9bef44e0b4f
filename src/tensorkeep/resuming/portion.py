"""Give each rank what it now holds, however the ranks that saved were laid out."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import LRScheduler

from tensorkeep.blocks.payload import Draft
from tensorkeep.errors import MismatchError, StateWarning
from tensorkeep.format.boxes import Box, whole
from tensorkeep.format.tree import Array, KeyPath, Node, State, arrays, children, fields, path_text
from tensorkeep.messages import bullet_lines
from tensorkeep.resuming.selection import ABSENT, Selection, Values, is_split_anew, is_within, lacking, on_every_list
from tensorkeep.saving.parts import place_uneven
from tensorkeep.sources.stored import GLOBAL_NAMES, InRun
from tensorkeep.state.capture import Rehearsal
from tensorkeep.state.schedulers import PER_GROUP
from tensorkeep.team.team import Team, agree
from tensorkeep.tensors.shards import shard_identity


class Portion(NamedTuple):
    """What one rank restores."""

    parts: dict[str, Node]
    uneven_boxes: dict[object, Box]
    regrouped: list[Any]
    """The optimizers whose groups are not the ones that this rank saved."""
    warnings: list[Warning]


class _Findings(NamedTuple):
    left: list[KeyPath]
    """The stored keys that are not taken."""
    stuck: list[KeyPath]
    """What differs between the saving ranks, and has no value that would do for all."""
    buffers: list[KeyPath]
    """The modules' buffers that differ between the saving ranks. All ranks take rank 0's."""


def portion_of(opened: InRun, team: Team, tracked: Mapping[str, Any], missing_ok: Collection[str]) -> Portion:
    """Collective. The checkpoint has every tracked part."""
    index, saved_ranks = opened.contents.index, opened.entry.record.ranks
    stored = fields(opened.tree)
    if team.size == saved_ranks == 1:
        return Portion({name: stored[name] for name in tracked}, {}, [], [])
    capture = Rehearsal()
    draft = capture.draft(dict(tracked))
    draft = place_uneven(team, capture, draft, agree(team, capture.has_uneven, any))
    live = fields(draft.tree)
    own = fields(index.tree) if team.size == saved_ranks else {}

    def has_moved(saved: Array, present: Array) -> bool:
        boxes = draft.payloads[present].boxes
        live_boxes = {whole(present.shape)} if boxes is None else set(boxes)
        return saved.shape == present.shape and live_boxes != {shard.box for shard in index.own_shards(saved)}

    untracked: list[KeyPath] = [(name,) for name in stored if name not in tracked]
    missing = [path for name in tracked for path in lacking(stored[name], live[name], (name,))]
    unclaimed = agree(team, untracked + missing, on_every_list)
    values = {name: Values(stored[name], own.get(name, ABSENT), live[name]) for name in tracked}
    holds_other_tensors = any(is_split_anew(values[name], (name,), unclaimed) for name in values)
    is_as_saved = not agree(team, holds_other_tensors, any)
    selection = Selection(
        index.root,
        ranks=team.size,
        is_as_saved=is_as_saved,
        unclaimed=unclaimed,
        aliases=capture.names.aliases,
        has_moved=has_moved,
    )
    parts = {name: selection.choose(values[name], (name,)) for name in tracked}

    parameters = _parameter_paths(draft)
    findings = _Findings(left=untracked + selection.left, stuck=[], buffers=[])
    for path in selection.from_other_ranks:
        is_in_module = any(owner.kind == "module" for owner in _owners(opened.tree, path[:-1]))
        if is_in_module and not is_within(path, parameters):
            findings.buffers.append(path)
        elif not _is_in_distributed_loader(opened.tree, path) and not _follows_groups(path, capture):
            findings.stuck.append(path)
    findings = agree(team, findings, _joined)

    change = f"{opened.source} was saved by {saved_ranks} ranks and is resumed by {team.size}"
    _refuse(findings, missing_ok, change, has_parameters=bool(parameters.intersection(findings.stuck)))
    fresh = {path[0] for path in findings.left + findings.stuck}
    boxes = {
        shard_identity(value): box
        for array, value in capture.sharded_values.items()
        for box in (draft.payloads[array].boxes or ())
    }
    parts = {name: node for name, node in parts.items() if name not in fresh}
    regrouped = [capture.met[path] for path in selection.regrouped if path in capture.met]
    return Portion(parts, boxes, regrouped, _warnings(findings, change, has_same_ranks=team.size == saved_ranks))


def _parameter_paths(draft: Draft) -> set[KeyPath]:
    paths = {path for array, path in arrays(draft.tree).items() if draft.payloads[array].is_parameter}
    # A tensor subclass keeps its plain tensors at `<its path>/tensors/<name>`.
    return paths | {path[:-2] for path in paths if path[-2:-1] == ("tensors",)}


def _joined(ranks: list[_Findings]) -> _Findings:
    """A key counts as left only if every rank leaves it. A whole part that no rank tracks is no fault."""
    left = [path for path in on_every_list([findings.left for findings in ranks]) if len(path) > 1]
    stuck = {path for findings in ranks for path in findings.stuck}
    buffers = {path for findings in ranks for path in findings.buffers}
    return _Findings(sorted(left), sorted(stuck), sorted(buffers))


def _refuse(findings: _Findings, missing_ok: Collection[str], change: str, *, has_parameters: bool) -> None:
    stuck = [path for path in findings.stuck if path[0] not in missing_ok]
    left = [path for path in findings.left if path[0] not in missing_ok]
    afresh = f" Or start these afresh with resume(missing_ok={sorted({path[0] for path in stuck + left})!r})."
    if stuck:
        raise MismatchError.before_any_change(
            f"{change}, and these differ between its ranks",
            f"{bullet_lines(map(path_text, stuck))}\nResume on the ranks that saved it."
            + (f" {GLOBAL_NAMES}" if has_parameters else ""),
            afresh,
        )
    if left:
        raise MismatchError.before_any_change(
            f"{change}, and no rank holds these now",
            f"{bullet_lines(map(path_text, left))}\nGive each of them to a rank.",
            afresh,
        )


def _warnings(findings: _Findings, change: str, *, has_same_ranks: bool) -> list[Warning]:
    notices = []
    if not has_same_ranks:
        notices.append(
            "Each rank's random generators are seeded anew, so the run is not bit-identical to an unbroken one."
        )
    if findings.buffers:
        names = bullet_lines(map(path_text, findings.buffers), 4)
        notices.append(f"These differ between its ranks, and all now have rank 0's:{names}")
    return [StateWarning(f"{change}. {notice}") for notice in notices]


def _follows_groups(path: KeyPath, capture: Rehearsal) -> bool:
    """Whether this is one of a scheduler's lists that have an item for each group of its optimizer."""
    owners = (capture.met.get(path[:length]) for length in range(1, len(path)))
    return any(isinstance(owner, LRScheduler) for owner in owners) and not PER_GROUP.isdisjoint(path)


def _owners(node: Node, path: KeyPath) -> Iterable[State]:
    """The states of the live objects that the path leads through."""
    for name in path:
        node = dict(children(node)).get(name)
        if isinstance(node, State):
            yield node


def _is_in_distributed_loader(tree: Node, path: KeyPath) -> bool:
    """Such a loader's position is counted in samples, so it holds for any number of ranks."""
    states = map(fields, _owners(tree, path))
    return any(
        state.get("kind") == "indexed" and fields(state.get("detail")).get("replicas") is not None for state in states
    )
