"""The parts of one save: the user's, and the reserved ones."""

import abc
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from tensorkeep.blocks.payload import Draft
from tensorkeep.format.boxes import volume
from tensorkeep.format.model_folder import FILES, WEIGHTS
from tensorkeep.format.record import FOLDER_PART, HISTORY_PART, RNG_PART, Policy, Record, is_reserved
from tensorkeep.format.tree import Node, State, arrays, dict_node, fields
from tensorkeep.state import generators
from tensorkeep.state.capture import Capture
from tensorkeep.state.tracking import check_part_names
from tensorkeep.state.trainable import Trainable, keep_storing
from tensorkeep.team.team import Team, agree
from tensorkeep.tensors.shards import is_in_mesh
from tensorkeep.tensors.uneven import local_size, uneven_boxes
from tensorkeep.values.encode import Encoder


class CostlyPart(abc.ABC):
    """A part whose state takes work to make. Rehearsals and resumes call its `state_dict`, which may leave that out."""

    @abc.abstractmethod
    def for_save(self) -> dict[str, Any]:
        """What to store, and later give to `load_state_dict`. It is called once for each save, on every rank."""


class ModelFolder(NamedTuple):
    """What a framework's own folder holds, by the names of its files."""

    files: dict[str, bytes]
    weights: dict[str, dict[str, Any]]
    """Tensors by key. One that is sharded over the ranks is given as its path in the checkpoint."""


def keep_named_weights(team: Team, tracked: Mapping[str, Any], folder: ModelFolder) -> None:
    """A weight that rank 0's folder gives by its path must be stored, even if it is frozen. Collective."""
    named = [path for file in folder.weights.values() for path in file.values() if isinstance(path, str)]
    for name, part in tracked.items():
        if isinstance(part, Trainable):
            keys = [path.rpartition("/")[2] for path in named if path.startswith(f"{name}/")]
            keep_storing(part, agree(team, keys, operator.itemgetter(0)))  # Rank 0's folder is the one that is stored.


def with_costly_states(tracked: Mapping[str, Any]) -> dict[str, Any]:
    """The parts, with each `CostlyPart` replaced by its full state. Collective."""
    return {name: part.for_save() if isinstance(part, CostlyPart) else part for name, part in tracked.items()}


def capture(
    tracked: Mapping[str, Any],
    extra: Mapping[str, Any] | None,
    encoder: Capture | None = None,
    folder: ModelFolder | None = None,
) -> Draft:
    """The tracked objects, the values of `state=`, and the global generators."""
    if extra is not None and not isinstance(extra, Mapping):
        raise TypeError(f"state= is a dict of parts, such as {{'model': ...}}, not a {type(extra).__name__}.")
    extra = extra or {}
    check_part_names(extra)
    twice = tracked.keys() & extra.keys()
    if twice:
        raise ValueError(f"{sorted(twice)} are tracked, and in state= too. Leave them out of one.")
    if not tracked and not extra:
        raise ValueError("There is nothing to save. Call track(model=...) first, or pass state=.")
    parts = {**tracked, **extra, RNG_PART: generators.global_state()}
    if folder:
        parts[FOLDER_PART] = {FILES: folder.files, WEIGHTS: folder.weights}
    return (encoder or Capture()).draft(parts)


def place_uneven(team: Team, encoder: Encoder, draft: Draft, any_rank_has_some: bool) -> Draft:
    """Give each `DTensor` that is split unevenly its box. Collective."""
    if not any_rank_has_some:
        return draft
    paths = arrays(draft.tree)
    held = {array: value for array, value in encoder.sharded_values.items() if is_in_mesh(value)}
    boxes = team.exchange([local_size(paths[array], value) for array, value in held.items()], uneven_boxes)
    placed = {}
    for array in held:
        if paths[array] in boxes:
            box, payload = boxes[paths[array]], draft.payloads[array]
            placed[payload] = msgspec.structs.replace(payload, boxes=(box,) if volume(box) else ())
    return draft.replacing(placed)


def with_part(draft: Draft, name: str, part: Draft) -> Draft:
    return Draft(dict_node(fields(draft.tree) | {name: part.tree}), draft.payloads | part.payloads)


def with_history(draft: Draft, history: object) -> Draft:
    part = Encoder().draft(history)
    stable = {array: msgspec.structs.replace(payload, stable=True) for array, payload in part.payloads.items()}
    return with_part(draft, HISTORY_PART, Draft(part.tree, stable))


def thinned(team: Team, draft: Draft, policy: Policy) -> Draft | None:
    """The draft with only the parts in `thin_to`, or None if that would leave nothing out. Collective."""
    if not policy.thin_to:
        return None
    parts = fields(draft.tree)
    kept = {name: node for name, node in parts.items() if name in policy.thin_to or is_reserved(name)}
    return Draft(dict_node(kept), draft.payloads) if agree(team, len(kept) < len(parts), any) else None


def about_part(
    config: Node, provenance: Node, parent: Record | None, first_parent: Record | None, started_from: Node
) -> Node:
    lineage = {"continues": _reference_to(parent), "resumed_from": _reference_to(first_parent)}
    if started_from:
        lineage["started_from"] = started_from
    return dict_node({"config": config, "provenance": dict_node(fields(provenance) | lineage)})


def user_parts(tree: Node) -> dict[str, bool]:
    """For each part, whether it was a live object, as against a plain value."""
    return {name: isinstance(node, State) for name, node in fields(tree).items() if not is_reserved(name)}


def _reference_to(record: Record | None) -> Node:
    return dict_node({"number": record.number, "step": record.step, "id": record.save_id}) if record else None
