"""The parts of one save: the user's, and the reserved ones."""

import abc
import operator
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from tensorkeep.blocks.non_finite import NOTHING
from tensorkeep.blocks.payload import Draft
from tensorkeep.format.model_folder import FILES, WEIGHTS
from tensorkeep.format.record import FOLDER_PART, HISTORY_PART, RNG_PART, TRAINED_PART, Policy, is_reserved
from tensorkeep.format.tree import arrays, dict_node, fields
from tensorkeep.job.options import Options
from tensorkeep.messages import choices
from tensorkeep.state.capture import Captured
from tensorkeep.state.kinds import generators
from tensorkeep.state.tracking import check_part_names
from tensorkeep.state.trained import trained_by
from tensorkeep.state.wrappers.trainable import Trainable, keep_storing
from tensorkeep.team.team import Team, agree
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


def parts_to_save(
    tracked: Mapping[str, Any], extra: Mapping[str, Any] | None, folder: ModelFolder | None = None
) -> dict[str, Any]:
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
    return parts


def with_part(draft: Draft, name: str, part: Draft) -> Draft:
    return Draft(dict_node(fields(draft.tree) | {name: part.tree}), draft.payloads | part.payloads)


def with_trained(captured: Captured) -> Captured:
    """Add what the optimizers train beyond the captured parts, if there is any such thing."""
    found = {
        "/".join(path): trained
        for path, live in captured.optimizers_by_path().items()
        if (trained := trained_by(live, captured.names, captured.holds))
    }
    if not found:
        return captured
    part = Encoder().draft(found)
    weights = [part.payloads[array] for array, path in arrays(part.tree).items() if path[1] == "weights"]
    watched = {payload: msgspec.structs.replace(payload, is_watched=True, at_start=NOTHING) for payload in weights}
    return replace(captured, draft=with_part(captured.draft, TRAINED_PART, part.replacing(watched)))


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


def require_named_parts(options: Options, parts: Collection[str]) -> None:
    """The parts that `thin_to` and `delta` name must be among those that are saved."""
    for option, named in (("thin_to", options.policy.thin_to or ()), ("delta", options.delta)):
        unknown = [name for name in named if name not in parts]
        if unknown:
            raise ValueError(f"{option} names {choices(unknown)}, but the parts are {choices(parts)}.")
