"""Decide what to keep: the union of simple rules."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tensorkeep.catalog.select import current_line, fallback_order, parse_best, ranked
from tensorkeep.format.notes import Entry
from tensorkeep.format.record import Policy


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
        if value is None and name in ("keep_last", "keep_every"):
            continue
        if type(value) is not int or value < bound:
            raise ValueError(f"{name}={value!r} must be a whole number, {bound} or more.")
    if policy.best is not None:
        parse_best(policy.best)
    keeps_by_score = policy.best and (policy.keep_best or policy.keep_unscored)
    if policy.keep_last == 0 and not (policy.keep_every or keeps_by_score):
        raise ValueError("keep_last=0 alone would keep nothing. Choose 1 or more, or add best= or keep_every=.")
    if policy.thin_to == ():
        raise ValueError(
            "thin_to=() would keep nothing of a checkpoint. Name the parts to keep, as in thin_to=('model',)."
        )
    return policy


def judge(entries: Sequence[Entry], policy: Policy, at_most: int | None = None) -> Verdict:
    """Decide which checkpoints are kept, removed and thinned. `entries` are oldest first.

    If more than `at_most` would be kept, the oldest of those that only `keep_last` keeps are removed too.
    """
    reasons = _kept_whatever_the_policy(entries)
    resumable = [entry for entry in entries if not entry.thinned]
    never_thinned = {*reasons, *resumable[-policy.keep_full :]}
    for reason, chosen in _by_policy(entries, policy).items():
        for entry in chosen:
            reasons[entry].append(reason)
    kept = {entry: reasons[entry] for entry in entries if entry in reasons}
    if at_most is not None:
        merely_recent = [entry for entry in kept if kept[entry] == [_keep_last_reason(policy)]]
        for entry in merely_recent[: max(0, len(kept) - at_most)]:
            del kept[entry]
    removed = [entry for entry in entries if entry not in kept]
    thinned = {}
    for entry in kept:
        dropped = _parts_to_drop(entry, policy)
        if dropped and entry not in never_thinned:
            thinned[entry] = dropped
    return Verdict(kept, removed, thinned)


def is_held(entry: Entry) -> bool:
    """Whether it is pinned, or has a note that cannot be read and may be a pin."""
    return bool(entry.pins) or entry.protected


def newest_resumable(entries: Sequence[Entry]) -> Entry | None:
    return next((entry for entry in reversed(entries) if not entry.thinned), None)


def to_keep_across_break(entries: Sequence[Entry]) -> list[str]:
    """The ids of the latest and the best checkpoint, for the saves that come after a break in the training."""
    if not entries:
        return []
    latest = fallback_order(entries)[:1] or entries[-1:]
    best = ranked(entries, entries[-1].record.policy.best)[:1]
    return sorted({entry.record.save_id for entry in [*latest, *best]})


def from_before_break(entries: Sequence[Entry]) -> list[Entry]:
    by_id = {entry.record.save_id: entry for entry in entries}
    kept_ids = entries[-1].record.before_break if entries else []
    return [by_id[save_id] for save_id in kept_ids if save_id in by_id]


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
    if newest and newest.record.chain:
        for entry, reason in _beyond_the_chain(entries, newest).items():
            reasons[entry].append(reason)
    for entry in from_before_break(entries):
        reasons[entry].append("from before a break")
    return reasons


def _beyond_the_chain(entries: Sequence[Entry], newest: Entry) -> dict[Entry, str]:
    """A damaged delta spoils all that follows it in its chain, so one checkpoint is kept that needs none of them."""
    usable = [entry for entry in current_line(entries) if not entry.thinned and entry is not newest]
    before = [entry for entry in usable if entry.record.chain_start != newest.record.chain_start]
    if before:
        return {before[-1]: "newest of the chain before"}
    without_deltas = [entry for entry in usable if entry.record.chain and entry.record.chain.length == 0]
    return dict.fromkeys(without_deltas, "first of its chain")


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
    chosen: dict[str, Sequence[Entry]] = {_keep_last_reason(policy): list(newest)}
    if policy.best:
        metric = parse_best(policy.best)[0]
        ranking = ranked(entries, policy.best)
        chosen[f"best {metric}"] = ranking[: policy.keep_best]
        if not ranking:
            chosen |= _best_by_earlier_metrics(entries, policy.best)
        unscored = [entry for entry in current_line(entries) if metric not in entry.metrics]
        chosen["not yet scored"] = _newest(unscored, policy.keep_unscored)
    if policy.keep_every:
        chosen[f"every {policy.keep_every}"] = milestones(entries, policy.keep_every)
    return chosen


def _keep_last_reason(policy: Policy) -> str:
    return f"last {policy.keep_last}"


def _best_by_earlier_metrics(entries: Sequence[Entry], best: str) -> dict[str, list[Entry]]:
    """The best by the metrics that the run used before. Until something has a score for `best`, it may be misspelt."""
    earlier_policies = {entry.record.policy.best: entry.record.policy for entry in entries}
    chosen = {}
    for earlier, policy in earlier_policies.items():
        if earlier and earlier != best:
            reason = f"best {parse_best(earlier)[0]} until there is a {parse_best(best)[0]}"
            chosen[reason] = ranked(entries, earlier)[: policy.keep_best]
    return chosen


def milestones(entries: Sequence[Entry], every: int) -> list[Entry]:
    """For each multiple of `every`, the newest checkpoint of that step, or else of the first step past it."""
    found: list[Entry] = []
    for pool in (entries, current_line(entries)):
        newest_of_step = {entry.record.step: entry for entry in pool}
        by_multiple = {}
        for step in sorted(newest_of_step, reverse=True):
            if step == 0 or step >= every:
                by_multiple[step // every] = newest_of_step[step]
        found += by_multiple.values()
    return list(dict.fromkeys(found))


def _newest(entries: Sequence[Entry], count: int) -> Sequence[Entry]:
    return entries[-count:] if count else []
