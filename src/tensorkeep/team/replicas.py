"""Compare the replicas of parameters by the hashes that a save has anyway. Where most agree, theirs is saved."""

import socket
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tensorkeep.blocks.hashing import HashedDraft
from tensorkeep.blocks.payload import Payload
from tensorkeep.format.record import Dissent
from tensorkeep.format.seal import digest
from tensorkeep.format.tree import path_text

_NAMED = 3


class Replica(NamedTuple):
    """One rank's copy of a parameter, or of a shard of one."""

    model: bytes
    """Equal for the parameters of one part that the same ranks keep alike."""
    key: bytes
    """Equal for the replicas of one parameter."""
    is_trained: bool
    positions: list[int]
    """Of its arrays among the rank's holdings. A tied parameter has several."""


class Vote(NamedTuple):
    """The outcome for one rank."""

    outvoted: dict[int, bytes]
    """By the position of an array, the content that most ranks have instead."""
    undecided: list[int]
    """The positions of the parameters that differ without a majority. Only their lowest rank is told."""


def replicas_in(draft: HashedDraft) -> list[Replica]:
    replicas: dict[Payload, Replica] = {}
    for position, item in enumerate(draft.arrays):
        payload = item.payload
        if payload.replicated_in is None or not item.hashes:
            continue
        if payload not in replicas:
            model = digest(repr((payload.replicated_in, item.path[0])).encode())
            key = digest(repr((item.path, payload.boxes, item.array.dtype, item.array.shape)).encode())
            replicas[payload] = Replica(model, key, not payload.stable, [])
        replicas[payload].positions.append(position)
    return list(replicas.values())


def vote(replicas: Sequence[Sequence[Replica]], contents: Sequence[Sequence[bytes]]) -> tuple[list[Vote], bool]:
    """Both arguments have an item for each rank. Also returns whether all replicas are equal."""
    models: dict[bytes, dict[bytes, dict[int, Replica]]] = defaultdict(lambda: defaultdict(dict))
    for rank, held in enumerate(replicas):
        for replica in held:
            models[replica.model][replica.key][rank] = replica
    votes = [Vote({}, []) for _ in replicas]
    are_equal = [
        _vote_on_model([by_rank for by_rank in parameters.values() if len(by_rank) > 1], contents, votes)
        for parameters in models.values()
    ]
    return votes, all(are_equal)


def _vote_on_model(
    parameters: list[dict[int, Replica]], contents: Sequence[Sequence[bytes]], votes: list[Vote]
) -> bool:
    """Returns whether all its replicas are equal."""
    outvoted: list[tuple[int, Replica, bytes]] = []
    undecided: list[tuple[int, Replica]] = []
    for by_rank in parameters:
        held = {rank: contents[rank][replica.positions[0]] for rank, replica in by_rank.items()}
        ((commonest, count),) = Counter(held.values()).most_common(1)
        if 2 * count > len(held):
            outvoted += [(rank, by_rank[rank], commonest) for rank in held if held[rank] != commonest]
        else:
            undecided.append(next(iter(by_rank.items())))
    trained = sum(next(iter(by_rank.values())).is_trained for by_rank in parameters)
    if sum(replica.is_trained for _, replica in undecided) > max(1, trained / 2):
        return False  # The ranks train apart, as under local SGD. Any that agree do so by chance.
    for rank, replica, content in outvoted:
        votes[rank].outvoted.update(dict.fromkeys(replica.positions, content))
    for rank, replica in undecided:
        votes[rank].undecided.append(replica.positions[0])
    return not (outvoted or undecided)


def dissent_of(rank: int, draft: HashedDraft, outcome: Vote) -> list[Dissent]:
    """What the record is to say of this rank's vote."""

    def names(positions: Sequence[int]) -> list[str]:
        first_paths = {draft.arrays[at].payload: draft.arrays[at].path for at in sorted(positions, reverse=True)}
        return [path_text(path) for path in reversed(first_paths.values())]

    outvoted, undecided = names(list(outcome.outvoted)), names(outcome.undecided)
    found = [Dissent(outvoted[:_NAMED], len(outvoted), rank, socket.gethostname())] if outvoted else []
    return found + ([Dissent(undecided[:_NAMED], len(undecided))] if undecided else [])
