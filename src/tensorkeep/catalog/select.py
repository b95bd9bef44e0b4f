"""Which checkpoint a name means."""

import math
import re
from collections.abc import Collection, Sequence
from typing import NoReturn

from tensorkeep.catalog.catalog import Catalog
from tensorkeep.catalog.lost import find_lost, note_damage, record_damage
from tensorkeep.errors import DamagedError, NotFoundError
from tensorkeep.format.notes import Entry
from tensorkeep.format.record import describe_unhealthy
from tensorkeep.messages import choices, command_line

_STEP = re.compile(r"[0-9]{1,18}")
_PIN = re.compile(r"(?![0-9.]*\Z)\w[\w.+=-]{0,99}")
_NUMBER = re.compile(r"#[0-9]{1,18}")


def parse_best(best: str) -> tuple[str, int]:
    """The metric, and the sign that makes lower better."""
    metric, _, direction = best.rpartition(":")
    if not metric or direction not in ("min", "max"):
        raise ValueError(f"best={best!r} needs a metric and a direction, as in 'val_loss:min' or 'accuracy:max'.")
    return metric, 1 if direction == "min" else -1


def current_line(entries: Sequence[Entry]) -> list[Entry]:
    """The checkpoints that no rollback has abandoned."""
    return [entry for entry in entries if not entries[-1].record.abandons(entry.record)]


def fallback_order(entries: Sequence[Entry]) -> list[Entry]:
    """The checkpoints that can be resumed, in the order in which a resume tries them: newest first.

    A rollback had its reason, so those that one has abandoned are the last resort.
    """
    current = set(current_line(entries))
    newest_first = [entry for entry in reversed(entries) if not entry.thinned]
    return sorted(newest_first, key=lambda entry: entry not in current)


def ranked(entries: Sequence[Entry], best: str | None) -> list[Entry]:
    """The scored checkpoints that no rollback has abandoned, best first."""
    return by_score(current_line(entries), best) if best else []


def by_score(entries: Sequence[Entry], best: str) -> list[Entry]:
    """The best healthy save of each step that has a score, best first. The earlier wins a tie."""
    metric, sign = parse_best(best)
    scored = [entry for entry in entries if entry.record.finite and not math.isnan(entry.metrics.get(metric, math.nan))]
    by_step: dict[int, Entry] = {}
    for entry in sorted(scored, key=lambda entry: sign * entry.metrics[metric]):
        by_step.setdefault(entry.record.step, entry)
    return list(by_step.values())


def marks_of(entries: Sequence[Entry], best: str | None, incomplete: Collection[Entry]) -> dict[Entry, list[str]]:
    """What a listing says of each checkpoint."""
    winners, current = ranked(entries, best)[:1], set(current_line(entries))
    marked, known = {}, 0
    for entry in entries:
        applies = {
            "latest": entry is entries[-1],
            "best": entry in winners,
            "pinned": bool(entry.pins),
            "thinned": entry.thinned,
            "non-finite": not entry.record.finite,
            "recovered": entry in current and len(entry.record.rewinds) > known,
            "abandoned": entry not in current,
            "missing files": entry in incomplete,
        }
        marked[entry] = [mark for mark in applies if applies[mark]]
        known = len(entry.record.rewinds) if entry in current else known
    return marked


def number_in(at: str) -> int | None:
    return int(at[1:]) if _NUMBER.fullmatch(at) else None


def select(catalog: Catalog, at: str) -> Entry:
    """`at` is what follows the `@` of a source. If several checkpoints match, it means the newest."""
    number = number_in(at)
    if number is not None:
        return _by_number(catalog, number)
    if at == "latest":
        return find_latest(catalog) or _no_latest(catalog)
    if at == "best":
        return find_best(catalog) or _no_best(catalog)
    if _STEP.fullmatch(at):
        return _by_step(catalog, int(at))
    return _by_pin(catalog, at)


def _by_number(catalog: Catalog, number: int) -> Entry:
    if number in catalog.unreadable:
        raise catalog.unreadable[number]
    entry = catalog.entry(number)
    if entry is None:
        lost = find_lost(catalog)
        if number in lost and number not in catalog.removed:
            raise DamagedError(f"{catalog.storage.location} is damaged: {lost.describe(range(number, number + 1))}.")
        fate = "has been removed from" if number in catalog.removed else "is not in"
        numbers = choices(entry.number for entry in catalog.entries())
        raise NotFoundError(f"#{number} {fate} {catalog.storage.location}. Its numbers: {numbers}.")
    return entry


def find_latest(catalog: Catalog) -> Entry | None:
    """Raises if a record that cannot be read may be that of the latest checkpoint."""
    damage = record_damage(catalog)
    place, latest = catalog.storage.location, catalog.latest()
    newer = [number for number in damage if latest is None or number > latest.number]
    if newer:
        older = f" The newest that can be read is {place}@#{latest.number}." if latest else ""
        raise DamagedError(f"The latest checkpoint is damaged: {damage[max(newer)]}.{older}")
    return latest


def _no_latest(catalog: Catalog) -> NoReturn:
    raise NotFoundError(f"{catalog.storage.location} holds no checkpoint.")


def find_best(catalog: Catalog, best: str | None = None) -> Entry | None:
    """The best by `best`, or else by the run's own metric."""
    best = best or catalog.policy().best
    if best or catalog.unreadable:
        require_all_scores(catalog)
    return next(iter(ranked(catalog.entries(), best)), None)


def require_all_scores(catalog: Catalog) -> None:
    """Raise if a record or note that cannot be read may hold the best score."""
    causes = list(record_damage(catalog).values())
    causes += [note_damage(entry)[-1] for entry in current_line(catalog.entries()) if entry.protected]
    if causes:
        raise DamagedError(
            f"The best checkpoint of {catalog.storage.location} is unknown: {causes[0]}. Name one by its step, or run "
            f"`{command_line('repair', catalog.storage.identity)}`."
        )


def _no_best(catalog: Catalog) -> NoReturn:
    require_all_scores(catalog)
    best = catalog.policy().best
    metrics = choices(dict.fromkeys(name for entry in catalog.entries() for name in entry.metrics))
    cause = f"none has a score for {best!r}" if best else "it was not saved with Run(best=...)"
    unhealthy = [entry for entry in current_line(catalog.entries()) if not entry.record.finite]
    if best and unhealthy:
        first = unhealthy[0].record
        cause = f"no healthy one has a score for {best!r}, and step {first.step} has {describe_unhealthy(first)}"
    raise NotFoundError(f"{catalog.storage.location} has no best checkpoint: {cause}. Its metrics: {metrics}.")


def _by_step(catalog: Catalog, step: int) -> Entry:
    newest_of_step = {entry.record.step: entry for entry in catalog.entries()}
    if step not in newest_of_step:
        steps = choices(sorted(newest_of_step))
        raise NotFoundError(f"{catalog.storage.location} has no checkpoint of step {step}. Its steps: {steps}.")
    return newest_of_step[step]


def _by_pin(catalog: Catalog, name: str) -> Entry:
    newest_with_pin = {pin: entry for entry in catalog.entries() for pin in entry.pins}
    if name not in newest_with_pin:
        raise NotFoundError(
            f"{catalog.storage.location} has no pin {name!r}. Its pins: {choices(sorted(newest_with_pin))}. "
            "Also: latest, best, a step, or #number."
        )
    return newest_with_pin[name]


def is_pin_name(name: object) -> bool:
    return isinstance(name, str) and name not in ("best", "latest") and bool(_PIN.fullmatch(name))


def check_pin_name(name: str) -> None:
    if not is_pin_name(name):
        raise ValueError(
            f"{name!r} cannot name a pin. Use up to 100 letters, digits and ._+=-, as in 'paper-v1', "
            "but not 'best', 'latest' or a number, which already name checkpoints."
        )
