"""Say which ranks the others have waited for in vain."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorkeep.messages import choices

PATIENCE = 5.0
"""The seconds within which a process that is alive answers a roll call, even on a busy machine."""
_MOST_NAMED = 8
_SAME_CALLS = "Every rank must call resume, save and end_step; for a run that one rank uses alone, pass group=False."


class Member(NamedTuple):
    rank: int
    """Among all the job's ranks, as its logs have it, even if only a group of them saves."""
    host: str | None


class Absence(enum.Enum):
    GONE = "has died or exited"
    FROZEN = "does not answer at all, as when a process is stopped or a machine is down"
    LATE = "is alive, but hangs or did not make the same call within {timeout:g} s"
    NEVER_CAME = "has died, hangs, or did not make the same call within {timeout:g} s"


def describe(absent: Mapping[int, Absence], members: Sequence[Member], timeout: float) -> str:
    """`absent` is by position among the `members`."""
    if not absent:
        return (
            "No rank is missing, but they did not make the same call, or their connection failed, or this one was "
            f"stopped for more than {timeout:g} s. {_SAME_CALLS}"
        )
    found = [(members[position], absent[position]) for position in sorted(absent)]
    sentences = []
    for (rank, host), absence in found[:_MOST_NAMED]:
        where = f"Its host is {host!r}." if host else "It has not told its host."
        sentences.append(f"Rank {rank} {absence.value.format(timeout=timeout)}. {where}")
    if others := [member for member, _ in found[_MOST_NAMED:]]:
        hosts = dict.fromkeys(member.host for member in others if member.host)
        sentences.append(f"Also missing: {choices(member.rank for member in others)}. Their hosts: {choices(hosts)}.")
    if not {Absence.LATE, Absence.NEVER_CAME}.isdisjoint(absent.values()):
        sentences.append(f"If a rank is only slow, raise timeout=. {_SAME_CALLS}")
    return " ".join(sentences)
