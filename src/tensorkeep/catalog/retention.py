"""Decide what to keep: the union of simple rules."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tensorkeep.catalog.notes import Entry
from tensorkeep.catalog.record import Policy
from tensorkeep.catalog.select import current_line, parse_best, ranked


class Verdict(NamedTuple):
    kept: dict[Entry, list[str]]
    """With the reasons."""
    removed: list[Entry]
    thinned: dict[Entry, list[str]]
    """With the parts to drop."""


def check_policy(policy: Policy) -> Policy:
    least = {"keep_last": 0, "keep_best": 0, "keep_every": 1, "keep_unscored": 0, "keep_full": 1}
    for name, bound in least.items():
        value = getattr(policy, name)
        if (value is not None or name not in ("keep_last", "keep_every")) and (type(value) is not int or value < bound):
            raise ValueError(f"{name}={value!r} must be a whole number, {bound} or more.")
    if policy.best is not None:
        parse_best(policy.best)
    if policy.keep_last == 0 and not (
        policy.keep_every or (policy.best and (policy.keep_best or policy.keep_unscored))
    ):
        raise ValueError("keep_last=0 alone would keep nothing. Choose 1 or more, or add best= or keep_every=.")
    if policy.thin_to == ():
        raise ValueError(
            "thin_to=() would keep nothing of a checkpoint. Name the parts to keep, as in thin_to=('model',)."
        )
    return policy


def judge(entries: Sequence[Entry], policy: Policy) -> Verdict:
    """`entries` are oldest first."""
    reasons = _kept_whatever_the_policy(entries)
    resumable = [entry for entry in entries if not entry.thinned]
    never_thinned = {*reasons, *resumable[-policy.keep_full :]}
    for reason, chosen in _by_policy(entries, policy).items():
        for entry in chosen:
            reasons[entry].append(reason)
    kept = {entry: reasons[entry] for entry in entries if entry in reasons}
    removed = [entry for entry in entries if entry not in kept]
    thinned = {}
    for entry in kept:
        dropped = _parts_to_drop(entry, policy)
        if dropped and entry not in never_thinned:
            thinned[entry] = dropped
    return Verdict(kept, removed, thinned)


def is_held(entry: Entry) -> bool:
    """A note that cannot be read may be a pin."""
    return bool(entry.pins) or entry.protected


def newest_resumable(entries: Sequence[Entry]) -> Entry | None:
    return next((entry for entry in reversed(entries) if not entry.thinned), None)


def _kept_whatever_the_policy(entries: Sequence[Entry]) -> dict[Entry, list[str]]:
    reasons: dict[Entry, list[str]] = defaultdict(list)
    for entry in filter(is_held, entries):
        reasons[entry].append(f"pinned {' '.join(entry.pins)}" if entry.pins else "has an unreadable note")
    newest = newest_resumable(entries)
    if newest:
        reasons[newest].append("newest that can be resumed")
    newest_finite = newest_resumable([entry for entry in entries if entry.record.finite])
    if newest_finite and newest_finite is not newest:
        reasons[newest_finite].append("last with finite parameters")
    return reasons


def _parts_to_drop(entry: Entry, policy: Policy) -> list[str]:
    """A checkpoint that has none of the parts in `thin_to` is left as it is, since nothing of it would remain."""
    if not policy.thin_to or set(policy.thin_to).isdisjoint(entry.user_parts):
        return []
    return [part for part in entry.user_parts if part not in policy.thin_to]


def _by_policy(entries: Sequence[Entry], policy: Policy) -> dict[str, Sequence[Entry]]:
    if policy.keep_last is None:
        return {"no keep_last": entries}
    # What a rollback left behind ages out, but must not displace the checkpoints to fall back on.
    newest = {*_newest(entries, policy.keep_last), *_newest(current_line(entries), policy.keep_last)}
    chosen: dict[str, Sequence[Entry]] = {f"last {policy.keep_last}": list(newest)}
    if policy.best:
        metric = parse_best(policy.best)[0]
        chosen[f"best {metric}"] = ranked(entries, policy.best)[: policy.keep_best]
        if not ranked(entries, policy.best):  # the metric may be misspelt, and a removal is final
            for earlier, count in {
                entry.record.policy.best: entry.record.policy.keep_best for entry in entries
            }.items():
                if earlier and earlier != policy.best:
                    reason = f"best {parse_best(earlier)[0]} until there is a {metric}"
                    chosen[reason] = ranked(entries, earlier)[:count]
        unscored = [entry for entry in current_line(entries) if metric not in entry.metrics]
        chosen["not yet scored"] = _newest(unscored, policy.keep_unscored)
    if policy.keep_every:
        chosen[f"every {policy.keep_every}"] = milestones(entries, policy.keep_every)
    return chosen


def milestones(entries: Sequence[Entry], every: int) -> list[Entry]:
    """The newest checkpoint of each multiple or, since steps may come in strides, of the first step past it."""
    found: list[Entry] = []
    for pool in (entries, current_line(entries)):
        by_step = {entry.record.step: entry for entry in pool if not 0 < entry.record.step < every}
        found += {step // every: by_step[step] for step in sorted(by_step, reverse=True)}.values()
    return list(dict.fromkeys(found))


def _newest(entries: Sequence[Entry], count: int) -> Sequence[Entry]:
    return entries[-count:] if count else []
